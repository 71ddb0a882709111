"""Tables as text, with a tab, a comma, a semicolon or a bar between the cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, dropwhile, islice

from seqloom.errors import InputError, quoted
from seqloom.formats.kinds import DELIMITERS
from seqloom.formats.tables.header import COLUMN_LIMIT, Chosen, Columns, Layout, Row, find_header
from seqloom.formats.text import read_lines

_DECLARATION = re.compile(r'"?sep=([\t,;|])"?', re.IGNORECASE)  # Excel's, on the first line
QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_NUMBER = re.compile(r"([+-]?[\d.]*\d(e[+-]?\d+)?)?", re.IGNORECASE)
_SAMPLE_LINES = 10_000
_SAMPLE_CHARACTERS = 5_000_000
_ROWS_TO_FIND_DELIMITER = 500
_EVEN_SHARE = 0.9


def read_delimited(layout: Layout, columns: Columns, chosen: Chosen) -> Iterator[Row]:
    """Yield every row. The wanted columns help to tell what separates the cells."""
    path = layout.path
    lines = partial(_table_lines, path, layout.encoding)
    sample = sample_lines(lines())
    if declaration := _DECLARATION.fullmatch(sample[0] if sample else ""):
        delimiter = declaration[1]
    else:
        delimiter = _find_delimiter(sample, path, columns, chosen)
    skipped, later = (0, sample) if _has_quote(sample) else _from_first_quote(lines())
    is_quoted = _is_quoted(later, delimiter, is_head=not skipped)
    if not is_quoted and (row := _row_of_two_readings(later, delimiter)):
        if not declaration:
            raise InputError(
                f"{path}, line {skipped + row.line}: this is one row ({quoted(row.cells)}) if the "
                "quotation marks are a spreadsheet's, and a row for each line if they are text. "
                "For one row, add a first line of sep= and the separator; for either, save the "
                "table with commas or as JSON Lines"
            )
        is_quoted = True
    layout.separator = delimiter if any(delimiter in line for line in sample) else ""
    layout.has_quotes, layout.is_quoted = bool(later), is_quoted
    layout.is_declared = bool(declaration)
    return islice(table_rows(layout), layout.is_declared, None)


def table_rows(layout: Layout) -> Iterator[Row]:
    """Split all the lines into rows, once it is known how."""
    lines = _table_lines(layout.path, layout.encoding)
    return _rows(lines, layout.separator or "\t", layout.is_quoted, layout.path)


def ends_in_returns(sample: list[str]) -> bool:
    between_cells = QUOTED.sub("", "\n".join(sample))
    return between_cells.count("\r") > between_cells.count("\n") + 1


def _table_lines(path: str, encoding: str) -> Iterator[str]:
    """Read the lines. Where rows end in carriage returns, a line feed may be inside a cell."""
    lines = read_lines(path, encoding)
    sample = sample_lines(lines)
    if not ends_in_returns(sample):
        return chain(sample, lines)
    return (part for line in chain(sample, lines) for part in line.split("\r"))


def sample_lines(lines: Iterable[str]) -> list[str]:
    sample = []
    characters = 0
    for line in islice(lines, _SAMPLE_LINES):
        sample.append(line)
        characters += len(line)
        if characters > _SAMPLE_CHARACTERS:
            break
    return sample


def _is_cut_short(sample: list[str]) -> bool:
    return len(sample) == _SAMPLE_LINES or sum(map(len, sample)) > _SAMPLE_CHARACTERS


def _find_delimiter(sample: list[str], path: str, columns: Columns, chosen: Chosen) -> str:
    """Choose what gives a header, or else tabs if most lines have them, or else even rows."""
    filled = [line for line in sample if line.strip()]
    may_be_one_column = len(columns.roles) == 1 and not chosen
    if may_be_one_column and filled and columns.is_known(filled[0].strip('" ')):
        return "\t"
    with_tabs = ["\t" in QUOTED.sub("", line) for line in filled]
    has_tabs = 2 * sum(with_tabs) > len(filled)
    if has_tabs and with_tabs[0]:
        return "\t"
    fits = {}
    for delimiter in DELIMITERS:
        if any(delimiter in line for line in filled):
            has_header, *shape = _fit(sample, delimiter, columns, chosen) or (False,)
            is_even = bool(shape) and shape[0] > _EVEN_SHARE and shape[-1]
            if has_header or is_even or not may_be_one_column:
                fits[delimiter] = (has_header, has_tabs and delimiter == "\t", *shape)
    best = [delimiter for delimiter, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1 and "\t" not in best:
        names = " or ".join(DELIMITERS[delimiter] for delimiter in best)
        raise InputError(
            f"{path}: its cells could be separated by {names}; give it a header that names "
            f"{columns}, or names for data.columns, or a first line such as sep={best[-1]}"
        )
    return best[0] if best else "\t"


def _fit(sample: list[str], delimiter: str, columns: Columns, chosen: Chosen) -> tuple[float, ...]:
    """Say how well the delimiter suits the lines, in figures that are compared in order."""
    try:
        is_quoted = _is_quoted(sample, delimiter, is_head=True)
        parsed = _rows(sample, delimiter, is_quoted, "", strict=False)
        rows = list(islice((row for row in parsed if any(row.cells)), _ROWS_TO_FIND_DELIMITER))
    except InputError:
        return ()
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    if not widths:
        return ()
    width, count = widths.most_common(1)[0]
    try:
        has_header = find_header(rows, "", columns, chosen).line > 0
    except InputError:
        has_header = False
    text = "\n".join(sample[: rows[-1].line])
    is_punctuation = delimiter in ",;" and text.count(delimiter) == text.count(f"{delimiter} ")
    return has_header, count / len(rows), width == len(columns.roles), not is_punctuation


def _is_quoted(sample: list[str], delimiter: str, is_head: bool) -> bool:
    """Tell whether quotation marks are a spreadsheet's, and not part of the text.

    Programs that write tabs or bars seldom quote, while sentences often begin with a quote. So
    there the marks are a spreadsheet's only if they are all well formed and wrap every cell, or
    just those cells that need it, or if the rows are uneven unless they are taken so.
    """
    if not _has_quote(sample):
        return False
    rows = [row.cells for row in _rows(sample, delimiter, False, "") if any(row.cells)]
    with_quotes = [cell for cells in rows for cell in cells if '"' in cell]
    if delimiter in ",;":
        is_plain = len(set(map(len, rows))) == 1 and not any(map(QUOTED.fullmatch, with_quotes))
        return not is_plain or bool(_as_quoted(sample, delimiter))
    if all(map(QUOTED.fullmatch, with_quotes)):
        # A program that quotes for a comma's sake would have done so long before.
        needs_quotes = '[",;\r]' if is_head else '["\r]'
        if all(re.search(needs_quotes, cell[1:-1]) for cell in with_quotes):
            return True
        table = dropwhile(lambda cells: sum(map(bool, cells)) < 2, rows)  # below any title
        return is_head and all(map(_quotes_all_but_numbers, table))
    joined = [row.cells for row in _as_quoted(sample, delimiter)]
    return bool(joined) and _count_misfits(joined) < _count_misfits(rows)


def _row_of_two_readings(sample: list[str], delimiter: str) -> Row | None:
    """Find a quoted cell with a line break, where the lines would pass for rows too.

    A spreadsheet would have left no quotation mark outside a quoted cell, and no uneven row.
    """
    joined = _as_quoted(sample, delimiter)
    text = "\n".join(sample[: joined[-1].line - 1] if joined and _is_cut_short(sample) else sample)
    whole_cell = f"(?<![^\n{delimiter}]){QUOTED.pattern}(?![^\n{delimiter}])"
    plain = [row.cells for row in _rows(sample, delimiter, False, "") if any(row.cells)]
    widths = {len(row.cells) for row in joined}
    if '"' in re.sub(whole_cell, "", text) or not widths <= set(map(len, plain)):
        return None
    return next((row for row in joined if "\n" in "".join(row.cells)), None)


def _has_quote(lines: list[str]) -> bool:
    return any('"' in line for line in lines)


def _from_first_quote(lines: Iterator[str]) -> tuple[int, list[str]]:
    """Count the lines before the first quotation mark, and sample those from there on."""
    for skipped, line in enumerate(lines):
        if '"' in line:
            return skipped, sample_lines(chain([line], lines))
    return 0, []


def _quotes_all_but_numbers(cells: list[str]) -> bool:
    unquoted = [cell for cell in cells if '"' not in cell]
    return len(unquoted) < len(cells) and all(map(_NUMBER.fullmatch, unquoted))


def _count_misfits(rows: list[list[str]]) -> tuple[int, int]:
    """Count the rows that do not fit the usual width, of two or more, and those that lack it."""
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    width = max(widths, key=widths.__getitem__, default=2)
    misfits = sum(len(cells) < width or any(cells[width:]) for cells in rows)
    return misfits, len(rows) - widths[width]


def _as_quoted(sample: list[str], delimiter: str) -> list[Row]:
    """Return the rows that there are if the quotes are a spreadsheet's, or none if they are not."""
    rows = []
    lines = iter(sample)
    try:
        for row in _rows(lines, delimiter, True, ""):
            if any(row.cells):
                rows.append(row)
    except InputError:
        ends_inside_a_cell = next(lines, None) is None and _is_cut_short(sample)
        if not ends_inside_a_cell:
            return []
    return rows


def _rows(
    lines: Iterable[str], delimiter: str, is_quoted: bool, path: str, strict: bool = True
) -> Iterator[Row]:
    if is_quoted:
        split = _quoted_rows(lines, delimiter, path, strict)
    else:
        split = enumerate((line.split(delimiter, COLUMN_LIMIT) for line in lines), 1)
    for number, cells in split:
        if len(cells) > COLUMN_LIMIT:
            raise InputError(f"{path}, line {number}: more than {COLUMN_LIMIT:,} columns")
        yield Row(number, [cell.strip() for cell in cells])


def _quoted_rows(
    lines: Iterable[str], delimiter: str, path: str, strict: bool
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        _for_csv(lines, delimiter), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    number = 1
    try:
        for cells in reader:
            yield number, [cell.replace("\0", "\r") for cell in cells]
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: its quotation marks are not as a spreadsheet writes them "
            f'({error}); wrap the whole cell in them, and double any inside it: "say ""yes"""'
        ) from error


def _for_csv(lines: Iterable[str], delimiter: str) -> Iterator[str]:
    """Spare `csv` what it cannot take: spaces after a closing quote, and a lone carriage return.

    The latter passes as a NUL, which no line has.
    """
    spaced = re.compile(f'("(?:[^"]|"")*+"?)(?: +(?=[{delimiter}]|$))?')
    opening = ""  # the quote of a cell that began on an earlier line
    for line in lines:
        if '" ' in line:
            line = spaced.sub(r"\1", opening + line).removeprefix(opening)
        if line.count('"') % 2:
            opening = "" if opening else '"'
        yield line.replace("\r", "\0") + "\n"
