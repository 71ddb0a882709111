"""Parallel text: two aligned files, or one table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, takewhile, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from seqloom.data.cache import cached, digest
from seqloom.data.dataset import Dataset
from seqloom.data.layout import Ints, Layout, offsets_of
from seqloom.data.plans import ITEM
from seqloom.data.sequences import Sequences, chunks, watched, writing
from seqloom.data.settings import BatchSettings
from seqloom.data.tables import read_table
from seqloom.data.text import COMPRESSIONS, kind_of, read_lines
from seqloom.data.vocabulary import END, UNKNOWN, Vocabulary
from seqloom.errors import InputError
from seqloom.models.translation import PairBatch
from seqloom.tasks.translation.settings import PairData

_LANGUAGES = ("english", "german", "french", "spanish", "italian", "dutch", "russian", "chinese")
_SOURCE_NAMES = ("source", "src", "input", "original", "source text", "source_text")
_TARGET_NAMES = (
    "target",
    "tgt",
    "trg",
    "output",
    "translation",
    "reference",
    "target text",
    "target_text",
)


class ParallelText:
    """The files that a path stands for."""

    def __init__(self, path: str, data: PairData) -> None:
        self.path, self.data = path, data
        if kind_of(path) in (".tsv", ".tab") or (
            Path(path).is_file() and not self._find(data.source)
        ):
            self.files = [path]
        elif not data.source or not data.target:
            raise InputError(f"set data.source and data.target, the suffixes that complete {path}")
        else:
            self.files = [
                self._find(suffix) or f"{path}.{suffix}" for suffix in (data.source, data.target)
            ]
        self.sources = {file: digest(file) for file in self.files}
        self.origin = [
            list(map(self.sources.get, self.files)),
            data.encoding,
            data.source,
            data.target,
        ]

    def pairs(self) -> Iterator[tuple[int, str, str]]:
        """Each pair with its line number."""
        if len(self.files) == 2:
            yield from ((number, *pair) for number, pair in enumerate(self._aligned(self.files), 1))
            return
        left = {*_SOURCE_NAMES, *_LANGUAGES, (self.data.source or "").lower()} - {""}
        right = {*_TARGET_NAMES, *_LANGUAGES, (self.data.target or "").lower()} - {""}
        yield from read_table(self.path, self.data.encoding, left, right)

    def references(self) -> list[list[str]]:
        """The targets, and the further references in PREFIX.TARGET.1, .2 and so on."""
        numbered = (self._find(f"{self.data.target}.{number}") for number in count(1))
        more = [
            [line for _, line in self._aligned([self.files[0], str(file)])]
            for file in takewhile(bool, numbered)
        ]
        return [[target for _, _, target in self.pairs()], *more]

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
        return _batch(self.layout, *((s.values, s.offsets[items], s.lengths[items]) for s in sides))

    def source_ids(self) -> list[list[int]]:
        return [self.encoded.source[item][:-1].tolist() for item in self.items]

    def references(self) -> list[list[str]]:
        return [[lines[item] for item in self.items] for lines in self.encoded.text.references()]

    def facts(self) -> dict[str, Any]:
        sides = self.encoded.source.values, self.encoded.target.values
        known = sum(map(np.count_nonzero, sides)) / sum(map(len, sides))
        return {"source_tokens": int(self._lengths[:, 0].sum()), "unknown_share": 1 - known}


def batch_of(
    layout: type[Layout], sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]]
) -> PairBatch:
    def flat(sentences: Sequence[Sequence[int]]) -> tuple[Any, Ints, Ints]:
        lengths = np.array([len(ids) + 1 for ids in sentences])
        return (
            np.array([t for ids in sentences for t in (*ids, END)]),
            offsets_of(lengths)[:-1],
            lengths,
        )

    return _batch(layout, flat(sources), flat(targets))


def _batch(kind: Any, source: tuple[Any, Ints, Ints], target: tuple[Any, Ints, Ints]) -> PairBatch:
    """Each side is flat ids, with the starts and lengths of the sentences wanted. What comes before
    a sentence is another's end marker, which is the decoder's first input."""
    source_layout, layout = kind(source[2]), kind(target[2])
    places = target[1][layout.rows] + layout.times
    sources = source[0][source[1][source_layout.rows] + source_layout.times].astype(np.int64)
    inputs, targets = target[0][places - 1].astype(np.int64), target[0][places].astype(np.int64)
    unknown = int((sources == UNKNOWN).sum() + (targets == UNKNOWN).sum())
    counts = {
        "tokens": len(targets),
        "examples": len(layout.lengths),
        "sources": len(sources),
        "unknown": unknown,
    }
    return PairBatch(
        counts, len(sources) + len(targets), source_layout, sources, layout, inputs, targets
    )
