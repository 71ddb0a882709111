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

from seqloom.data.tables.header import Columns, Row
from seqloom.data.text import read_lines, suffix_of
from seqloom.errors import InputError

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
        cells = next(rows).cells
        if columns.locate(cells) is not None:
            break
        if len(cells) > 2 and (is_listed or (is_as_published and len(cells) == 3)):
            rows = _rows(table, encoding, number, start["separator"], is_as_published)
            return [Row(x, [own[0], "".join(own[1:3][-1:])]) for x, own in rows if own]
    return []


def _rows(
    table: Path, encoding: str, first: int, separator: str, is_as_published: bool
) -> Iterator[Row]:
    """Yield the cells that are not empty, from that line on."""
    lines = (f"{line}\n" for line in islice(read_lines(table, encoding), first - 1, None))
    quoting = csv.QUOTE_NONE if is_as_published else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=separator, quoting=quoting)  # type: ignore[arg-type]
    try:
        for cells in reader:
            yield Row(first - 1 + reader.line_num, [x.strip() for x in cells if x.strip()])
    except csv.Error as error:
        raise InputError(f"{table}, line {first - 1 + reader.line_num}: {error}") from error
