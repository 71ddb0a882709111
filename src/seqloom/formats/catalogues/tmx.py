"""Translation memories in TMX."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from lxml import etree

from seqloom.errors import InputError
from seqloom.formats.catalogues.base import Unit, Variant
from seqloom.formats.catalogues.markup import (
    XML,
    children,
    name_of,
    parsing,
    refuse_entities,
    text_of,
)
from seqloom.formats.text import open_bytes


def read_tmx(path: str) -> Iterator[Unit]:
    """Yield the units, holding only one at a time."""
    original = ""
    with open_bytes(path) as stream, parsing(stream, path) as options:
        for _, element in etree.iterparse(stream, **options):
            name = name_of(element)
            if name == "header":
                original = element.get("srclang", "")
            elif name == "tu":
                refuse_entities(element, path)
                yield Unit(
                    element.sourceline, _variants_of(element, element.get("srclang", original))
                )
                element.clear()
                while element.getprevious() is not None and element.getparent() is not None:
                    del element.getparent()[0]
            elif element.getparent() is None and name != "tmx":
                raise InputError(f"{path} is not TMX: it holds <{name}>, and not <tmx>")


def _variants_of(unit: Any, original: str) -> list[Variant]:
    segments = [
        (variant.get(f"{XML}lang") or variant.get("lang", ""), segment)
        for variant in children(unit, "tuv")
        for segment in children(variant, "seg")
    ]
    segments.sort(key=lambda found: found[0].lower() != original.lower())
    if tagged := [segment for _, segment in segments if len(segment)]:
        _match_tags(tagged)
    variants = (Variant(language, text_of(segment)) for language, segment in segments)
    return [variant for variant in variants if variant.text.strip()]


def _match_tags(segments: Sequence[Any]) -> None:
    """Give every tag the `x` that matches it across languages. `i` only pairs tags in one segment.

    Without an `x`, a tag matches one with the same code, or else the next of its kind.
    """
    by_segment = [
        sorted(segment.iter("{*}bpt", "{*}ph", "{*}it", "{*}ut"), key=_rank) for segment in segments
    ]
    given = {tag.get("x") for tags in by_segment for tag in tags}
    unused = (number for number in map(str, count(1)) if number not in given)
    for segment, tags in zip(segments, by_segment, strict=True):
        for likeness in _code_of, name_of:
            taken = {None, *(tag.get("x") for tag in tags)}
            free = defaultdict(list)
            for first in reversed(by_segment[0]):
                if first.get("x") not in taken:
                    free[likeness(first)].append(first.get("x"))
            for tag in tags:
                if not tag.get("x") and (numbers := free[likeness(tag)]):
                    tag.set("x", numbers.pop())
        for tag in tags:
            tag.set("x", tag.get("x") or next(unused))
        starts = {tag.get("i"): tag.get("x") for tag in tags if name_of(tag) == "bpt"}
        for end in segment.iter("{*}ept"):
            end.set("x", starts.get(end.get("i"), ""))


def _rank(tag: Any) -> tuple[bool, int, str]:
    number = tag.get("i", "")
    return not number, len(number), number


def _code_of(tag: Any) -> tuple[str, ...]:
    return name_of(tag), tag.get("type", ""), tag.get("pos", ""), tag.text or ""
