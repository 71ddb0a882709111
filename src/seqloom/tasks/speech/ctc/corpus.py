"""Batches of utterances for CTC."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from seqloom.data.layout import Ids, Indices, Lengths, Rows
from seqloom.data.plans import ITEM
from seqloom.data.tokenizers import Tokenizer
from seqloom.search.ctc import steps_needed
from seqloom.tasks.speech.ctc.settings import CTCSettings
from seqloom.tasks.speech.features import FeatureBatch, Features, pack_by_time
from seqloom.tasks.speech.recognition.augmentation import Augment
from seqloom.tasks.speech.recognition.corpus import EncodedCorpus, Transcripts
from seqloom.tasks.speech.recognition.filterbanks import stack_frames


@dataclass(frozen=True)
class TranscriptBatch(FeatureBatch):
    steps: Lengths
    """Those of each utterance that the loss is over."""
    targets: Ids
    """The symbols of one transcript after another."""
    target_lengths: Lengths


class CTCTranscripts(Transcripts):
    def __init__(
        self, encoded: EncodedCorpus, items: Indices, settings: CTCSettings, augment: Augment | None
    ) -> None:
        super().__init__(encoded, items, settings, augment)
        self._stack = settings.model.stack

    def collate(self, rows: Rows, epoch: int) -> TranscriptBatch:
        items = self.items[rows[:, ITEM]]
        utterances, transcripts = zip(*(self._example(item, epoch) for item in items), strict=True)
        layout, inputs = pack_by_time([stack_frames(x, self._stack) for x in utterances])
        is_scored = ~self.encoded.is_too_long[items]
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

    def facts(self) -> dict[str, Any]:
        symbols = [x for item in self.items for x in self.encoded.targets[item]]
        unknown_share = symbols.count(Tokenizer.unknown_id) / max(len(symbols), 1)
        return super().facts() | {"unknown_share": unknown_share}

    def _example(self, item: int, epoch: int) -> tuple[Features, list[int]]:
        features = self.corpus.stored.features[item]
        symbols = self.encoded.targets[item]
        if self.encoded.is_too_long[item]:  # one frame holds its place
            return self.corpus.front_end.prepared(features[:1]), []
        if not self._augment:
            return self.corpus.front_end.prepared(features), symbols
        assert self.seed is not None
        random = np.random.default_rng([self.seed, epoch, item, 1])
        features, has_words = self._augment(features, steps_needed(symbols) * self._stack, random)
        return features, symbols if has_words else []
