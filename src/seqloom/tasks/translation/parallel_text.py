"""Parallel text: pairs of aligned files, and tables."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np

from seqloom.data.arrays import Lengths
from seqloom.data.cache import cached, digest
from seqloom.data.corpora import TextCorpora, paths_under
from seqloom.data.sequences import Sequences, chunks, open_writer, with_progress
from seqloom.data.tables import TABLE_SUFFIXES, read_table
from seqloom.data.text import COMPRESSIONS, read_lines, single_spaced, suffix_of
from seqloom.data.tokenizers import Tokenizer
from seqloom.errors import InputError, first_few, log
from seqloom.tasks.translation.format_1 import read_format_1_pairs
from seqloom.tasks.translation.settings import PairDataSettings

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
        from seqloom.tasks.translation.columns import PairColumns  # it loads Babel's tables

        data = self.data
        if self.is_format_1:
            yield from read_format_1_pairs(self.name, data)
            return
        columns = PairColumns(data.source, data.target)
        for row in read_table(self.name, data.encoding, columns, data.columns):
            yield row.line, (row.cells[0], row.cells[1])

    def references(self) -> list[Iterator[str]]:
        return [(target for _, (_, target) in self.read())]


class AlignedFiles:
    """The two files that a prefix and the languages name, which match line for line."""

    def __init__(self, prefix: str, data: PairDataSettings) -> None:
        self.prefix = prefix
        self.data = data
        self.files = [_find_side(prefix, x) or f"{prefix}.{x}" for x in (data.source, data.target)]
        self.name = self.files[0]
        self.sources = {file: digest(file) for file in self.files}
        self.origin = ["aligned", [self.sources[file] for file in self.files], data.encoding]

    def read(self) -> Iterator[tuple[int, Pair]]:
        return enumerate(self._read_in_step(*self.files), 1)

    def references(self) -> list[Iterator[str]]:
        """Read the targets, and the further references in PREFIX.TARGET.1, .2 and so on."""
        references: list[Iterator[str]] = [(target for _, (_, target) in self.read())]
        while file := _find_side(self.prefix, f"{self.data.target}.{len(references)}"):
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


class ParallelText(TextCorpora[Pair]):
    """The pairs of one corpus or several."""

    parts: list[PairTable | AlignedFiles]  # type: ignore[assignment]

    def __init__(
        self, paths: Sequence[str], data: PairDataSettings, is_format_1: bool = False
    ) -> None:
        super().__init__(paths, lambda path: _find_parts(path, data, is_format_1), _as_one_text)

    def references(self) -> list[Iterator[str]]:
        """Read each set of references, with a line for each pair."""
        by_part = [part.references() for part in self.parts]
        if len(set(map(len, by_part))) > 1:
            raise InputError(f"{self.name}: every file must have the same number of references")
        return [chain(*lines) for lines in zip(*by_part, strict=True)]

    def encode(self, tokenizer: Tokenizer) -> "EncodedPairs":
        """Turn both sides into ids, or recall them from the cache."""

        def build(folder: Path) -> None:
            pairs = with_progress(self.examples(), f"Reading {self.label}")
            with (
                open_writer(folder / "source") as source_writer,
                open_writer(folder / "target") as target_writer,
            ):
                for chunk in chunks(pairs, characters=lambda pair: len(pair[0]) + len(pair[1])):
                    sources, targets = zip(*chunk, strict=True)
                    source_writer.extend(tokenizer.encode(sources), tokenizer.end_id)
                    target_writer.extend(tokenizer.encode(targets), tokenizer.end_id)

        folder = cached(["pairs", self.origin(), tokenizer.identity], build)
        source = Sequences(folder / "source")
        if len(source.values) == len(source):
            raise InputError(f"{self.parts[0].name} holds no text")
        return EncodedPairs(self, tokenizer, source, Sequences(folder / "target"))


@dataclass(frozen=True)
class EncodedPairs:
    """The ids of both sides of a parallel text, each sentence followed by its end marker."""

    text: ParallelText
    tokenizer: Tokenizer
    source: Sequences
    target: Sequences

    @property
    def lengths(self) -> Lengths:
        """The source's length and the target's, as (pairs, 2)."""
        return np.stack([self.source.lengths, self.target.lengths], axis=1)


def _as_one_text(pair: Pair) -> str:
    """A pair with a blank side teaches nothing, and counts as blank."""
    source = single_spaced(pair[0])
    target = single_spaced(pair[1])
    return f"{source} \0 {target}" if source and target else ""


def _find_parts(
    path: str, data: PairDataSettings, is_format_1: bool
) -> list[PairTable | AlignedFiles]:
    """Take the path for a prefix, or else for a table, or else for a folder or a pattern."""
    is_prefix = bool(data.source and _find_side(path, data.source)) and suffix_of(path) != ".tsv"
    if not is_prefix and Path(path).exists() and not Path(path).is_dir():
        return [PairTable(path, data, is_format_1)]
    if not is_prefix and (parts := _parts_under(path, data)):
        return parts
    if not is_prefix and suffix_of(path) in TABLE_SUFFIXES:
        return [PairTable(path, data)]  # it is missing, which this says
    if not data.source or not data.target:
        raise InputError(f"set data.source and data.target, the suffixes that complete {path}")
    return [AlignedFiles(path, data)]


def _parts_under(path: str, data: PairDataSettings) -> list[PairTable | AlignedFiles]:
    """Find the tables and aligned files in a folder, or that a pattern or its prefix matches."""
    languages = [data.source, data.target] if data.source and data.target else []
    files = paths_under(path)
    if languages and glob.escape(path) != path:
        files = sorted({*files, *paths_under(f"{path}.{data.source}*")})
    parts: dict[str, PairTable | AlignedFiles] = {}
    others = []
    for file in files:
        plain = (
            file[: -len(Path(file).suffix)] if Path(file).suffix.lower() in COMPRESSIONS else file
        )
        prefix, _, suffix = plain.rpartition(".")
        if not Path(file).is_file():
            continue
        if suffix.lower() in map(str.lower, languages):
            parts[prefix] = parts.get(prefix) or AlignedFiles(prefix, data)
        elif suffix_of(file) in TABLE_SUFFIXES or _pattern_names_suffix(path, file):
            parts[file] = PairTable(file, data)
        else:
            others.append(Path(file).name)
    if parts and others:
        log.info("%s: not read, being neither tables nor a language's: %s", path, first_few(others))
    return list(parts.values())


def _pattern_names_suffix(pattern: str, file: str) -> bool:
    """A pattern such as `*.txt` asks for those very files, so they are tables whatever it is."""
    return not Path(pattern).is_dir() and suffix_of(pattern) == suffix_of(file) != ""


def _find_side(prefix: str, suffix: str | None) -> str | None:
    """Find the file with that suffix, compressed or not, and in either letter case."""
    for compression in "", *COMPRESSIONS:
        ending = f".{suffix}{compression}"
        for name in dict.fromkeys(
            [prefix + ending, prefix + ending.lower(), prefix + ending.upper()]
        ):
            if Path(name).is_file():
                return name
    return None
