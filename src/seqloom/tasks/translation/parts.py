"""The files that pairs are read from: tables, aligned files and translators' files."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqloom.data.cache import digest
from seqloom.data.tables import read_table
from seqloom.data.text import COMPRESSIONS, read_lines, suffix_of
from seqloom.errors import InputError
from seqloom.tasks.translation.format_1 import read_format_1_pairs
from seqloom.tasks.translation.settings import PairDataSettings

if TYPE_CHECKING:
    from seqloom.tasks.translation.columns import PairColumns

Pair = tuple[str, str]


class PairTable:
    """A table with the two sides among its columns."""

    def __init__(self, path: str, data: PairDataSettings, is_format_1: bool = False) -> None:
        self.name = path
        self.data = data
        self.is_format_1 = is_format_1
        self.sources = {path: digest(path)}
        rules = [data.encoding, data.source, data.target, data.columns, is_format_1]
        self.origin = ["table", self.sources[path], suffix_of(path), rules]

    def read(self) -> Iterator[tuple[int, Pair]]:
        data = self.data
        if self.is_format_1:
            yield from read_format_1_pairs(self.name, data)
            return
        for row in read_table(self.name, data.encoding, self._columns(), data.columns):
            yield row.line, (row.cells[0], row.cells[1])

    def has_target(self) -> bool:
        """Tell whether its header names the target language."""
        columns = self._columns()
        with suppress(InputError):  # it is raised again if the table is read
            next(read_table(self.name, self.data.encoding, columns), None)
        return columns.found_target_language

    def stated_languages(self) -> tuple[str, str]:
        """Return the codes of the languages that its header names, where the settings name none."""
        if self.data.source and self.data.target:
            return "", ""
        from seqloom.tasks.translation.languages import code_of

        columns = self._columns()
        with suppress(InputError):  # it is raised again if the table is read
            next(read_table(self.name, self.data.encoding, columns, self.data.columns), None)
        source, target = map(code_of, columns.found_names or ("", ""))
        return source, target

    def _columns(self) -> "PairColumns":
        from seqloom.tasks.translation.columns import PairColumns  # it loads Babel's tables

        return PairColumns(self.data.source, self.data.target)


class BilingualFile:
    """A TMX, XLIFF or PO file, without the entries that are not yet translated or not trusted."""

    def __init__(self, path: str, data: PairDataSettings) -> None:
        self.name = path
        self.data = data
        self.sources = {path: digest(path)}
        place = Path(path).absolute().parts[-3:]  # its suffix, and folders that may name a language
        self.origin = ["bilingual", self.sources[path], place, data.source, data.target]

    def read(self) -> Iterator[tuple[int, Pair]]:
        from seqloom.tasks.translation.catalogues import read_pairs  # only these need its libraries

        for line, source, target in read_pairs(self.name, self.data.source, self.data.target):
            yield line, (source.text, target.text)

    def has_target(self) -> bool:
        return self.target_code is not None

    def stated_languages(self) -> tuple[str, str]:
        return self.codes or ("", "")

    @property
    def target_code(self) -> str | None:
        return self.codes[1] if self.codes else None

    @cached_property
    def codes(self) -> tuple[str, str] | None:
        """The file's codes for its first pair, which may be empty, or None if it has no pair."""
        from seqloom.tasks.translation.catalogues import NoPairs, read_pairs

        with suppress(NoPairs):
            for _, source, target in read_pairs(self.name, self.data.source, self.data.target):
                return source.language, target.language
        return None

    @cached_property
    def own_target(self) -> str | None:
        """The language that a catalogue says it translates into, whichever way it is read."""
        from seqloom.tasks.translation.catalogues import open_catalogue

        return None if suffix_of(self.name) == ".tmx" else open_catalogue(self.name).target_language


class AlignedFiles:
    """The two files that a prefix and the languages name, which match line for line."""

    def __init__(self, prefix: str, data: PairDataSettings) -> None:
        self.prefix = prefix
        self.data = data
        self.files = [find_side(prefix, x) or f"{prefix}.{x}" for x in (data.source, data.target)]
        self.name = self.files[0]

    @cached_property
    def sources(self) -> dict[str, str]:
        return {file: digest(file) for file in self.files}

    @cached_property
    def origin(self) -> Any:
        return ["aligned", [self.sources[file] for file in self.files], self.data.encoding]

    def has_target(self) -> bool:
        return Path(self.files[1]).is_file()

    def stated_languages(self) -> tuple[str, str]:
        return "", ""

    def read(self) -> Iterator[tuple[int, Pair]]:
        return enumerate(self._read_in_step(*self.files), 1)

    def further_references(self) -> list[Iterator[str]]:
        """Read the files PREFIX.TARGET.1, .2 and so on."""
        references: list[Iterator[str]] = []
        while file := find_side(self.prefix, f"{self.data.target}.{len(references) + 1}"):
            references.append(line for _, line in self._read_in_step(self.files[0], file))
        return references

    def _read_in_step(self, first: str, second: str) -> Iterator[Pair]:
        """Read two files line for line.

        Blank lines after the end of the other file are an editor's doing, and are ignored.
        """
        paired = 0
        unpaired = [0, 0]
        is_uneven = False
        encoding = self.data.encoding
        for left, right in zip_longest(read_lines(first, encoding), read_lines(second, encoding)):
            if left is not None and right is not None:
                paired += 1
                yield left, right
            else:
                unpaired[0 if right is None else 1] += 1
                is_uneven |= bool((left or right or "").strip())
        if is_uneven:
            raise InputError(
                f"{first} has {paired + unpaired[0]} lines but {second} has "
                f"{paired + unpaired[1]}; they must match line for line"
            )


PairPart = PairTable | BilingualFile | AlignedFiles


def find_side(prefix: str, suffix: str | None) -> str | None:
    """Find the file with that suffix, compressed or not, and in either letter case."""
    for compression in "", *COMPRESSIONS:
        ending = f".{suffix}{compression}"
        for name in dict.fromkeys(
            [prefix + ending, prefix + ending.lower(), prefix + ending.upper()]
        ):
            if Path(name).is_file():
                return name
    return None
