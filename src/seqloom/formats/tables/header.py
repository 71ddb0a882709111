"""Finding a table's header, and the columns that a task wants."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from seqloom.errors import InputError, first_few, quoted
from seqloom.formats.kinds import Kind
from seqloom.formats.names import NUMBERING, is_among, is_usual
from seqloom.formats.text import plain_name
from seqloom.terminal import command_line

Chosen = Sequence[str | int] | None
"""The value of `data.columns`: each column by its name, or by its number from 1."""

COLUMN_LIMIT = 16_384
_HEADER_ROWS = 20
_FULL_TITLE_ROWS = 5


class Row(NamedTuple):
    line: int
    cells: list[str]


class Ambiguous(Exception):
    """A header names columns of the right kind, but does not settle which to read."""


class TwoReadings(InputError):
    """A refusal that gives the value of `data.columns` for each of two plausible readings."""

    def __init__(
        self, first: str, columns: Sequence[str | int], second: str, others: Sequence[str | int]
    ) -> None:
        one, other = (
            command_line(f"data.columns={','.join(map(str, x))}") for x in (columns, others)
        )
        super().__init__(f"{first}, set {one}; {second}, set {other}")
        self.columns = list(columns)


class Columns:
    """The columns that a task wants: for each role, the names that it goes by, the best first."""

    other_form = ""
    """Advice on what the task takes besides tables, for a file with a single column."""
    optional: ClassVar[Sequence[str]] = ()
    """The roles whose field a record may lack, as some programs write a null."""
    takes_lists: ClassVar[Sequence[str]] = ()
    """The roles whose field may be a list, which becomes a cell of JSON."""

    def __init__(
        self, roles: Mapping[str, Sequence[str]], further: Sequence[Sequence[str]] = ()
    ) -> None:
        self.roles = roles
        self.further = further
        """The names of columns that a table need not have. Their cells follow the roles'."""
        self.found_names: Sequence[str] = ()
        """What the table that was last read calls each role's column, if it has a header."""

    def __str__(self) -> str:
        return " and ".join(f"the {role}" for role in self.roles)

    def locate(self, names: Sequence[str]) -> list[int] | None:
        """Return the place of each role in a row, if that row can only be a header."""
        places: list[int] = []
        for role in self.roles:
            place = self.find(role, names, places)
            if place is None:
                return None
            places.append(place)
        return places

    def locate_in_top_row(self, names: Sequence[str]) -> list[int] | None:
        """Return the places in a row with no data above it, which needs less to be a header.

        If it has only usual names, and as many as there are roles, their order decides.
        """
        filled = [name for name in names if name]
        has_index = bool(filled) and not names[0] and self.is_known(filled[0])  # as from pandas
        is_varied = has_index or len(set(map(plain_name, filled))) == len(filled) > 1
        if (places := self.locate(names)) or not (is_varied and self.are_names(filled)):
            return places
        places = [i for i, name in enumerate(names) if name and not is_among(name, NUMBERING)]
        return self.in_order(names, places)

    def in_order(self, names: Sequence[str], places: list[int]) -> list[int]:
        """Give those columns the roles from left to right, unless their names say otherwise."""
        for order in (places, places[::-1]) if len(places) == len(self.roles) else ():
            if all(map(self.may_be, self.roles, (names[place] for place in order))):
                return order
        raise Ambiguous(f"its header ({quoted(names)}) does not name {self}")

    def may_be(self, role: str, name: str) -> bool:
        """Tell whether nothing speaks against a column with that name having that role."""
        suited = [x for x in self.roles if self.find(x, [name], ()) is not None]
        return role in suited or not suited

    def are_names(self, cells: Sequence[str]) -> bool:
        """Tell whether these cells of a top row name columns. pandas numbers them from 0."""
        is_numbered = list(cells) == [str(number) for number in range(max(len(cells), 2))]
        return is_numbered or all(is_usual(cell) or self.is_known(cell) for cell in cells)

    def confirm(
        self, where: str, names: Sequence[str], places: list[int], rows: list[list[str]]
    ) -> None:
        """Refuse the columns that a header gave, if the first rows cast doubt on them."""

    def locate_further(self, names: Sequence[str]) -> list[int | None]:
        """Return the place of each further column in a header, if it has one."""
        if not self.further:
            return []
        plain = [plain_name(name) for name in names]
        return [next((plain.index(x) for x in own if x in plain), None) for own in self.further]

    def is_unmistakable(self, names: Sequence[str]) -> bool:
        """Tell whether a row is a header wherever it stands, even one of other columns."""
        return False

    def find(self, role: str, names: Sequence[str], taken: Sequence[int]) -> int | None:
        """Return the column that has the best of a role's names, among those not yet taken."""
        for wanted in self.roles[role]:
            places = [
                i for i, name in enumerate(names) if _is_named(name, wanted) and i not in taken
            ]
            if len(places) > 1:
                raise Ambiguous(f"more than one column is named {wanted}")
            if places:
                return places[0]
        return None

    def is_known(self, name: str) -> bool:
        """Tell whether a header could have this cell."""
        return any(_is_named(name, wanted) for names in self.roles.values() for wanted in names)


@dataclass(frozen=True)
class Header:
    line: int
    """The line of the header, or 0 if there is none."""
    places: list[int]
    width: int
    """No row may have anything past this many cells."""
    names: Sequence[str] = ()


@dataclass
class Layout:
    """What reading a table finds out about it, and a writer needs to add to it."""

    path: str = ""
    encoding: str = "utf-8"
    kind: Kind = Kind.DELIMITED
    """JSON Lines count as JSON."""
    names: list[str] = field(default_factory=list)
    """The header's cells, or the outermost keys of all the records."""
    header: Header = field(default_factory=lambda: Header(0, [], 0))
    header_lines: set[int] = field(default_factory=set)
    """The header's line, and those that repeat it."""
    separator: str = ""
    """Delimited text has none if it has one column."""
    is_declared: bool = False
    """Whether the first line is one such as `sep=;`."""
    has_quotes: bool = False
    is_quoted: bool = False
    """Whether the quotation marks are a spreadsheet's, and not part of the text."""
    sheet: str = ""
    """The name of the sheet's XML file within the workbook."""


def find_header(rows: Sequence[Row], path: str, columns: Columns, chosen: Chosen) -> Header:
    """Look through a table's first rows that are not empty, for the first that names columns."""
    usual_cells = _usual_cells(rows)
    constants = _constant_cells(rows)
    full_rows_above = 0
    for row in rows[:_HEADER_ROWS]:
        names = ["" if (place, x) in constants else x for place, x in enumerate(row.cells)]
        is_top = full_rows_above == 0 or columns.is_unmistakable(names)
        try:
            places = _places_if_header(names, columns, chosen, is_top)
        except Ambiguous as reason:
            if is_top or _filled(row) == sum(map(columns.is_known, names)) > 2:
                raise _unsettled(f"{path}, line {row.line}", str(reason), columns) from reason
            places = None
        if places:
            return Header(row.line, places, len(row.cells), row.cells)
        if _filled(row) >= usual_cells:
            full_rows_above += 1
        if full_rows_above > _FULL_TITLE_ROWS:
            break
    return _without_header(rows, path, columns, chosen)


def count_title_rows(rows: Sequence[Row], header: Header, path: str, chosen: Chosen) -> int:
    """Count the rows above the header, unless they are data.

    Rows as full as those of the data may be either. They are a title if they come between a
    heading and an empty row, and otherwise `data.columns` decides, by names or by numbers.
    """
    above = [row for row in rows[:_HEADER_ROWS] if row.line < header.line]
    full = [row for row in above if _filled(row) >= _usual_cells(rows)]
    if not full or (full[0] is not above[0] and above[-1].line < header.line - 1):
        return len(above)
    if chosen:
        return len(above) if any(isinstance(column, str) for column in chosen) else 0
    raise TwoReadings(
        f"{path}, line {full[0].line} ({quoted(full[0].cells)}) is above the header of line "
        f"{header.line}. If the rows there are a title",
        [header.names[place] for place in header.places],
        "if they are data",
        [place + 1 for place in header.places],
    )


def locate_fields(names: list[str], where: str, columns: Columns, chosen: Chosen) -> list[int]:
    """Find the wanted ones among a record's fields. Those of a JSON array are its places."""
    try:
        if chosen:
            places = _chosen_places(names, chosen)
        elif names == [str(number) for number in range(1, len(columns.roles) + 1)]:
            places = list(range(len(names)))
        else:
            places = columns.locate_in_top_row(names)
    except Ambiguous as reason:
        raise _unsettled(where, str(reason), columns) from reason
    if not places:
        wanted = f"data.columns={','.join(map(str, chosen))}" if chosen else columns
        cause = f"its fields ({first_few([name[:40] for name in names])}) do not name {wanted}"
        raise _unsettled(where, cause, columns)
    return places


def _is_named(name: str, wanted: str) -> bool:
    """Compare a name with a plain one. A nested field, `a.b`, also answers to `b`."""
    name = plain_name(name)
    return name == wanted or (name.endswith(f".{wanted}") and " " not in name.rpartition(".")[0])


def _constant_cells(rows: Sequence[Row]) -> set[tuple[int, str]]:
    """Find what most rows have in one place, such as a language's code. It names no column."""
    distinct = {tuple(row.cells) for row in rows[: 2 * _HEADER_ROWS]}
    counts = Counter(placed for cells in distinct for placed in enumerate(cells))
    return {placed for placed, count in counts.items() if count > max(len(distinct) / 2, 1)}


def _places_if_header(
    cells: list[str], columns: Columns, chosen: Chosen, is_top: bool
) -> list[int] | None:
    if not chosen:
        return columns.locate_in_top_row(cells) if is_top else columns.locate(cells)
    places = _chosen_places(cells, chosen)
    if not places or any(isinstance(column, str) for column in chosen):
        return places
    if is_top:
        return places if columns.are_names([cells[place] for place in sorted(places)]) else None
    return places if columns.locate(cells) else None


def _chosen_places(names: Sequence[str], chosen: Sequence[str | int]) -> list[int] | None:
    places = []
    for column in chosen:
        if isinstance(column, int):
            matches = [column - 1] if column <= len(names) else []
        else:
            wanted = plain_name(column)
            matches = [i for i, name in enumerate(names) if plain_name(name) == wanted]
            matches = matches or [i for i, name in enumerate(names) if _is_named(name, wanted)]
        if len(matches) > 1:
            raise Ambiguous(f"more than one column is named {column}")
        if not matches:
            return None
        places.append(matches[0])
    return places


def _without_header(rows: Sequence[Row], path: str, columns: Columns, chosen: Chosen) -> Header:
    """Take the columns by number or, if there are just enough of them, in order."""
    widths = Counter(len(row.cells) for row in rows)
    width = max(widths, key=lambda width: (widths[width], width == len(columns.roles)))
    first = next(row for row in rows if len(row.cells) == width)
    where = f"{path}, line {first.line}"
    shown = first_few([repr(cell[:30]) for cell in first.cells])
    if chosen:
        numbers = [column for column in chosen if isinstance(column, int)]
        if len(numbers) < len(chosen) or max(numbers) > width:
            wanted = ",".join(map(str, chosen))
            raise InputError(f"{where}: data.columns={wanted} does not fit its cells ({shown})")
        return Header(0, [number - 1 for number in numbers], width)
    if width == len(columns.roles):
        return Header(0, list(range(width)), width)
    if width == 1:
        raise InputError(
            f"{where}: expected {columns} in columns, but found only one column ({shown}); "
            "in a text file, put a tab, a comma, a semicolon or | between the cells"
            f"{columns.other_form}"
        )
    used = [i for i in range(width) if any(row.cells[i] for row in rows if len(row.cells) > i)]
    if len(used) != len(columns.roles):
        cause = f"it has {len(used)} columns ({shown}), and no header names {columns}"
        raise _unsettled(where, cause, columns)
    return Header(0, used, used[-1] + 1)


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _usual_cells(rows: Sequence[Row]) -> int:
    """Count the cells that make a row as full as those of the data."""
    return max(Counter(map(_filled, reversed(rows))).most_common(1)[0][0], 2)


def _unsettled(where: str, cause: str, columns: Columns) -> InputError:
    example = ",".join(str(number + 1) for number in range(len(columns.roles)))
    return InputError(
        f"{where}: {cause}; choose {columns} with data.columns, "
        f"by name or by number from 1, such as data.columns={example}"
    )
