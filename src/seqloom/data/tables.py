"""Tab-separated tables, as programs and spreadsheets write them."""

import re
from collections.abc import Collection, Iterator
from itertools import islice

from seqloom.data.text import read_lines
from seqloom.errors import log, refuse
from seqloom.files import PathLike

_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_SAMPLE_ROWS = 10_000


def read_table(
    path: PathLike, encoding: str, left: Collection[str], right: Collection[str]
) -> Iterator[tuple[int, str, str]]:
    """The line number and two cells of each row that is not empty.

    A first row with one of the names in `left` and one in `right` is a header, and if it has
    them the other way round the columns are swapped. Faulty rows are reported together at the end.
    """
    quoted = _is_quoted(
        [cell for _, cells in islice(_rows(path, encoding), _SAMPLE_ROWS) for cell in cells]
    )
    problems, order = [], 1
    for index, (number, cells) in enumerate(_rows(path, encoding)):
        if quoted:
            cells = [
                c[1:-1].replace('""', '"').strip() if _QUOTED.fullmatch(c) else c for c in cells
            ]
        if len(cells) < 2 or any(cells[2:]):
            hint = "; save it with tabs between the columns" if len(cells) == 1 else ""
            problems.append(
                f"{path}, line {number}: expected 2 tab-separated columns, found {len(cells)}{hint}"
            )
            if len(problems) == 1000:
                break
            continue
        first, second = cells[:2][::order]
        names = first.lower(), second.lower()
        if index == 0 and any(a in left and b in right for a, b in (names, names[::-1])):
            order = 1 if names[0] in left and names[1] in right else -1
            log.info("%s, line %d: read as a header", path, number)
        elif first or second:
            yield number, first, second
    refuse(problems)


def _rows(path: PathLike, encoding: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            yield number, [cell.strip() for cell in line.split("\t")]


def _is_quoted(cells: list[str]) -> bool:
    """Whether quotes are a spreadsheet's and not the text's: they are all well formed, and they
    wrap every cell, or just those cells that hold a quote or a separator."""
    marked = [cell for cell in cells if '"' in cell]
    if not marked or not all(_QUOTED.fullmatch(cell) for cell in marked):
        return False
    needed = all(re.search('[",;]', cell[1:-1]) for cell in marked)
    return needed or len(marked) == sum(map(bool, cells))
