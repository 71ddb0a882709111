"""Documents in one language, of which a translation changes only the text for readers."""

import os
from importlib import import_module

from seqloom.files import PathLike
from seqloom.formats.text import suffix_of
from seqloom.formats.translatable.base import Document

_READERS = {
    "android.AndroidStrings": ".xml",
    "html.HtmlPage": ".html .htm .xhtml",
    "keyed_json.JsonMessages": ".json .arb",
    "markdown.MarkdownText": ".md .markdown",
    "subtitles.Subtitles": ".srt .vtt",
}
_BY_SUFFIX = {suffix: name for name, suffixes in _READERS.items() for suffix in suffixes.split()}


def is_document(path: PathLike) -> bool:
    return suffix_of(path) in _BY_SUFFIX


def are_alike(path: PathLike, other: PathLike) -> bool:
    """Tell whether the names are those of one format."""
    first, second = suffix_of(path), suffix_of(other)
    return first == second or (
        first not in (".srt", ".vtt") and _BY_SUFFIX[first] == _BY_SUFFIX.get(second)
    )


def open_document(path: PathLike, encoding: str = "utf-8") -> Document:
    module, name = _BY_SUFFIX[suffix_of(path)].split(".")
    reader: type[Document] = getattr(import_module(f"{__name__}.{module}"), name)
    return reader(os.fspath(path), encoding)
