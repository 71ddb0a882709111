"""Reading XML safely, and the text of a segment that has inline elements."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lxml import etree

from seqloom.errors import InputError
from seqloom.formats.text import normalise_text

SAFELY: dict[str, Any] = {"resolve_entities": False, "no_network": True, "load_dtd": False}
XML = "{http://www.w3.org/XML/1998/namespace}"

_WRAPPERS = ("g", "pc", "mrk", "hi")
"""These hold text to translate. Any other inline element holds code, or nothing."""
_ANNOTATIONS = ("mrk", "hi", "sm", "em", "")
"""One side may have these without the other. Comments have no name."""


class TextRun(NamedTuple):
    """A stretch of a segment's text, between two of its inline tags."""

    stand_in: str
    """What the model is given for the tag before it: a plain tag, which passes through."""
    node: Any
    attribute: str
    """Whether it is the node's `text` or its `tail`."""

    @property
    def text(self) -> str:
        return getattr(self.node, self.attribute) or ""


@contextmanager
def parsing(path: str) -> Iterator[None]:
    try:
        yield
    except etree.XMLSyntaxError as error:
        problem = re.sub(r", line \d+, column \d+$", "", error.msg)
        raise InputError(f"{path}, line {error.lineno or 1}: not valid XML: {problem}") from error


def name_of(node: Any) -> str:
    """Return an element's name without its namespace. Any other node has none."""
    return node.tag.rpartition("}")[2].lower() if isinstance(node.tag, str) else ""


def children(element: Any, name: str) -> list[Any]:
    return [child for child in element if name_of(child) == name]


def refuse_entities(element: Any, path: str) -> None:
    for entity in element.iter(etree.Entity):
        raise InputError(
            f"{path}, line {entity.getparent().sourceline}: {entity.text} is an entity, and those "
            "are never resolved; write out its text"
        )


def runs_of(segment: Any, stand_in: str = "") -> Iterator[TextRun]:
    yield TextRun(stand_in, segment, "text")
    for child in segment:
        name = name_of(child)
        number = name and (child.get("id") or child.get("i") or child.get("x") or "")
        label = re.sub(r"[^a-zA-Z0-9]", "", name + number)[:40] or "x"
        if name in _WRAPPERS and not _is_protected(child):
            yield from runs_of(child, f"<{label}>")
            yield TextRun(f"</{label}>", child, "tail")
        else:
            yield TextRun(f"<{label}/>", child, "tail")


def text_of(segment: Any) -> str:
    """Return a segment as text to train on, with stand-ins for its codes."""
    parts = (
        run.text if name_of(run.node) in _ANNOTATIONS else run.stand_in + run.text
        for run in runs_of(segment)
    )
    return normalise_text("".join(parts))


def _is_protected(element: Any) -> bool:
    return element.get("translate") == "no" or element.get("mtype") == "protected"
