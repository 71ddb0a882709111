"""The one writer of tables. It adds cells to a table and keeps all else, or makes a new one."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from seqloom.errors import InputError
from seqloom.files import PathLike
from seqloom.formats.kinds import SUFFIXES, TABLES, Kind, kind_of
from seqloom.formats.outputs import Inputs, compressing, is_stream, writing
from seqloom.formats.tables.header import Layout
from seqloom.formats.tables.writers import delimited, json_text, parquet
from seqloom.formats.tables.writers.cells import Cells, Types, Value, joined
from seqloom.formats.text import COMPRESSIONS, suffix_of

__all__ = ["Value", "fill_table", "joined", "names_table", "write_table"]

_BINARY = (Kind.WORKBOOK, Kind.PARQUET)


def names_table(path: PathLike) -> bool:
    return kind_of(path) in (*TABLES, Kind.JSON, Kind.OTHER_SPREADSHEET)


def fill_table(
    layout: Layout,
    output: PathLike,
    types: Types,
    rows: Iterable[tuple[int, Mapping[str, Value]]],
    inputs: Inputs = (),
    overwrite: bool = False,
) -> None:
    """Write a table again with more cells. A cell that has something is never changed.

    Args:
        layout: What was found by reading the table to its end.
        output: The file to write, which may be the table itself.
        types: The columns to fill. Those that the table lacks are added after its last.
        rows: Rows' numbers as the reader gave them, in order, each with its cells by column.
        inputs: The other files that the command reads.
        overwrite: Keep no backup.
    """
    path = Path(layout.path)
    suffix = suffix_of(output) if names_table(output) else suffix_of(path)
    if not (is_stream(output) or _may_be_named(layout, output)):
        own = suffix_of(path) or SUFFIXES[layout.kind].split()[0]
        raise InputError(
            f"cannot write {output}: the table keeps the format of {path}; end the output's name "
            f"in {delimited.suffix_for(layout) or own}, or convert the table first"
        )
    is_in_place = not is_stream(output) and Path(output).is_file() and path.samefile(output)
    inputs = inputs if is_in_place else [path, *inputs]
    adds_to = path.stat() if is_in_place else None
    with (
        writing(output, inputs, overwrite=overwrite, adds_to=adds_to, seekable=True) as stream,
        _packed(stream, output) as packed,
    ):
        _format(layout.kind).fill(layout, Cells(types, rows), packed, suffix)


def write_table(
    output: PathLike,
    types: Types,
    rows: Iterable[Mapping[str, Value]],
    inputs: Inputs = (),
    overwrite: bool = False,
) -> None:
    """Write a new table, in the format that its name gives."""
    if kind_of(output) == Kind.OTHER_SPREADSHEET or suffix_of(output) == ".xlsm":
        raise InputError(f"cannot write {output}: end its name in .xlsx or .csv")
    with (
        writing(output, inputs, overwrite=overwrite, seekable=True) as stream,
        _packed(stream, output) as packed,
    ):
        _format(kind_of(output)).write(types, rows, packed, suffix_of(output))


def _format(kind: Kind) -> Any:
    if kind == Kind.WORKBOOK:
        from seqloom.formats.tables.writers import workbook  # openpyxl is slow to import

        return workbook
    return {Kind.DELIMITED: delimited, Kind.PARQUET: parquet}.get(kind, json_text)


def _may_be_named(layout: Layout, output: PathLike) -> bool:
    kind, suffix = kind_of(output), suffix_of(output)
    if suffix == suffix_of(layout.path) or not names_table(output):
        return kind == layout.kind or layout.kind not in _BINARY
    if layout.kind == Kind.DELIMITED:
        return layout.separator in delimited.SEPARATORS.get(suffix, ()) or (
            kind == Kind.DELIMITED and not layout.separator
        )
    if layout.kind == Kind.JSON and kind_of(layout.path) not in (Kind.JSON, Kind.JSON_LINES):
        return kind in (Kind.JSON, Kind.JSON_LINES)
    return kind == kind_of(layout.path) != Kind.WORKBOOK  # .xlsm is not another name for .xlsx


@contextmanager
def _packed(stream: IO[bytes], output: PathLike) -> Iterator[IO[bytes]]:
    if kind_of(output) in _BINARY and (suffix := Path(output).suffix.lower()) in COMPRESSIONS:
        raise InputError(f"cannot write {output}: it is compressed already; leave out {suffix}")
    with compressing(stream, output) as packed:
        yield packed
