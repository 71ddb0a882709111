"""The one reader of JSON records, whether each has a line or all make one document."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from seqloom.errors import InputError, quoted
from seqloom.formats.kinds import Kind, kind_of
from seqloom.formats.text import normalise_text, open_bytes, read_lines, read_whole

_DOCUMENT_BYTES = 1 << 28
_HEAD_BYTES = 1 << 12
_NESTING_LIMIT = 20
_NOT_BLANK = re.compile(r"\S")
_OPENS_ARRAY = re.compile(rb"[^\[{\"]*\[\s*[\[{]")  # after any byte-order mark
_LISTS_OF_RECORDS = ("data", "rows", "records", "examples", "items")

ParseFloat = Callable[[str], Any] | None


def holds_json(path: str, encoding: str) -> bool:
    """Tell by the file's suffix, or else by its first line."""
    return kind_of(path) in (Kind.JSON_LINES, Kind.JSON) or is_record(_first_line(path, encoding))


def is_record(line: str) -> bool:
    """Tell whether a line is a JSON object."""
    try:
        return line.lstrip().startswith("{") and bool(json.loads(line))
    except (ValueError, RecursionError):
        return False


def read_records(
    path: str, encoding: str, parse_float: ParseFloat = None
) -> Iterator[tuple[int, Any]]:
    """Yield each record after the number of its line or, in a document, its own."""
    if _is_document(path, encoding):
        values = _values_in(read_whole(path, encoding, _DOCUMENT_BYTES), path, parse_float)
        yield from enumerate(_records_in(values[0]) if len(values) == 1 else values, 1)
        return
    for number, line in enumerate(read_lines(path, encoding, compose=False), 1):
        if line.strip():
            try:
                yield number, json.loads(line, parse_float=parse_float)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{path}, line {number}: not one JSON record ({error}); JSON Lines has one on "
                    "each line"
                ) from error


def read_texts(path: str, encoding: str, field: str) -> Iterator[tuple[int, str]]:
    """Yield the text of each record, which is a string or an object with that field.

    Unlike a table's cell, it may have a NUL, and half of a surrogate pair becomes `?`. A crawl has
    many such records, and a model of text loses nothing by them.
    """
    for number, record in read_records(path, encoding):
        where = f"{path}, line {number}"
        fields = flatten_record(record, where) if isinstance(record, dict) else {}
        text = record if isinstance(record, str) else fields.get(field.casefold())
        if not isinstance(text, str):
            others = f" (its keys are {quoted(list(fields))})" if fields else ""
            raise InputError(
                f"{where}: the record has no text under {field!r}{others}; name the key with "
                "data.field, which for a language model may be empty, to read the JSON itself"
            )
        yield number, normalise_text(text.encode(errors="replace").decode())


def flatten_record(nested: Mapping[str, Any], where: str, depth: int = 0) -> dict[str, Any]:
    """Name each value by the keys that lead to it, in lower case and joined by dots."""
    if depth > _NESTING_LIMIT:
        raise InputError(f"{where}: objects are nested more than {_NESTING_LIMIT} deep")
    record = {}
    for key, value in nested.items():
        name = key.replace("\ufeff", "").strip().casefold()
        if isinstance(value, Mapping):
            for inner, leaf in flatten_record(value, where, depth + 1).items():
                record[f"{name}.{inner}"] = leaf
        else:
            record[name] = value
    return record


def _first_line(path: str, encoding: str) -> str:
    return next(filter(str.strip, read_lines(path, encoding, compose=False)), "")


def _is_document(path: str, encoding: str) -> bool:
    """A `.json` file is one unless it has objects on two lines. Others must open as one does."""
    with open_bytes(path) as stream:
        head = stream.read(_HEAD_BYTES).replace(b"\0", b"")
    if _OPENS_ARRAY.match(head):
        return True
    if kind_of(path) != Kind.JSON:
        return _first_line(path, encoding).strip() == "{"
    try:
        lines = filter(str.strip, read_lines(path, encoding, compose=False))
        return not (is_record(next(lines, "")) and next(lines, ""))
    except InputError:  # a document's line may have any length
        return True


def _values_in(text: str, path: str, parse_float: ParseFloat) -> list[Any]:
    """Parse values that follow one another, as `jq` prints them."""
    decoder = json.JSONDecoder(parse_float=parse_float)
    values = []
    end = 0
    try:
        while start := _NOT_BLANK.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path} as JSON: {error}") from error
    return values


def _records_in(document: Any) -> list[Any]:
    """Take an array, one that an object wraps, or any of the orientations that pandas writes."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    match document:
        case {"columns": list(names), "data": list(rows)} if _are(rows, list):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    for key, value in document.items():
        is_wrapped = key in _LISTS_OF_RECORDS or len(document) == 1
        if is_wrapped and isinstance(value, list) and _are(value, dict):
            return value
    values = list(document.values())
    if _are(values, list) and len(set(map(len, values))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if _are(values, dict):
        index = values[0].keys()
        if all(map(str.isdecimal, index)) and all(value.keys() == index for value in values):
            return [{name: column[row] for name, column in document.items()} for row in index]
        if len(values) > 1:
            return values
    return [document]


def _are(values: list[Any], kind: type) -> bool:
    return bool(values) and all(isinstance(value, kind) for value in values)
