"""Plain text in one file or many, as documents made of sentences."""

import glob
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from seqloom.data.text import normalise_text, read_lines, suffix_of
from seqloom.errors import InputError

_TITLE = re.compile(r"= [^=](.*[^=])? =")
_HEADING = re.compile(r"=.*=")
_SENTENCE_END = re.compile(r"[.!?][\"')\]\u201d\u2019]*\s+|[\u3002\uff01\uff1f]")
_ABBREVIATION = re.compile(r"(\b[A-Za-z]|\b(Mr|Mrs|Ms|Dr|Prof|St|No|vs|Fig))\.\s+$")


def find_shards(path: str) -> list[str]:
    """List the file itself, the files anywhere in a folder, or those that a pattern matches."""
    if Path(path).is_file():
        return [path]
    pattern = f"{glob.escape(path)}/**" if Path(path).is_dir() else path
    matches = glob.glob(pattern, recursive=True)  # noqa: PTH207
    files = sorted(name for name in matches if Path(name).is_file())
    if not files:
        raise InputError(f"cannot read {path}: no such file, and no files in or matching it")
    return files


def detect_layout(path: str, encoding: str) -> str:
    """Guess from a file's name and first lines how it separates its documents."""
    lines = [line.strip() for line in islice(read_lines(path, encoding), 5000)]
    text = "\n".join(lines).strip()
    if suffix_of(path) in (".jsonl", ".json", ".ndjson") or re.match(r'\{\s*"', text):
        return "jsonl"
    for before, line, after in zip(["", *lines], lines, lines[1:], strict=False):
        if _is_title(before, line, after):
            return "wikitext"
    return "blank-lines" if "\n\n" in text else "lines"


def read_sentences(path: str, encoding: str, layout: str, field: str) -> Iterator[tuple[bool, str]]:
    """Yield each sentence, after a flag that says whether it begins a document."""
    begins_document = True
    for paragraph in _paragraphs(path, encoding, layout, field):
        if paragraph is None:
            begins_document = True
            continue
        for sentence in split_sentences(paragraph):
            yield begins_document, sentence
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


def _paragraphs(path: str, encoding: str, layout: str, field: str) -> Iterator[str | None]:
    """Yield each paragraph, and None between documents."""
    lines = chain((line.strip() for line in read_lines(path, encoding)), [""])
    before = ""
    line = next(lines)
    for number, after in enumerate(lines, 1):
        if layout == "jsonl":
            yield None
            if line:
                yield from _record_text(line, field, f"{path}, line {number}").split("\n")
        elif layout == "wikitext":
            if _is_title(before, line, after):
                yield None
            elif before or after or not _HEADING.fullmatch(line):
                yield line
        else:
            if layout == "lines" or not line:
                yield None
            yield line
        before = line
        line = after


def _is_title(before: str, line: str, after: str) -> bool:
    return not before and not after and bool(_TITLE.fullmatch(line))


def _record_text(line: str, field: str, where: str) -> str:
    """Return the text of a JSON record, which is a string or an object with that field."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{where}: not one JSON record ({error}); data.layout names other layouts"
        ) from error
    if isinstance(record, dict):
        fields = {key.strip().lower(): value for key, value in record.items()}
        text = fields.get(field.lower())
    else:
        text = record
    if not isinstance(text, str):
        raise InputError(
            f"{where}: the record has no text under {field!r}; name the key with data.field"
        )
    return normalise_text(text.encode(errors="replace").decode())
