"""Writing delimited text. Cells are put between those that are there, which keep their bytes."""

import codecs
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import IO

from seqloom.errors import InputError
from seqloom.formats.tables.delimited import QUOTED, ends_in_returns, sample_lines, table_rows
from seqloom.formats.tables.header import Layout
from seqloom.formats.tables.writers.cells import (
    Cells,
    Types,
    Value,
    exact_encoding,
    exact_lines,
    joined,
)
from seqloom.formats.text import read_lines

SEPARATORS = {".csv": (",", ";"), ".tsv": ("\t",), ".tab": ("\t",), ".psv": ("|",)}

_MISREAD = re.compile(r"(?!-\d+(\.\d+)?\Z)\s*[=+@-].|0\d+\Z", re.DOTALL)
"""Text that a spreadsheet would take for a formula, or for a number that is written otherwise."""
_FRACTION = re.compile(r"[+-]?(?:\d+|\d{1,3}(?:[., ]\d{3})+)([.,])(?!(?<!\b0.)\d{3}\Z)\d+")
"""A number that shows its decimal mark, as 1,234 does not."""
_SAMPLE_ROWS = 1000


@dataclass(frozen=True)
class _Style:
    separator: str
    decimal_mark: str = "."
    quotes_all: bool = False
    quotes_are_text: bool = False

    def cell(self, value: Value) -> str:
        if value is None:
            return ""
        if isinstance(value, str | list):
            text = joined(value)
            text = f"'{text}" if _MISREAD.match(text) else text
        else:
            text = str(value).replace(".", self.decimal_mark)
        if self.quotes_are_text and not {self.separator, "\r", "\n"}.isdisjoint(text):
            raise InputError(
                f"cannot put {text[:40]!r} into the table: it needs quotation marks, which are "
                "text there; save the table as .csv from a spreadsheet"
            )
        if self.quotes_all and (isinstance(value, str | list) or "," in text):
            return _quoted(text)
        return text if self.quotes_are_text else self.guarded(text)

    def guarded(self, text: str) -> str:
        return text if {self.separator, '"', "\r", "\n"}.isdisjoint(text) else _quoted(text)


def suffix_for(layout: Layout) -> str:
    return next((suffix for suffix, own in SEPARATORS.items() if layout.separator in own), "")


def write(
    types: Types, rows: Iterable[Mapping[str, Value]], stream: IO[bytes], suffix: str
) -> None:
    style = _Style(SEPARATORS[suffix][0])
    for values in chain([types], (map(row.get, types) for row in rows)):
        stream.write(f"{style.separator.join(map(style.cell, values))}\n".encode())


def fill(layout: Layout, cells: Cells, stream: IO[bytes], suffix: str) -> None:
    """A table of one column has no separator yet, and gets that of the suffix."""
    style = _style_of(layout, layout.separator or SEPARATORS.get(suffix, "\t")[0])
    encoding = exact_encoding(layout)
    try:
        stream.writelines(codecs.iterencode(_filled_rows(layout, cells, style), encoding))
    except UnicodeEncodeError as error:
        raise InputError(
            f"{layout.path} is {encoding.upper()} text, which has no "
            f"{error.object[error.start]!r} for the new cells; save it as UTF-8"
        ) from error


def _filled_rows(layout: Layout, cells: Cells, style: _Style) -> Iterator[str]:
    header = layout.header
    places = cells.places(header.names, header.width)
    quoted = f"(?:[\ufeff ]*{QUOTED.pattern})?" if layout.is_quoted else ""
    cell = re.compile(f"({quoted}[^{style.separator}]*)[{style.separator}]")
    lines = _lines(layout)
    for row, following in pairwise(chain(table_rows(layout), [None])):
        assert row
        whole = "".join(islice(lines, following and following.line - row.line))
        text = whole.rstrip("\r\n\ufeff")
        values = {x: x for x in places} if row.line in layout.header_lines else cells.of(row.line)
        is_title = row.line < header.line or (row.line == 1 and layout.is_declared)
        if not values and (is_title or len(row.cells) < 2):
            yield whole
            continue
        if layout.separator or style.separator == "\t":
            own = cell.findall(text + style.separator)
        else:
            bare = text.lstrip("\ufeff")
            is_quoted = QUOTED.fullmatch(bare.strip())
            own = [text if is_quoted else text.removesuffix(bare) + style.guarded(bare)]
        own += [""] * (max(places.values()) + 1 - len(own))
        for name, value in values.items():
            if value is not None and not any(row.cells[places[name] :][:1]):
                own[places[name]] = style.cell(value)
        yield style.separator.join(own) + whole[len(text) :]


def _lines(layout: Layout) -> Iterator[str]:
    """Yield the lines as they are, split where the reader splits them."""
    is_split = ends_in_returns(sample_lines(read_lines(layout.path, layout.encoding)))
    for line in exact_lines(layout):
        *parts, _ = line.rstrip("\r\n").split("\r") if is_split else [line]
        yield from (f"{part}\r" for part in parts)
        yield line[sum(map(len, parts)) + len(parts) :]


def _style_of(layout: Layout, separator: str) -> _Style:
    """Numbers show the decimal mark. Without any, semicolons do: they are there to free commas."""
    rows = islice(table_rows(layout), _SAMPLE_ROWS)
    marks = Counter(x[1] for row in rows for x in map(_FRACTION.fullmatch, row.cells) if x)
    mark = max(",." if separator == ";" else ".,", key=marks.__getitem__)
    if not layout.is_quoted:
        is_kept = bool(layout.separator) or separator == "\t"
        return _Style(separator, mark, quotes_are_text=layout.has_quotes and is_kept)
    needless = re.compile(f'(?<![^{separator}])"[^",;\r{separator}]+"(?![^{separator}])')
    lines = sample_lines(read_lines(layout.path, layout.encoding))
    return _Style(separator, mark, quotes_all=any(map(needless.search, lines)))


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
