"""Sentence pairs as a data set, and their batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from seqloom.data.arrays import Ids, Indices, Lengths, Rows
from seqloom.data.batches import Batch
from seqloom.data.dataset import Dataset
from seqloom.data.layout import Layout, RowMajor, TimeMajor, offsets_of
from seqloom.data.plans import ITEM
from seqloom.data.sequences import Sequences
from seqloom.data.tokenizers import Tokenizer
from seqloom.settings.data import BatchSettings
from seqloom.tasks.translation.parallel_text import EncodedPairs

L = TypeVar("L", RowMajor, TimeMajor)


@dataclass(frozen=True)
class PairBatch(Batch, Generic[L]):
    source_layout: L
    source: Ids
    target_layout: L
    inputs: Ids
    """What the decoder reads: an end marker, and then each target but the last."""
    targets: Ids


class Pairs(Dataset):
    """Some of the pairs of a parallel text, batched in the layout that a model wants."""

    def __init__(
        self,
        encoded: EncodedPairs,
        items: Indices,
        layout: type[Layout],
        batch: BatchSettings,
        seed: int | None,
    ) -> None:
        super().__init__(batch, seed, encoded.text.sources, encoded.text.index.select(items))
        self.encoded = encoded
        self.items = items
        self.layout = layout
        self._lengths = encoded.lengths[items]

    def lengths(self, epoch: int) -> Lengths:
        return self._lengths

    def collate(self, rows: Rows, epoch: int) -> PairBatch:
        items = self.items[rows[:, ITEM]]
        source = _Sentences.among(self.encoded.source, items)
        target = _Sentences.among(self.encoded.target, items)
        return _make_batch(self.layout, source, target, self.encoded.tokenizer)

    def source_ids(self) -> list[list[int]]:
        """Return each source without its end marker."""
        return [self.encoded.source[item][:-1].tolist() for item in self.items]

    @cached_property
    def references(self) -> list[list[str]]:
        """Each set of references, with a line for each pair."""
        items = set(self.items.tolist())
        return [
            [line for item, line in enumerate(lines) if item in items]
            for lines in self.encoded.text.references()
        ]

    def facts(self) -> dict[str, Any]:
        unknown_id = self.encoded.tokenizer.unknown_id
        unknown = self.encoded.source.count_in_each(unknown_id)
        unknown += self.encoded.target.count_in_each(unknown_id)
        return {
            "source_tokens": int(self._lengths[:, 0].sum()),
            "unknown_share": float(unknown[self.items].sum() / self._lengths.sum()),
        }


def batch_of_pairs(
    layout: type[Layout],
    sources: Sequence[Sequence[int]],
    targets: Sequence[Sequence[int]],
    tokenizer: Tokenizer,
) -> PairBatch:
    """Make a batch of sentences that are at hand, given without their end markers."""
    source = _Sentences.of(sources, tokenizer.end_id)
    target = _Sentences.of(targets, tokenizer.end_id)
    return _make_batch(layout, source, target, tokenizer)


@dataclass(frozen=True)
class _Sentences:
    """Some sentences in a ring of ids. What stands before each is another's end marker."""

    ids: NDArray[Any]
    starts: Indices
    lengths: Lengths

    @classmethod
    def among(cls, sequences: Sequences, items: Indices) -> Self:
        return cls(sequences.values, sequences.offsets[items], sequences.lengths[items])

    @classmethod
    def of(cls, sentences: Sequence[Sequence[int]], end_id: int) -> Self:
        lengths = np.array([len(ids) + 1 for ids in sentences])
        ids = np.array([token for ids in sentences for token in (*ids, end_id)])
        return cls(ids, offsets_of(lengths)[:-1], lengths)

    def in_layout(self, layout: Layout, shift: int = 0) -> Ids:
        return self.ids[self.starts[layout.rows] + layout.times + shift].astype(np.int64)


def _make_batch(
    layout: Any, source: _Sentences, target: _Sentences, tokenizer: Tokenizer
) -> PairBatch:
    source_layout = layout(source.lengths)
    target_layout = layout(target.lengths)
    sources = source.in_layout(source_layout)
    inputs = target.in_layout(target_layout, shift=-1)
    targets = target.in_layout(target_layout)
    unknown = (sources == tokenizer.unknown_id).sum() + (targets == tokenizer.unknown_id).sum()
    counts = {
        "tokens": len(targets),
        "examples": len(target.lengths),
        "sources": len(sources),
        "unknown": int(unknown),
    }
    positions = len(sources) + len(targets)
    return PairBatch(counts, positions, source_layout, sources, target_layout, inputs, targets)
