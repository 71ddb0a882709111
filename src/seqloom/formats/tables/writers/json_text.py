"""Writing JSON. New fields are spliced into its text, so numbers and escapes stay as written."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import IO, Any

from seqloom.errors import InputError
from seqloom.formats.json_records import read_records
from seqloom.formats.tables.header import Layout
from seqloom.formats.tables.writers.cells import Cells, Types, Value, exact_encoding, exact_lines

_GAP = re.compile(r"[\s\ufeff,:\]}]*")
_decode = json.JSONDecoder().raw_decode


def write(
    types: Types, rows: Iterable[Mapping[str, Value]], stream: IO[bytes], suffix: str
) -> None:
    lines = (json.dumps({x: row.get(x) for x in types}, ensure_ascii=False) for row in rows)
    if suffix == ".json":
        items = (f"{',' if number else ''}\n{line}" for number, line in enumerate(lines))
        stream.writelines(map(str.encode, chain("[", items, ["\n]\n"])))
    else:
        stream.writelines(f"{line}\n".encode() for line in lines)


def fill(layout: Layout, cells: Cells, stream: IO[bytes], suffix: str) -> None:
    encoding = exact_encoding(layout)
    pieces = (
        _filled(text, layout, cells, number, not encoding.startswith("utf")) if number else text
        for number, text in _pieces(layout)
    )
    stream.writelines(codecs.iterencode(pieces, encoding))


def _pieces(layout: Layout) -> Iterator[tuple[int, str]]:
    """Cut the file into its records, each after its number, and what lies between, after 0."""
    records = read_records(layout.path, layout.encoding)
    if not (first := next(records, None)):
        yield from ((0, line) for line in exact_lines(layout))
        return
    records = chain([first], records)
    line = next(filter(_content, exact_lines(layout)))
    if _is_all_of(_content(line), first[1]):
        yield from ((next(records)[0] if _content(x) else 0, x) for x in exact_lines(layout))
        return
    text = "".join(exact_lines(layout))
    done = 0
    for number, record in records:
        start, end = _find(record, text, done, layout.path)
        yield from ((0, text[done:start]), (number, text[start:end]))
        done = end
    yield 0, text[done:]


def _content(line: str) -> str:
    return line.replace("\ufeff", "").strip()


def _is_all_of(text: str, record: Any) -> bool:
    try:
        return json.loads(text) == record
    except ValueError:
        return False


def _find(record: Any, text: str, start: int, path: str) -> tuple[int, int]:
    """Find where a record next stands, looking inside whatever wraps it."""
    while (start := _past_gap(text, start)) < len(text):
        value, end = _decode(text, start)
        if value == record:
            return start, end
        start = start + 1 if isinstance(value, dict | list) else end
    raise InputError(
        f"cannot add to {path}, whose rows are not written as records; save it so, in pandas with "
        'orient="records"'
    )


def _past_gap(text: str, start: int) -> int:
    gap = _GAP.match(text, start)
    return gap.end() if gap else start


def _filled(text: str, layout: Layout, cells: Cells, number: int, is_ascii: bool) -> str:
    """Put a row's cells into the text of its object or array, spaced as that is."""
    opening = end = _past_gap(text, 0) + 1
    is_object = text[opening - 1] == "{"
    items = []
    while (start := _past_gap(text, end)) < len(text):
        item, end = _decode(text, start)
        items.append((item, start, end))
    members = items[1::2] if is_object else items
    names = [key for key, _, _ in items[::2]] if is_object else layout.names
    indent = text[opening : items[0][1]] if items else ""
    added: list[str] = []
    changes = {}
    for name, place in cells.places(names, len(names)).items():
        value = json.dumps(cells.of(number).get(name), ensure_ascii=is_ascii)
        if place >= len(members):
            added += ["null"] * (place - len(members) - len(added))
            added.append(f"{json.dumps(name)}: {value}" if is_object else value)
        elif members[place][0] in (None, "") and value != "null":
            changes[members[place][1:]] = value
    comma = f",{indent or ' '}"
    changes[end, end] = comma.join(["", *added] if items else added)
    for (start, end), value in sorted(changes.items(), reverse=True):
        text = text[:start] + value + text[end:]
    return text
