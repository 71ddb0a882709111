"""A text file as documents made of sentences."""

import re
from collections.abc import Iterator
from itertools import chain, islice

from seqloom.formats.json_records import holds_json, read_texts
from seqloom.formats.text import read_lines

_TITLE = re.compile(r"= [^=](.*[^=])? =")
_HEADING = re.compile(r"=.*=")
_SENTENCE_END = re.compile(r"[.!?][\"')\]\u201d\u2019]*\s+|[\u3002\uff01\uff1f]")
_ABBREVIATION = re.compile(r"(\b[A-Za-z]|\b(Mr|Mrs|Ms|Dr|Prof|St|No|vs|Fig))\.\s+$")


def detect_layout(path: str, encoding: str) -> str:
    """Guess from a file's name and first lines how it separates its documents."""
    if holds_json(path, encoding):
        return "jsonl"
    lines = [line.strip() for line in islice(read_lines(path, encoding), 5000)]
    text = "\n".join(lines).strip()
    for before, line, after in zip(["", *lines], lines, lines[1:], strict=False):
        if _is_title(before, line, after):
            return "wikitext"
    return "blank-lines" if "\n\n" in text else "lines"


def read_sentences(
    path: str, encoding: str, layout: str, field: str
) -> Iterator[tuple[int, tuple[bool, str]]]:
    """Yield each sentence's line number, and then whether it begins a document and its text."""
    begins_document = True
    for number, paragraph in _paragraphs(path, encoding, layout, field):
        if paragraph is None:
            begins_document = True
            continue
        for sentence in split_sentences(paragraph):
            yield number, (begins_document, sentence)
            begins_document = False


def split_sentences(paragraph: str) -> Iterator[str]:
    """Split at punctuation. Pre-training needs only plausible places to cut, not exact ones."""
    start = 0
    for match in _SENTENCE_END.finditer(paragraph):
        end = match.end()
        if not _ABBREVIATION.search(paragraph, max(end - 8, 0), end):
            yield paragraph[start:end].strip()
            start = end
    if remainder := paragraph[start:].strip():
        yield remainder


def _paragraphs(
    path: str, encoding: str, layout: str, field: str
) -> Iterator[tuple[int, str | None]]:
    """Yield each paragraph, and None between documents, after its line number."""
    if layout == "jsonl":
        for number, text in read_texts(path, encoding, field):
            yield from ((number, paragraph) for paragraph in (None, *text.split("\n")))
        return
    lines = chain((line.strip() for line in read_lines(path, encoding)), [""])
    before = ""
    line = next(lines)
    for number, after in enumerate(lines, 1):
        if layout == "wikitext":
            if _is_title(before, line, after):
                yield number, None
            elif before or after or not _HEADING.fullmatch(line):
                yield number, line
        else:
            if layout == "lines" or not line:
                yield number, None
            yield number, line
        before = line
        line = after


def _is_title(before: str, line: str, after: str) -> bool:
    return not before and not after and bool(_TITLE.fullmatch(line))
