"""LJSpeech's table, whose rows have a name, the text as printed and the text as spoken.

It has no header. As published, its bars always separate and its quotation marks are always text.
A spreadsheet that saves it again may choose another separator, and then quotes as it likes.
"""

import csv
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from seqloom.errors import InputError, log
from seqloom.formats.tables.header import Columns, Row
from seqloom.formats.text import read_lines, suffix_of

_FIRST_CELL = re.compile(r'(?P<quote>"?)(?P<name>[^|,;\t"]+)(?P=quote)(?P<separator>[|,;\t])')
_TITLE_LINES = 10


def read_ljspeech(table: Path, encoding: str, columns: Columns) -> list[Row]:
    """Return each row's name and spoken text, or nothing if the table is of another kind."""
    if suffix_of(table) != ".csv" or not (table.parent / "wavs").is_dir():
        return []
    for number, line in enumerate(islice(read_lines(table, encoding), _TITLE_LINES), 1):
        if not (start := _FIRST_CELL.match(line)):
            continue
        is_as_published = start["separator"] == "|" and not start["quote"]
        is_listed = os.path.isfile(table.parent / "wavs" / f"{start['name']}.wav")  # noqa: PTH113
        rows = _rows(table, encoding, number, start["separator"], is_as_published)
        first = next(rows)
        if not is_listed and any(map(columns.is_known, first.cells)):  # it is a header
            break
        is_wide = len(first.cells) > 2 and first.cells[1]
        if is_wide and (is_listed or (is_as_published and len(first.cells) == 3)):
            return _spoken(table, [row for row in (first, *rows) if any(row.cells)])
    return []


def _spoken(table: Path, rows: list[Row]) -> list[Row]:
    """Take the third column where it is filled, unless it is too short to spell out the second."""
    cells = [[*own, "", ""][:3] for _, own in rows]
    margins = [2 * len(third) - len(second) for _, second, third in cells if third]
    is_spoken = bool(margins) and sum(margins) >= 0
    log.info("%s: reading column %d as the transcript", table, 3 if is_spoken else 2)
    return [
        Row(row.line, [name, third if third and is_spoken else second])
        for row, (name, second, third) in zip(rows, cells, strict=True)
    ]


def _rows(
    table: Path, encoding: str, first: int, separator: str, is_as_published: bool
) -> Iterator[Row]:
    """Yield the rows from that line on."""
    lines = (f"{line}\n" for line in islice(read_lines(table, encoding), first - 1, None))
    quoting = csv.QUOTE_NONE if is_as_published else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=separator, quoting=quoting)  # type: ignore[arg-type]
    try:
        for cells in reader:
            yield Row(first - 1 + reader.line_num, [cell.strip() for cell in cells])
    except csv.Error as error:
        raise InputError(f"{table}, line {first - 1 + reader.line_num}: {error}") from error
