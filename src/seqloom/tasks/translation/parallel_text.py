"""Parallel text: two aligned files, or one table."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloom.data.arrays import Lengths
from seqloom.data.cache import cached, digest
from seqloom.data.sequences import Sequences, chunks, open_writer, with_progress
from seqloom.data.tables import read_table
from seqloom.data.text import COMPRESSIONS, read_lines, suffix_of
from seqloom.data.tokenizers import Tokenizer
from seqloom.errors import InputError
from seqloom.tasks.translation.settings import PairDataSettings

_LANGUAGES = {"english", "german", "french", "spanish", "italian", "dutch", "russian", "chinese"}
_CODES = {"en", "de", "fr", "es", "it", "nl", "pt", "ru", "zh", "ja"}
_SOURCE_NAMES = {"source", "src", "input", "original", "source text", "source_text"}
_TARGET_NAMES = {"target", "tgt", "output", "translation", "target text", "target_text"}


class ParallelText:
    """The files that a path stands for."""

    def __init__(self, path: str, data: PairDataSettings) -> None:
        self.path = path
        self.data = data
        is_one_file = Path(path).is_file() and not self._find(data.source)
        if is_one_file or suffix_of(path) == ".tsv":
            self.files = [path]
        elif not data.source or not data.target:
            raise InputError(f"set data.source and data.target, the suffixes that complete {path}")
        else:
            self.files = [
                self._find(suffix) or f"{path}.{suffix}" for suffix in (data.source, data.target)
            ]
        self.sources = {file: digest(file) for file in self.files}
        digests = [self.sources[file] for file in self.files]
        self.origin = [digests, data.encoding, data.source, data.target]
        """All that decides its pairs, as a key for the cache."""

    def pairs(self) -> Iterator[tuple[int, str, str]]:
        """Read each pair's line number, source and target."""
        if len(self.files) == 2:
            for number, (source, target) in enumerate(self._read_in_step(*self.files), 1):
                yield number, source, target
            return
        source_names = _column_names(_SOURCE_NAMES, self.data.source)
        target_names = _column_names(_TARGET_NAMES, self.data.target)
        yield from read_table(self.path, self.data.encoding, source_names, target_names)

    def references(self) -> list[Iterator[str]]:
        """Read the targets, and the further references in PREFIX.TARGET.1, .2 and so on."""
        references: list[Iterator[str]] = [(target for _, _, target in self.pairs())]
        while file := self._find(f"{self.data.target}.{len(references)}"):
            references.append(line for _, line in self._read_in_step(self.files[0], file))
        return references

    def encode(self, tokenizer: Tokenizer) -> "EncodedPairs":
        """Turn both sides into ids, or recall them from the cache."""

        def with_ends(lines: tuple[str, ...]) -> list[list[int]]:
            return [[*ids, tokenizer.end_id] for ids in tokenizer.encode(lines)]

        def build(folder: Path) -> None:
            with (
                open_writer(folder / "source") as source_writer,
                open_writer(folder / "target") as target_writer,
                open_writer(folder / "lines") as number_writer,
            ):
                for chunk in chunks(with_progress(self.pairs(), f"Reading {Path(self.path).name}")):
                    numbers, sources, targets = zip(*chunk, strict=True)
                    number_writer.extend([numbers])
                    source_writer.extend(with_ends(sources))
                    target_writer.extend(with_ends(targets))

        folder = cached(["pairs", self.origin, tokenizer.identity], build)
        source = Sequences(folder / "source")
        if len(source.values) == len(source):
            raise InputError(f"{self.files[0]} holds no text")
        line_numbers = Sequences(folder / "lines").values
        return EncodedPairs(self, tokenizer, source, Sequences(folder / "target"), line_numbers)

    def _find(self, suffix: str | None) -> str | None:
        names = (f"{self.path}.{suffix}{compression}" for compression in ("", *COMPRESSIONS))
        return next((name for name in names if Path(name).is_file()), None)

    def _read_in_step(self, first: str, second: str) -> Iterator[tuple[str, str]]:
        """Read two files line for line.

        Blank lines after the end of the other file are an editor's doing, and are ignored.
        """
        first_count = 0
        second_count = 0
        is_uneven = False
        encoding = self.data.encoding
        for left, right in zip_longest(read_lines(first, encoding), read_lines(second, encoding)):
            if left is not None:
                first_count += 1
            if right is not None:
                second_count += 1
            if left is not None and right is not None:
                yield left, right
            elif (left or right or "").strip():
                is_uneven = True
        if is_uneven:
            raise InputError(
                f"{first} has {first_count} lines but {second} has {second_count}; "
                "they must match line for line"
            )


@dataclass(frozen=True)
class EncodedPairs:
    """The ids of both sides of a parallel text, each sentence followed by its end marker."""

    text: ParallelText
    tokenizer: Tokenizer
    source: Sequences
    target: Sequences
    line_numbers: NDArray[Any]

    @property
    def lengths(self) -> Lengths:
        """The source's length and the target's, as (pairs, 2)."""
        return np.stack([self.source.lengths, self.target.lengths], axis=1)


def _column_names(names: set[str], language: str | None) -> set[str]:
    return names | _LANGUAGES | ({language.lower()} if language else _CODES)
