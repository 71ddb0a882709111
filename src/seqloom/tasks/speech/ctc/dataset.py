"""Transcribed utterances, as batches for CTC."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from seqloom.data.arrays import Ids, Indices, Lengths, Rows
from seqloom.data.dataset import Dataset
from seqloom.data.plans import ITEM
from seqloom.data.tokenizers import Tokenizer
from seqloom.search.ctc import steps_needed
from seqloom.tasks.speech.ctc.audio import FAULTS_IN_WORDS
from seqloom.tasks.speech.ctc.augmentation import Augmenter
from seqloom.tasks.speech.ctc.corpus import TranscribedCorpus
from seqloom.tasks.speech.ctc.filterbanks import FRAMES_A_SECOND, levelled, stack_frames
from seqloom.tasks.speech.ctc.settings import CTCSettings
from seqloom.tasks.speech.features import FeatureBatch, Features, pack_by_time


@dataclass(frozen=True)
class TranscriptBatch(FeatureBatch):
    steps: Lengths
    """Those of each utterance that the loss is over."""
    targets: Ids
    """The symbols of one transcript after another."""
    target_lengths: Lengths


@dataclass(frozen=True)
class EncodedCorpus:
    """A corpus with the symbols of its transcripts, and which utterances CTC cannot take."""

    corpus: TranscribedCorpus
    targets: list[list[int]]
    is_too_short: NDArray[np.bool_]
    is_too_long: NDArray[np.bool_]

    @classmethod
    def of(cls, corpus: TranscribedCorpus, targets: list[list[int]], settings: CTCSettings) -> Self:
        frames = corpus.stored.features.lengths
        is_too_short = -(-frames // settings.model.stack) < [*map(steps_needed, targets)]
        return cls(
            corpus, targets, is_too_short, frames > settings.data.max_seconds * FRAMES_A_SECOND
        )


class Transcripts(Dataset):
    """Some utterances of a transcribed corpus. In training they are augmented anew each epoch."""

    def __init__(
        self,
        encoded: EncodedCorpus,
        items: Indices,
        settings: CTCSettings,
        augment: Augmenter | None = None,
    ) -> None:
        """It is for training if it has `augment`."""
        self.corpus = corpus = encoded.corpus
        seed = settings.train.seed if augment else None
        super().__init__(settings.batch, seed, corpus.sources, corpus.index.select(items))
        self.items = items
        self._encoded = encoded
        self._settings = settings
        self._stack = settings.model.stack
        self._level = settings.features.level
        self._augment = augment

    def lengths(self, epoch: int) -> Lengths:
        return self.corpus.stored.features.lengths[self.items, None]

    def collate(self, rows: Rows, epoch: int) -> TranscriptBatch:
        items = self.items[rows[:, ITEM]]
        utterances, transcripts = zip(*(self._example(item, epoch) for item in items), strict=True)
        layout, inputs = pack_by_time([stack_frames(x, self._stack) for x in utterances])
        is_scored = ~self._encoded.is_too_long[items]
        frames = self.corpus.stored.features.lengths[items[is_scored]]  # before augmentation
        return TranscriptBatch(
            {"tokens": int(frames.sum()), "examples": len(items)},
            len(inputs),
            layout,
            inputs,
            steps=layout.lengths * is_scored,
            targets=np.array([symbol for ids in transcripts for symbol in ids], dtype=np.int64),
            target_lengths=np.array([*map(len, transcripts)]),
        )

    def unaugmented(self) -> "Transcripts":
        return Transcripts(self._encoded, self.items, self._settings)

    def facts(self) -> dict[str, Any]:
        """The faults are counted in the whole corpus, since training leaves some of them out."""
        corpus = self.corpus
        rates = Counter(corpus.own_rates[self.items].tolist())
        symbols = [x for item in self.items for x in self._encoded.targets[item]]
        return {
            "hours": float(self.lengths(0).sum() / FRAMES_A_SECOND / 3600),
            "speakers": len(set(corpus.speakers_of(self.items)) - {""}),
            "sample_rates": {str(rate): count for rate, count in rates.most_common()},
            **{str(x.name).lower(): int(corpus.has(x).sum()) for x in FAULTS_IN_WORDS},
            "unknown_share": symbols.count(Tokenizer.unknown_id) / max(len(symbols), 1),
            "too_short": int(self._encoded.is_too_short.sum()),
            "too_long": int(self._encoded.is_too_long.sum()),
        }

    def _example(self, item: int, epoch: int) -> tuple[Features, list[int]]:
        features = self.corpus.stored.features[item]
        symbols = self._encoded.targets[item]
        if self._encoded.is_too_long[item]:  # one frame holds its place
            return levelled(features[:1], self._level), []
        if not self._augment:
            return levelled(features, self._level), symbols
        assert self.seed is not None
        random = np.random.default_rng([self.seed, epoch, item, 1])
        features, has_words = self._augment(features, steps_needed(symbols) * self._stack, random)
        return features, symbols if has_words else []
