"""Tables as they were read for runs of format 1, which must go on with the same examples.

Nothing else uses this reader, and it must never change.
"""

import re
from collections.abc import Collection, Iterator
from itertools import islice, permutations

from seqloom.data.text import read_lines
from seqloom.errors import log, refuse
from seqloom.files import PathLike

_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_SAMPLE_ROWS = 10_000
_HEADER_ROWS = 6


def read_format_1_table(
    path: PathLike, encoding: str, left: Collection[str], right: Collection[str]
) -> Iterator[tuple[int, str, str]]:
    """Yield the line number and two cells of each row that is not empty.

    A row near the top with a name from `left` and one from `right` is a header. It says which
    columns to read, and what stands above it is a title. Faulty rows are reported at the end.
    """
    sample = islice(_rows(path, encoding, quoted=False), _SAMPLE_ROWS)
    quoted = _is_quoted([cell for _, cells in sample for cell in cells])
    header_line = 0
    columns = (0, 1)
    width = 2
    for number, cells in islice(_rows(path, encoding, quoted), _HEADER_ROWS):
        if named_columns := _find_columns(cells, left, right):
            header_line = number
            columns = named_columns
            width = len(cells)
            log.info("%s: the data starts below the header on line %d", path, number)
            break
    problems: list[str] = []
    for number, cells in _rows(path, encoding, quoted):
        if number <= header_line:
            continue
        if len(cells) <= max(columns) or any(cells[width:]):
            hint = "; save it with tabs between the columns" if len(cells) == 1 else ""
            problems.append(
                f"{path}, line {number}: "
                f"expected {width} tab-separated columns, found {len(cells)}{hint}"
            )
            if len(problems) == _SAMPLE_ROWS:
                break
        elif any(cells[column] for column in columns):
            yield number, cells[columns[0]], cells[columns[1]]
    refuse(problems)


def _find_columns(
    cells: list[str], left: Collection[str], right: Collection[str]
) -> tuple[int, int] | None:
    """Return the first two columns that have a name from `left` and one from `right`, if any do."""
    names = [cell.lower() for cell in cells[:100]]
    for first, second in permutations(range(len(names)), 2):
        if names[first] in left and names[second] in right:
            return first, second
    return None


def _rows(path: PathLike, encoding: str, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the cells of each line that is not blank."""
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            cells = [cell.strip() for cell in line.split("\t")]
            if quoted:
                cells = [_unquoted(cell) for cell in cells]
            yield number, cells


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"').strip() if _QUOTED.fullmatch(cell) else cell


def _is_quoted(cells: list[str]) -> bool:
    """Return whether the quotes are a spreadsheet's and not the text's.

    A spreadsheet's are all well formed, and they wrap every cell, or just those cells that hold a
    quote or a separator.
    """
    with_quotes = [cell for cell in cells if '"' in cell]
    if not with_quotes or not all(_QUOTED.fullmatch(cell) for cell in with_quotes):
        return False
    only_where_needed = all(re.search('[",;]', cell[1:-1]) for cell in with_quotes)
    return only_where_needed or all('"' in cell for cell in cells if cell)
