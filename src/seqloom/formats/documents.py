"""A text file as documents made of sentences, and the text of JSON Lines."""

import re
from collections.abc import Iterator
from itertools import chain, islice

from seqloom.errors import InputError
from seqloom.formats.kinds import holds_json_lines
from seqloom.formats.tables.records import flatten_record, parse_json_line
from seqloom.formats.text import normalise_text, read_lines

_TITLE = re.compile(r"= [^=](.*[^=])? =")
_HEADING = re.compile(r"=.*=")
_SENTENCE_END = re.compile(r"[.!?][\"')\]\u201d\u2019]*\s+|[\u3002\uff01\uff1f]")
_ABBREVIATION = re.compile(r"(\b[A-Za-z]|\b(Mr|Mrs|Ms|Dr|Prof|St|No|vs|Fig))\.\s+$")


def detect_layout(path: str, encoding: str) -> str:
    """Guess from a file's name and first lines how it separates its documents."""
    lines = [line.strip() for line in islice(read_lines(path, encoding), 5000)]
    text = "\n".join(lines).strip()
    if holds_json_lines(path, encoding):
        return "jsonl"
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
    lines = chain((line.strip() for line in read_lines(path, encoding)), [""])
    before = ""
    line = next(lines)
    for number, after in enumerate(lines, 1):
        if layout == "jsonl":
            yield number, None
            if line:
                for paragraph in record_text(line, field, f"{path}, line {number}").split("\n"):
                    yield number, paragraph
        elif layout == "wikitext":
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


def has_text_records(path: str, encoding: str, field: str) -> bool:
    """Tell whether a file is JSON Lines that begins with a record of text."""
    if not holds_json_lines(path, encoding):
        return False
    first = next(filter(str.strip, read_lines(path, encoding, compose=False)), "")
    try:
        record_text(first, field, path)
    except InputError:
        return False
    return True


def record_text(line: str, field: str, where: str) -> str:
    """Return the text of a JSON record, which is a string or an object with that field.

    Unlike a table's cell, it may have a NUL, and half of a surrogate pair becomes `?`. A crawl has
    many such records, and a model of text loses nothing by them.
    """
    record = parse_json_line(line, where)
    if isinstance(record, dict):
        text = flatten_record(record, where).get(field.casefold())
    else:
        text = record
    if not isinstance(text, str):
        raise InputError(
            f"{where}: the record has no text under {field!r}; name the key with data.field"
        )
    return normalise_text(text.encode(errors="replace").decode())
