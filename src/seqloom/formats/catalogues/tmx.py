"""Translation memories in TMX."""

from collections.abc import Iterator
from typing import Any

from lxml import etree

from seqloom.errors import InputError
from seqloom.formats.catalogues.base import Unit, Variant
from seqloom.formats.catalogues.markup import (
    SAFELY,
    XML,
    children,
    name_of,
    parsing,
    refuse_entities,
    text_of,
)
from seqloom.formats.text import open_bytes


def read_tmx(path: str) -> Iterator[Unit]:
    """Yield the units that have text in two languages or more, holding only one at a time."""
    original = ""
    with open_bytes(path) as stream, parsing(path):
        for _, element in etree.iterparse(stream, **SAFELY):
            name = name_of(element)
            if name == "header":
                original = element.get("srclang", "")
            elif name == "tu":
                refuse_entities(element, path)
                variants = _variants_of(element, element.get("srclang", original))
                if len(variants) > 1:
                    yield Unit(element.sourceline, variants)
                element.clear()
                while element.getprevious() is not None:
                    del element.getparent()[0]
            elif element.getparent() is None and name != "tmx":
                raise InputError(f"{path} is not TMX: it holds <{name}>, and not <tmx>")


def _variants_of(unit: Any, original: str) -> list[Variant]:
    variants = [
        Variant(variant.get(f"{XML}lang") or variant.get("lang", ""), text_of(segment))
        for variant in children(unit, "tuv")
        for segment in children(variant, "seg")
    ]
    worded = (variant for variant in variants if variant.text.strip())
    return sorted(worded, key=lambda variant: variant.language.lower() != original.lower())
