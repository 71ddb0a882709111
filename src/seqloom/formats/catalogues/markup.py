"""Reading XML safely, and the text of a segment that has inline elements."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from lxml import etree

from seqloom.errors import InputError
from seqloom.formats.text import normalise_text

XML = "{http://www.w3.org/XML/1998/namespace}"

Scopes = dict[Any, bool]
"""The open marks that say whether text is translated, the innermost last. True protects it."""

_SAFELY: dict[str, Any] = {"resolve_entities": False, "no_network": True, "load_dtd": False}
_WRAPPERS = ("g", "pc", "mrk", "hi")
"""These hold text. Any other inline element holds code, or nothing."""
_ANNOTATIONS = ("mrk", "hi", "sm", "em", "")
"""One side may have these without the other. Comments have no name."""
_PROTECTING = {"no": True, "protected": True, "yes": False, "x-its-translate-yes": False}
"""The values of `translate` and of `mtype` that open a scope."""


class TextRun(NamedTuple):
    """A stretch of a segment's text, between two of its inline tags."""

    stand_in: str
    """What the model is given for the tag before it: a plain tag, which passes through."""
    node: Any
    attribute: str
    """Whether it is the node's `text` or its `tail`."""
    is_protected: bool

    @property
    def text(self) -> str:
        return getattr(self.node, self.attribute) or ""


@contextmanager
def parsing(stream: IO[bytes], path: str) -> Iterator[dict[str, Any]]:
    """Yield the options to parse the stream with, and name the line of a fault.

    Tools embed whole documents, which are past libxml2's limits. Lifting those also lifts its guard
    against entities that multiply, so they stay for a file that declares any.
    """
    try:
        _, root = next(etree.iterparse(stream, ["start"], **_SAFELY))
        stream.seek(0)
        declarations = root.getroottree().docinfo.internalDTD
        yield _SAFELY | {"huge_tree": declarations is None or not declarations.entities()}
    except etree.XMLSyntaxError as error:
        problem = re.sub(r", line \d+, column \d+$", "", error.msg)
        raise InputError(f"{path}, line {error.lineno or 1}: not valid XML: {problem}") from error


def name_of(node: Any) -> str:
    """Return an element's name without its namespace. Any other node has none."""
    return node.tag.rpartition("}")[2].lower() if isinstance(node.tag, str) else ""


def children(element: Any, name: str) -> list[Any]:
    return [child for child in element if name_of(child) == name]


def child(element: Any, name: str) -> Any:
    """Return the first child of that name, or None."""
    return next(iter(children(element, name)), None)


def refuse_entities(element: Any, path: str) -> None:
    for entity in element.iter(etree.Entity):
        raise InputError(
            f"{path}, line {entity.getparent().sourceline}: {entity.text} is an entity, and those "
            "are never resolved; write out its text"
        )


def runs_of(segment: Any, scopes: Scopes | None = None) -> Iterator[TextRun]:
    """Yield a segment's runs. `scopes` has those that are open before it, and is kept current."""
    scopes = {} if scopes is None else scopes

    def run(stand_in: str, node: Any, attribute: str) -> TextRun:
        return TextRun(stand_in, node, attribute, next(reversed(scopes.values()), False))

    yield run("", segment, "text")
    if not len(segment):
        return
    walk = etree.iterwalk(segment, ("start", "end", "comment", "pi"))
    for event, node in walk:
        if node is segment:
            continue
        name = name_of(node)
        holds_text = name in _WRAPPERS and not _is_deleted(node)
        if event != "start":
            scopes.pop(node.get("startRef") if name == "em" else node, None)
            yield run(f"</{_label(node)}>" if holds_text else f"<{_label(node)}/>", node, "tail")
            continue
        if (verdict := (node.get("translate") or node.get("mtype", "")).lower()) in _PROTECTING:
            scopes[node.get("id") if name == "sm" else node] = _PROTECTING[verdict]
        if holds_text:
            yield run(f"<{_label(node)}>", node, "text")
        else:
            walk.skip_subtree()


def text_of(segment: Any) -> str:
    """Return a segment as text to train on, with stand-ins for its codes."""
    return normalise_text(exact_text_of(segment))


def exact_text_of(segment: Any) -> str:
    return "".join(run.stand_in * is_code(run) + run.text for run in runs_of(segment))


def is_code(run: TextRun) -> bool:
    """Tell whether the tag before it is one that both languages must have."""
    return bool(run.stand_in) and name_of(run.node) not in _ANNOTATIONS


def _label(node: Any) -> str:
    """Name a tag by what it shares with its counterpart in the other language."""
    name = name_of(node)
    number = name and (node.get("x") or node.get("id") or node.get("startRef") or "")
    return re.sub(r"[^a-zA-Z0-9]", "", name + number)[:40] or "x"


def _is_deleted(element: Any) -> bool:
    """Tell a deletion that Trados or memoQ has tracked, whose text is still in the file."""
    return element.get("mtype", "").endswith("-deleted") or element.get("{MQXliff}tctype") == "del"
