"""Recordings with their transcripts, as batches for CTC."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from seqloom.data.arrays import Ints
from seqloom.data.dataset import Dataset
from seqloom.data.plans import ITEM
from seqloom.data.settings import BatchSettings
from seqloom.models.speech import TranscriptBatch
from seqloom.settings import Section, Share, when
from seqloom.tasks.speech.ctc.audio import Clip
from seqloom.tasks.speech.features import Features, Stored, laid_out

Masks = Annotated[int, Field(ge=0, le=100)]


class AugmentSettings(Section):
    """SpecAugment."""

    bands: Masks = 2
    """Frequency bands hidden in each training utterance."""
    band_share: Annotated[Share, when("augment.bands")] = 0.2
    """The widest band, as a share of the bins."""
    gaps: Masks = 2
    """Stretches of time hidden in each."""
    gap_share: Annotated[Share, when("augment.gaps")] = 0.1
    """The longest stretch, as a share of the utterance."""


@dataclass(frozen=True)
class Transcribed:
    clips: list[Clip]
    stored: Stored
    sources: dict[str, str]


def stacked(features: Features, stack: int) -> Features:
    """Each run of `stack` frames side by side. The last frame fills up the last run."""
    filled = np.pad(features, ((0, -len(features) % stack), (0, 0)), "edge")
    return filled.reshape(-1, stack * features.shape[1])


def too_short(frames: Ints, targets: list[list[int]], stack: int) -> Any:
    """CTC needs a step for each symbol, and one more between two that are the same."""
    needed = [len(ids) + int((np.diff(ids) == 0).sum()) for ids in targets]
    return -(-frames // stack) < np.array(needed)


class Transcripts(Dataset):
    def __init__(
        self,
        corpus: Transcribed,
        targets: list[list[int]],
        items: Ints,
        stack: int,
        augment: AugmentSettings,
        batch: BatchSettings,
        seed: int | None,
    ) -> None:
        super().__init__(batch, seed, corpus.sources)
        self.corpus, self.targets, self.items = corpus, targets, items
        self.stack, self.augment = stack, augment

    def lengths(self, epoch: int) -> Ints:
        return self.corpus.stored.features.lengths[self.items, None]

    def collate(self, rows: Ints, epoch: int) -> TranscriptBatch:
        items = self.items[rows[:, ITEM]]
        features = [self._augmented(item, epoch) for item in items]
        targets = [self.targets[item] for item in items]
        flat = np.array([token for ids in targets for token in ids], dtype=np.int64)
        counts = {"tokens": sum(map(len, features)), "examples": len(items)}
        inputs = laid_out([stacked(frames, self.stack) for frames in features])
        return TranscriptBatch(counts, *inputs, flat, np.array(list(map(len, targets))))

    def facts(self) -> dict[str, Any]:
        short = too_short(self.corpus.stored.features.lengths, self.targets, self.stack)
        return {"hours": float(self.lengths(0).sum() / 360_000), "too_short": int(short.sum())}

    def _augmented(self, item: int, epoch: int) -> Features:
        features, augment = self.corpus.stored.features[item], self.augment
        if self.seed is None:
            return features
        random = np.random.default_rng([self.seed, epoch, item, 1])
        hidden = np.zeros(features.shape, dtype=bool)
        for view, count, share in (
            (hidden.T, augment.bands, augment.band_share),
            (hidden, augment.gaps, augment.gap_share),
        ):
            for size in random.integers(int(len(view) * share) + 1, size=count):
                start = random.integers(len(view) - size + 1)
                view[start : start + size] = True
        return np.where(hidden, np.array(self.corpus.stored.mean, np.float32), features)
