"""The one reader of tables: delimited text, JSON, Excel and Parquet."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from seqloom.errors import InputError, first_few, log, refuse
from seqloom.formats.json_records import holds_json
from seqloom.formats.kinds import Kind, kind_of
from seqloom.formats.tables.delimited import read_delimited
from seqloom.formats.tables.header import (
    COLUMN_LIMIT,
    Chosen,
    Columns,
    Layout,
    Row,
    count_title_rows,
    find_header,
    locate_fields,
)
from seqloom.formats.tables.records import Record, as_json, as_text, read_json, read_parquet
from seqloom.formats.tables.workbook import read_workbook

__all__ = ["Columns", "note_left_out", "read_every_row", "read_table"]

_SAMPLE_ROWS = 1000
_MOST_PROBLEMS = 10_000


def read_table(path: str, encoding: str, columns: Columns, chosen: Chosen = None) -> Iterator[Row]:
    """Yield the number and the wanted cells of each row that has any, and count the other rows.

    `chosen` is `data.columns`. What is ambiguous is refused at once, and faulty rows are reported
    together at the end.
    """
    lines = []
    for row in read_every_row(path, encoding, columns, chosen):
        if any(row.cells[: len(columns.roles)]):
            yield row
        else:
            lines.append(row.line)
    note_left_out(path, lines, f"rows in which {columns} are empty")


def note_left_out(path: str, lines: Sequence[int], what: str) -> None:
    if lines:
        log.warning(
            "%s: left out %s: %s (line %s)", path, what, f"{len(lines):,}", first_few(lines)
        )


def read_every_row(
    path: str, encoding: str, columns: Columns, chosen: Chosen, layout: Layout | None = None
) -> Iterator[Row]:
    """Yield also the rows that have something only in other columns, and fill in any `layout`."""
    if chosen and len(chosen) != len(columns.roles):
        raise InputError(f"data.columns must name {len(columns.roles)} columns: {columns}")
    kind = kind_of(path)
    if kind == Kind.OTHER_SPREADSHEET:
        raise InputError(f"cannot read {path}: save it as .xlsx or .csv")
    found = layout or Layout()
    found.path, found.encoding = path, encoding
    if kind == Kind.WORKBOOK:
        found.kind = kind
        return _from_grid(read_workbook(found), found, columns, chosen)
    if kind == Kind.PARQUET:
        found.kind, records = kind, read_parquet(path)
    elif holds_json(path, encoding):
        found.kind, records = Kind.JSON, read_json(path, encoding)
    else:
        return _from_grid(read_delimited(found, columns, chosen), found, columns, chosen)
    return _from_records(_noting_keys(records, found) if layout else records, path, columns, chosen)


def _noting_keys(
    records: Iterator[tuple[int, Record]], layout: Layout
) -> Iterator[tuple[int, Record]]:
    keys: dict[str, None] = {}
    for number, record in records:
        keys |= dict.fromkeys(name.partition(".")[0] for name in record)
        yield number, record
    layout.names = list(keys)


def _from_grid(
    rows: Iterable[Row], layout: Layout, columns: Columns, chosen: Chosen
) -> Iterator[Row]:
    """Take the wanted cells from rows that may have a title and a header above them."""
    path = layout.path
    rows = (row for row in rows if any(row.cells))
    sample = list(islice(rows, _SAMPLE_ROWS))
    if not sample:
        return
    header = find_header(sample, path, columns, chosen)
    layout.header, layout.names = header, list(header.names)
    if title_rows := count_title_rows(sample, header, path, chosen):
        log.info("%s: rows skipped as a title: %d", path, title_rows)
        del sample[:title_rows]
    if header.line:
        below = [row.cells for row in sample if row.line > header.line]
        _settle(f"{path}, line {header.line}", header.names, header.places, below, columns, chosen)
    fewest = max(header.places) + 1
    further = columns.locate_further(header.names)
    problems = []
    for number, cells in chain(sample, rows):
        if cells == header.names:  # joined files repeat their header
            layout.header_lines.add(number)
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
    records: Iterator[tuple[int, Record]], path: str, columns: Columns, chosen: Chosen
) -> Iterator[Row]:
    """Take the wanted fields from records. The first ones settle their names, in whatever order."""
    sample = list(islice(records, _SAMPLE_ROWS))
    if not sample:
        return
    where = f"{path}, line {sample[0][0]}"
    fields = list(dict.fromkeys(name for _, record in sample for name in record))[:COLUMN_LIMIT]
    places = locate_fields(fields, where, columns, chosen)
    texts = [
        [str(x) if isinstance(x, str | int | float) else "" for x in map(own.get, fields)]
        for _, own in sample
    ]
    _settle(where, fields, places, texts, columns, chosen)
    names = [fields[place] for place in places]
    needed = [
        x for x, role in zip(names, columns.roles, strict=True) if role not in columns.optional
    ]
    listed = [
        x for x, role in zip(names, columns.roles, strict=True) if role in columns.takes_lists
    ]
    problems = []
    for number, record in chain(sample, records):
        where = f"{path}, line {number}"
        try:
            if missing := [name for name in needed if name not in record]:
                raise InputError(f"{where}: the record has no {missing[0]!r}")
            fields = list(record)
            further = (None if x is None else fields[x] for x in columns.locate_further(fields))
            wanted = (*names, *further)
            record |= {x: as_json(record[x]) for x in listed if isinstance(record.get(x), list)}
            cells = ["" if x is None else as_text(record.get(x), where, x) for x in wanted]
            yield Row(number, cells)
        except InputError as error:
            problems.append(str(error))
            if len(problems) == _MOST_PROBLEMS:
                break
    refuse(problems)


def _settle(
    where: str,
    names: Sequence[str],
    places: list[int],
    rows: list[list[str]],
    columns: Columns,
    chosen: Chosen,
) -> None:
    """Confirm the columns that a header gave, keep their names, and tell the user."""
    if not chosen:
        columns.confirm(where, names, places, rows)
    columns.found_names = [names[place] for place in places]
    roles = zip(columns.found_names, columns.roles, strict=True)
    log.info(
        "%s: reading %s", where, " and ".join(f"{x[:40]!r} as the {role}" for x, role in roles)
    )
