"""What the writers of all formats share."""

import codecs
import io
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

import webencodings

from seqloom.formats.tables.header import Layout
from seqloom.formats.text import LINE_LIMIT, open_bytes, plain_name

Value = str | float | list[str] | None
Types = Mapping[str, type]
"""Each column's name, with `str`, `float` or `list` for what it holds."""


class Cells:
    """The cells to put into a table, which are made only as their rows come."""

    def __init__(self, types: Types, rows: Iterable[tuple[int, Mapping[str, Value]]]) -> None:
        self.types = types
        self._rows = iter(rows)
        self._next: tuple[int, Mapping[str, Value]] = 0, {}

    def of(self, number: int) -> Mapping[str, Value]:
        while self._next[0] < number:
            self._next = next(self._rows, (sys.maxsize, {}))
        return self._next[1] if self._next[0] == number else {}

    def places(self, names: Sequence[str], width: int) -> dict[str, int]:
        """Find each column among a table's names, or else give it a place past that width."""
        plain = list(map(plain_name, names))
        new = [name for name in self.types if plain_name(name) not in plain]
        return {
            name: width + new.index(name) if name in new else plain.index(plain_name(name))
            for name in self.types
        }


def joined(value: str | list[str]) -> str:
    """Give a list as text, for the formats that have no lists."""
    return value if isinstance(value, str) else ",".join(value)


def exact_encoding(layout: Layout) -> str:
    """Name the codec under which a byte-order mark is neither dropped nor added."""
    codec = codecs.lookup(layout.encoding)
    with open_bytes(layout.path) as stream:
        given = webencodings.Encoding(codec.name.removesuffix("-sig"), codec)
        return webencodings.decode(stream.read(3), given, errors="ignore")[1].name


def exact_lines(layout: Layout) -> Iterator[str]:
    """Yield the lines that `read_lines` does, but with their ends and nothing changed."""
    encoding = exact_encoding(layout)
    with open_bytes(layout.path) as stream:
        head = io.TextIOWrapper(stream, encoding, newline="\n").readline(LINE_LIMIT + 1)
    with open_bytes(layout.path) as stream:
        has_returns = "\r" in head and "\n" not in head
        yield from io.TextIOWrapper(stream, encoding, newline="\r" if has_returns else "\n")
