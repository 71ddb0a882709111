"""Tables in Excel's workbooks. openpyxl reads them a row at a time, whatever their extent."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

from seqloom.errors import InputError, first_few, log
from seqloom.formats.tables.header import Layout, Row
from seqloom.formats.tables.records import as_text

_UNPACKED_BYTES = 1 << 30
_SAMPLE_ROWS = 20
ROW_LIMIT = 1 << 20  # Excel's own


def read_workbook(layout: Layout) -> Iterator[Row]:
    """Yield the rows of the first visible sheet with a table, none narrower than one above."""
    import openpyxl  # it is slow to import

    # It says so of sparklines and the like, but no workbook that is read is saved through it.
    warnings.filterwarnings("ignore", ".* will be removed", UserWarning, "openpyxl")
    path = layout.path
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _UNPACKED_BYTES:
                raise InputError(f"{path} unpacks to more than 1 GiB; save it as .csv")
        with Path(path).open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # they are about styles
                workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with closing(workbook):
                yield from _rows_of_first_sheet(workbook, layout)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # they come from its zip, XML and number parsers, and its own
        raise InputError(f"cannot read {path} as an Excel workbook: {error}") from error


def _rows_of_first_sheet(workbook: Any, layout: Layout) -> Iterator[Row]:
    path = layout.path
    visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    widths = {sheet: _width_at_top(sheet, path) for sheet in visible}
    filled = [sheet for sheet in visible if widths[sheet]]
    if not filled:
        return
    chosen = next((sheet for sheet in filled if widths[sheet] > 1), filled[0])
    layout.sheet = chosen._worksheet_path
    if others := [repr(sheet.title) for sheet in filled if sheet is not chosen]:
        log.warning(
            "%s: only the sheet %r is read, and not %s", path, chosen.title, first_few(others)
        )
    errors: list[str] = []
    yield from _rows(chosen, path, errors)
    if errors:
        log.warning("%s: cells with an error are taken as empty: %s", path, first_few(errors))


def _width_at_top(sheet: Any, path: str) -> int:
    """Count the cells of the fullest row there. A cover or a page of notes has one."""
    rows = islice(_rows(sheet, path, []), _SAMPLE_ROWS)
    return max((sum(map(bool, row.cells)) for row in rows), default=0)


def _rows(sheet: Any, path: str, errors: list[str]) -> Iterator[Row]:
    """Yield the rows that are not empty, and note in `errors` the cells such as `#N/A`."""
    sheet.reset_dimensions()  # some programs state a wrong extent
    width = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        where = f"{path}, line {number}"
        if number > ROW_LIMIT:
            raise InputError(f"{where}: past the last row that a sheet can have")
        cells = []
        for place, cell in enumerate(row, 1):
            if cell.data_type == "e":
                errors.append(f"{cell.coordinate} ({cell.value})")
            value = None if cell.data_type == "e" else cell.value
            if isinstance(value, datetime) and value.time() == time():
                value = value.date()
            text = _unescaped(value) if isinstance(value, str) else value
            cells.append(as_text(text, where, f"column {place}"))
        if any(cells):
            width = max(width, len(cells))  # a sheet does not store the empty cells at a row's end
            yield Row(number, cells + [""] * (width - len(cells)))


def _unescaped(text: str) -> str:
    """Excel's escapes are units of UTF-16, so an emoji may be two: `_xD83D__xDE00_`."""
    from openpyxl.utils.escape import unescape

    return unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
