"""The one reader of tables: delimited text, JSON Lines, Excel and Parquet."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from seqloom.errors import InputError, log, refuse
from seqloom.formats.kinds import Kind, holds_json_lines, kind_of
from seqloom.formats.tables.delimited import read_delimited
from seqloom.formats.tables.header import Chosen, Columns, Row, find_header, locate_fields
from seqloom.formats.tables.records import Record, as_text, read_json_lines, read_parquet
from seqloom.formats.tables.workbook import read_workbook

__all__ = ["Columns", "read_table"]

_SAMPLE_ROWS = 1000
_MOST_PROBLEMS = 10_000


def read_table(path: str, encoding: str, columns: Columns, chosen: Chosen = None) -> Iterator[Row]:
    """Yield the number and the wanted cells of each row that has any.

    `chosen` is `data.columns`. What is ambiguous is refused at once, and faulty rows are reported
    together at the end.
    """
    if chosen and len(chosen) != len(columns.roles):
        raise InputError(f"data.columns must name {len(columns.roles)} columns: {columns}")
    kind = kind_of(path)
    if kind == Kind.OTHER_SPREADSHEET:
        raise InputError(f"cannot read {path}: save it as .xlsx or .csv")
    if kind == Kind.WORKBOOK:
        rows = _from_grid(read_workbook(path), path, columns, chosen)
    elif kind == Kind.PARQUET:
        rows = _from_records(read_parquet(path), path, columns, chosen)
    elif holds_json_lines(path, encoding):
        rows = _from_records(read_json_lines(path, encoding), path, columns, chosen)
    else:
        rows = _from_grid(read_delimited(path, encoding, columns, chosen), path, columns, chosen)
    return (row for row in rows if any(row.cells[: len(columns.roles)]))


def _from_grid(rows: Iterable[Row], path: str, columns: Columns, chosen: Chosen) -> Iterator[Row]:
    """Take the wanted cells from rows that may have a title and a header above them."""
    rows = (row for row in rows if any(row.cells))
    sample = list(islice(rows, _SAMPLE_ROWS))
    if not sample:
        return
    header = find_header(sample, path, columns, chosen)
    if header.line:
        names = [header.names[place] for place in header.places]
        _note_columns(f"{path}, line {header.line}", names, columns)
    if header.full_rows_above:
        log.warning(
            "%s: line %d is taken for the header, so the rows above it are not read; "
            "if they are data, put a header on the first line",
            path,
            header.line,
        )
    fewest = max(header.places) + 1
    further = columns.locate_further(header.names)
    problems = []
    for number, cells in chain(sample, rows):
        if number <= header.line or cells == header.names:  # joined files repeat their header
            continue
        if len(cells) >= fewest and not any(cells[header.width :]):
            extra = ["" if x is None or x >= len(cells) else cells[x] for x in further]
            yield Row(number, [cells[place] for place in header.places] + extra)
            continue
        problems.append(
            f"{path}, line {number}: expected {header.width} columns, found {len(cells)}"
        )
        if len(problems) == _MOST_PROBLEMS:
            break
    refuse(problems)


def _from_records(
    records: Iterable[tuple[int, Record]], path: str, columns: Columns, chosen: Chosen
) -> Iterator[Row]:
    """Take the wanted fields from records. The first settles their names, in whatever order."""
    names: Sequence[str] = ()
    problems = []
    for number, record in records:
        where = f"{path}, line {number}"
        if not names:
            names = locate_fields(list(record), where, columns, chosen)
            _note_columns(where, names, columns)
        try:
            if missing := [name for name in names if name not in record]:
                raise InputError(f"{where}: the record has no {missing[0]!r}")
            fields = list(record)
            further = (None if x is None else fields[x] for x in columns.locate_further(fields))
            wanted = (*names, *further)
            yield Row(number, ["" if x is None else as_text(record[x], where, x) for x in wanted])
        except InputError as error:
            problems.append(str(error))
            if len(problems) == _MOST_PROBLEMS:
                break
    refuse(problems)


def _note_columns(where: str, names: Sequence[str], columns: Columns) -> None:
    """Keep the names of the columns that are read, and tell the user."""
    columns.found_names = names
    roles = (
        f"{name[:40]!r} as the {role}" for name, role in zip(names, columns.roles, strict=True)
    )
    log.info("%s: reading %s", where, " and ".join(roles))
