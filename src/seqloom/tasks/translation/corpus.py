"""Parallel text: two aligned files, or one table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from seqloom.data.arrays import Ints
from seqloom.data.cache import cached, digest
from seqloom.data.dataset import Dataset
from seqloom.data.layout import Layout, offsets_of
from seqloom.data.plans import ITEM
from seqloom.data.sequences import Sequences, chunks, watched, writing
from seqloom.data.settings import BatchSettings
from seqloom.data.tables import read_table
from seqloom.data.text import COMPRESSIONS, kind_of, read_lines
from seqloom.data.vocabulary import END, UNKNOWN, Vocabulary
from seqloom.errors import InputError
from seqloom.models.translation import PairBatch
from seqloom.tasks.translation.settings import PairData

_LANGUAGES = {"english", "german", "french", "spanish", "italian", "dutch", "russian", "chinese"}
_CODES = {"en", "de", "fr", "es", "it", "nl", "pt", "ru", "zh", "ja"}
_SOURCE_NAMES = {"source", "src", "input", "original", "source text", "source_text"}
_TARGET_NAMES = {"target", "tgt", "output", "translation", "target text", "target_text"}


class ParallelText:
    """The files that a path stands for."""

    def __init__(self, path: str, data: PairData) -> None:
        self.path, self.data = path, data
        only_file = Path(path).is_file() and not self._find(data.source)
        if only_file or kind_of(path) == ".tsv":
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

    def pairs(self) -> Iterator[tuple[int, str, str]]:
        """Each pair with its line number."""
        if len(self.files) == 2:
            yield from ((number, *pair) for number, pair in enumerate(self._aligned(self.files), 1))
            return
        source, target = self.data.source, self.data.target
        left = _SOURCE_NAMES | _LANGUAGES | ({source.lower()} if source else _CODES)
        right = _TARGET_NAMES | _LANGUAGES | ({target.lower()} if target else _CODES)
        yield from read_table(self.path, self.data.encoding, left, right)

    def references(self) -> list[Iterator[str]]:
        """The targets, and the further references in PREFIX.TARGET.1, .2 and so on."""
        found = [(target for _, _, target in self.pairs())]
        while file := self._find(f"{self.data.target}.{len(found)}"):
            found.append(line for _, line in self._aligned([self.files[0], file]))
        return list(found)

    def encode(self, vocabulary: Vocabulary) -> "Encoded":
        def build(folder: Path) -> None:
            with (
                writing(folder / "source") as sources,
                writing(folder / "target") as targets,
                writing(folder / "lines") as lines,
            ):
                for chunk in chunks(watched(self.pairs(), f"Reading {Path(self.path).name}")):
                    numbers, left, right = zip(*chunk, strict=True)
                    lines.extend([numbers])
                    sources.extend([[*ids, END] for ids in vocabulary.encode(left)])
                    targets.extend([[*ids, END] for ids in vocabulary.encode(right)])

        folder = cached(["pairs", self.origin, vocabulary.identity], build)
        source, target, lines = (Sequences(folder / name) for name in ("source", "target", "lines"))
        if len(source.values) == len(source):
            raise InputError(f"{self.files[0]} holds no text")
        return Encoded(self, source, target, lines.values)

    def _find(self, suffix: str | None) -> str | None:
        names = (f"{self.path}.{suffix}{packed}" for packed in ("", *COMPRESSIONS))
        return next((name for name in names if Path(name).is_file()), None)

    def _aligned(self, files: list[str]) -> Iterator[tuple[str, str]]:
        """Blank lines after the end of the other file are an editor's doing, and are ignored."""
        counts, uneven = [0, 0], False
        for left, right in zip_longest(*(read_lines(file, self.data.encoding) for file in files)):
            counts = [counts[0] + (left is not None), counts[1] + (right is not None)]
            if left is not None and right is not None:
                yield left, right
            else:
                uneven |= bool((left or right or "").strip())
        if uneven:
            raise InputError(
                f"{files[0]} has {counts[0]} lines but {files[1]} has {counts[1]}; "
                "they must match line for line"
            )


@dataclass(frozen=True)
class Encoded:
    """Both sides' ids, each sentence followed by its end marker."""

    text: ParallelText
    source: Sequences
    target: Sequences
    line_numbers: Any

    @property
    def lengths(self) -> Ints:
        return np.stack([self.source.lengths, self.target.lengths], axis=1)


class Pairs(Dataset):
    def __init__(
        self,
        encoded: Encoded,
        items: Ints,
        layout: type[Layout],
        batch: BatchSettings,
        seed: int | None,
    ) -> None:
        super().__init__(batch, seed, encoded.text.sources)
        self.encoded, self.items, self.layout = encoded, items, layout
        self._lengths = encoded.lengths[items]

    def lengths(self, epoch: int) -> Ints:
        return self._lengths

    def collate(self, rows: Ints, epoch: int) -> PairBatch:
        items = self.items[rows[:, ITEM]]
        sides = self.encoded.source, self.encoded.target
        source, target = (_Side(s.values, s.offsets[items], s.lengths[items]) for s in sides)
        return _batch(self.layout, source, target)

    def source_ids(self) -> list[list[int]]:
        return [self.encoded.source[item][:-1].tolist() for item in self.items]

    @cached_property
    def references(self) -> list[list[str]]:
        wanted, sets = set(self.items.tolist()), self.encoded.text.references()
        return [[line for item, line in enumerate(lines) if item in wanted] for lines in sets]

    def facts(self) -> dict[str, Any]:
        sides = self.encoded.source.values, self.encoded.target.values
        known = sum(map(np.count_nonzero, sides)) / sum(map(len, sides))
        return {"source_tokens": int(self._lengths[:, 0].sum()), "unknown_share": 1 - known}


class _Side(NamedTuple):
    """Some sentences among flat ids. What stands before each is another's end marker."""

    ids: Any
    starts: Ints
    lengths: Ints

    def at(self, layout: Layout, shift: int = 0) -> Ints:
        return self.ids[self.starts[layout.rows] + layout.times + shift].astype(np.int64)


def batch_of(
    layout: type[Layout], sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]]
) -> PairBatch:
    def side(sentences: Sequence[Sequence[int]]) -> _Side:
        lengths = np.array([len(ids) + 1 for ids in sentences])
        flat = np.array([token for ids in sentences for token in (*ids, END)])
        return _Side(flat, offsets_of(lengths)[:-1], lengths)

    return _batch(layout, side(sources), side(targets))


def _batch(kind: Any, source: _Side, target: _Side) -> PairBatch:
    source_layout, layout = kind(source.lengths), kind(target.lengths)
    sources, inputs, targets = source.at(source_layout), target.at(layout, -1), target.at(layout)
    counts = {
        "tokens": len(targets),
        "examples": len(layout.lengths),
        "sources": len(sources),
        "unknown": int((sources == UNKNOWN).sum() + (targets == UNKNOWN).sum()),
    }
    positions = len(sources) + len(targets)
    return PairBatch(counts, positions, source_layout, sources, layout, inputs, targets)
