"""Writing Excel's workbooks.

A sheet is filled by editing its XML, and the other parts are copied. Saving through openpyxl would
lose charts, pictures, pivot tables and the stored values of formulas.
"""

import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import IO, Any

from lxml import etree
from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.utils import coordinate_to_tuple, get_column_letter, range_boundaries

from seqloom.errors import InputError
from seqloom.formats.tables.header import COLUMN_LIMIT, Layout
from seqloom.formats.tables.workbook import ROW_LIMIT
from seqloom.formats.tables.writers.cells import Cells, Types, Value, joined

_MAIN = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
_KEEP_SPACES = {"{http://www.w3.org/XML/1998/namespace}space": "preserve"}
_NEEDS_ESCAPE = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_CELL_CHARACTERS = 32_767


def write(
    types: Types, rows: Iterable[Mapping[str, Value]], stream: IO[bytes], suffix: str
) -> None:
    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: Value) -> Any:
        if not isinstance(value, str | list):
            return value
        text = WriteOnlyCell(sheet, _escaped(value))
        text.data_type = "s"  # openpyxl would make a formula of =1+1
        return text

    try:
        for number, values in enumerate(chain([types], (map(row.get, types) for row in rows)), 1):
            if number > ROW_LIMIT:
                raise InputError(f"a sheet has at most {ROW_LIMIT:,} rows; write a .csv file")
            sheet.append(list(map(cell, values)))
    finally:
        sheet.close()
    book.save(stream)


def fill(layout: Layout, cells: Cells, stream: IO[bytes], suffix: str) -> None:
    with zipfile.ZipFile(layout.path) as old, zipfile.ZipFile(stream, "w") as new:
        changed = _filled_parts(old, layout, cells) if layout.sheet else {}
        for member in old.infolist():
            if member.filename in changed:
                tree = changed[member.filename].getroottree()
                content = etree.tostring(tree, encoding="UTF-8", standalone=True)
            else:
                content = old.read(member)
            new.writestr(member, content)


def _filled_parts(archive: zipfile.ZipFile, layout: Layout, cells: Cells) -> dict[str, Any]:
    """Fill the sheet. Its filter and its Excel table widen too, or sorting would part the rows."""
    header = layout.header
    links = get_rels_path(layout.sheet)
    related = get_dependents(archive, links) if links in archive.namelist() else []
    tables = [link.target for link in related if link.Type.endswith("/table")]
    parser = etree.XMLParser(resolve_entities=False, huge_tree=True)
    parts = {x: etree.fromstring(archive.read(x), parser) for x in (layout.sheet, *tables)}
    sheet = parts[layout.sheet]
    # The header's own width counts cells that only have a style, and misses unnamed formulas.
    rows = (own for number, _, own in _rows(sheet) if number >= header.line)
    width = max((place + 1 for own in rows for place in own if len(own[place])), default=0)
    places = cells.places(header.names, width)
    added = [name for name, place in places.items() if place >= width]
    if width + len(added) > COLUMN_LIMIT:
        raise InputError(f"{layout.path} has no room for more columns")
    for number, row, own in _rows(sheet):
        is_header = number in layout.header_lines
        for name, value in ({x: x for x in added} if is_header else cells.of(number)).items():
            if value is not None and len(cell := _cell(row, own, places[name], number)) == 0:
                _put(cell, value)
                if is_header and width - 1 in own:
                    cell.set("s", own[width - 1].get("s", "0"))
    for extent in sheet.iterfind(f"{_MAIN}dimension"):
        _widen(extent, width, added)
    for part in parts.values():
        if part.get("tableType", "worksheet") != "worksheet":  # a query decides its columns
            continue
        for area in part.iter(f"{_MAIN}table", f"{_MAIN}autoFilter"):
            _, top, right, _ = range_boundaries(area.get("ref", "A1"))
            if (top, right) == (header.line, width):
                _widen(area, width, added)
    return parts


def _rows(sheet: Any) -> Iterator[tuple[int, Any, dict[int, Any]]]:
    """Yield each row after its number, with its cells by place. Neither need state its own."""
    number = 0
    for row in sheet.iterfind(f"{_MAIN}sheetData/{_MAIN}row"):
        number = int(float(row.get("r", number + 1)))
        own = {}
        place = -1
        for cell in row.iterfind(f"{_MAIN}c"):
            place = coordinate_to_tuple(cell.get("r"))[1] - 1 if cell.get("r") else place + 1
            own[place] = cell
        yield number, row, own


def _cell(row: Any, own: dict[int, Any], place: int, number: int) -> Any:
    if place not in own:
        own[place] = row.makeelement(f"{_MAIN}c", r=f"{get_column_letter(place + 1)}{number}")
        row.insert(sum(other < place for other in own), own[place])
        row.attrib.pop("spans", None)
    return own[place]


def _put(cell: Any, value: str | float | list[str]) -> None:
    if isinstance(value, str | list):
        cell.set("t", "inlineStr")
        inline = etree.SubElement(cell, f"{_MAIN}is")
        etree.SubElement(inline, f"{_MAIN}t", _KEEP_SPACES).text = _escaped(value)
    else:
        cell.set("t", "n")
        etree.SubElement(cell, f"{_MAIN}v").text = str(value)


def _widen(area: Any, width: int, added: list[str]) -> None:
    _, _, right, bottom = range_boundaries(area.get("ref"))
    last = get_column_letter(max(right or 0, width + len(added)))
    area.set("ref", f"{area.get('ref').partition(':')[0]}:{last}{bottom or ''}")
    for columns in area.iterfind(f"{_MAIN}tableColumns"):
        for number, name in enumerate(added, max(int(x.get("id")) for x in columns) + 1):
            etree.SubElement(columns, f"{_MAIN}tableColumn", id=str(number), name=name)
        columns.set("count", str(len(columns)))


def _escaped(value: str | list[str]) -> str:
    text = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", joined(value))
    if len(text) > _CELL_CHARACTERS:
        raise InputError(
            f"{text[:40]!r}... is longer than the {_CELL_CHARACTERS:,} characters that a cell of "
            "Excel holds; write a .csv file"
        )
    return text
