"""Sentence pairs as a data set, and their batches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, Generic, TypeVar

import numpy as np

from seqloom.data.dataset import Batch, Dataset
from seqloom.data.layout import Floats, Ids, Indices, Layout, Lengths, RowMajor, Rows, TimeMajor
from seqloom.data.plans import ITEM
from seqloom.settings.data import BatchSettings
from seqloom.tasks.translation.corpus.augmentation import Augmenter
from seqloom.tasks.translation.corpus.files import Pair
from seqloom.tasks.translation.corpus.lexicon import Lexicon
from seqloom.tasks.translation.corpus.parallel_text import EncodedPairs, Sentences
from seqloom.tasks.translation.text.tokenizer import PairTokenizer

L = TypeVar("L", RowMajor, TimeMajor)


@dataclass(frozen=True)
class PairBatch(Batch, Generic[L]):
    source_layout: L
    source: Ids
    target_layout: L
    inputs: Ids
    """What the decoder reads: the start token, and then each target but the last."""
    targets: Ids
    alignment: Floats | None = None
    """Where attention is guided to, as (pairs, target places, source places)."""


@dataclass(frozen=True)
class Guide:
    """What gives the batches of the first epochs their alignments."""

    lexicon: Lexicon
    epochs: float


class Pairs(Dataset):
    """Some of the pairs of a parallel text, batched in the layout that a model wants."""

    def __init__(
        self,
        encoded: EncodedPairs,
        items: Indices,
        layout: type[Layout],
        batch: BatchSettings,
        seed: int | None = None,
        augment: Augmenter | None = None,
        guide: Guide | None = None,
    ) -> None:
        super().__init__(batch, seed, encoded.text.sources, encoded.text.index.select(items))
        self.encoded = encoded
        self.items = items
        self.layout = layout
        self._augment = augment
        self._guide = guide
        self._lengths = encoded.lengths[items]

    def lengths(self, epoch: int) -> Lengths:
        return self._lengths

    def collate(self, rows: Rows, epoch: int) -> PairBatch:
        items = self.items[rows[:, ITEM]]
        source = Sentences.among(self.encoded.source, items)
        target = Sentences.among(self.encoded.target, items)
        return self._batch_of(source, target, items, epoch)

    def _batch_of(
        self, source: Sentences, target: Sentences, items: Indices, epoch: int
    ) -> PairBatch:
        if self._augment:
            source, target = self._augment(source, target, items, epoch)
        batch = _make_batch(self.layout, source, target, self.encoded.tokenizer)
        if self._guide and epoch < self._guide.epochs:
            return replace(batch, alignment=self._guide.lexicon.align(source, target))
        return batch

    def thinned_to(self, tokens: int) -> "Pairs":
        """Return evenly spaced pairs for evaluation, with about that many target tokens at most."""
        count = max(len(self.items) * tokens // int(self._lengths[:, 1].sum()), 1)
        if count >= len(self.items):
            return self
        places = np.arange(count) * len(self.items) // count
        return Pairs(self.encoded, self.items[places], self.layout, self.batch)

    @cached_property
    def _texts(self) -> list[Pair]:
        return list(self.encoded.text.examples(self.items))

    @cached_property
    def source_lines(self) -> list[str]:
        return [source for source, _ in self._texts]

    @cached_property
    def places_by_language(self) -> dict[str | None, list[int]]:
        """For each target language, the places of its pairs among these."""
        places: dict[str | None, list[int]] = {}
        for place, part in enumerate(self.encoded.text.parts_of(self.items)):
            places.setdefault(self.encoded.text.parts[part].data.target, []).append(place)
        return places

    @cached_property
    def references(self) -> list[list[str]]:
        """Each set of references, with a line for each pair."""
        text = self.encoded.text
        further = [list(compress(x, text.mask(self.items))) for x in text.further_references()]
        return [[target for _, target in self._texts], *further]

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
    tokenizer: PairTokenizer,
) -> PairBatch:
    """Make a batch of sentences that are at hand, given without their end markers."""
    source = Sentences.of(sources, tokenizer.end_id)
    target = Sentences.of(targets, tokenizer.end_id)
    return _make_batch(layout, source, target, tokenizer)


def _make_batch(
    layout: Any, source: Sentences, target: Sentences, tokenizer: PairTokenizer
) -> PairBatch:
    if tokenizer.moves_language:
        languages, source = source.without_firsts()
        target = target.after(languages)
    source_layout = layout(source.lengths)
    target_layout = layout(target.lengths)
    sources = source.in_layout(source_layout)
    inputs = target.in_layout(target_layout, shift=-1)
    inputs[target_layout.times == 0] = tokenizer.start_id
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
