"""Recordings with their transcripts, as batches for CTC."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloom.data.arrays import Ids, Indices, Lengths, Rows
from seqloom.data.corpora import ExampleIndex
from seqloom.data.dataset import Dataset
from seqloom.data.plans import ITEM
from seqloom.data.tables import TABLE_SUFFIXES
from seqloom.data.text import suffix_of
from seqloom.tasks.speech.ctc.audio import Clip, find_clips
from seqloom.tasks.speech.ctc.settings import CTCSettings
from seqloom.tasks.speech.features import (
    FeatureBatch,
    Features,
    StoredFeatures,
    pack_by_time,
    store_features,
)
from seqloom.tasks.speech.folders import find_parts

_FRAMES_AN_HOUR = 360_000


@dataclass(frozen=True)
class TranscriptBatch(FeatureBatch):
    targets: Ids
    """The symbols of one transcript after another."""
    target_lengths: Lengths


@dataclass(frozen=True)
class TranscribedCorpus:
    """Clips with their transcripts, and their filterbanks."""

    name: str
    clips: list[Clip]
    sample_rate: int
    stored: StoredFeatures
    sources: dict[str, str]
    index: ExampleIndex


def read_transcribed(
    paths: Sequence[str], settings: CTCSettings, sample_rate: int, is_format_1: bool
) -> TranscribedCorpus:
    """Read data folders and tables. A `sample_rate` of 0 is that of the first recording."""
    bins = settings.features.bins
    clips: list[Clip] = []
    counts = []
    with settings.data.locator() as locator:
        for path in paths:
            before = len(clips)
            for part in find_parts(
                path, ["wav.scp"], lambda name: suffix_of(name) in TABLE_SUFFIXES
            ):
                clips += find_clips(part, locator, settings.data.columns, is_format_1)
            counts.append(len(clips) - before)
        sources = locator.sources()
        sample_rate = sample_rate or clips[0].samples()[1]
        stretches = [(sources[clip.file.name], clip.start, clip.end) for clip in clips]
        stored = store_features(
            [stretches, sample_rate, bins], clips, lambda clip: features_of(clip, sample_rate, bins)
        )
    index = ExampleIndex.of(stored.keys, counts, lambda item: clips[item].where)
    return TranscribedCorpus(", ".join(paths), clips, sample_rate, stored, sources, index)


def features_of(clip: Clip, sample_rate: int, bins: int) -> Features:
    """Measure the filterbanks from the loudest frame, so that the level does not matter."""
    filterbanks = clip.filterbanks(sample_rate, bins)
    return filterbanks - filterbanks.mean(1).max()


def stack_frames(features: Features, stack: int) -> Features:
    """Put each run of `stack` frames side by side. The last frame fills up the last run."""
    filled = np.pad(features, ((0, -len(features) % stack), (0, 0)), "edge")
    return filled.reshape(-1, stack * features.shape[1])


def too_short(frames: Lengths, targets: list[list[int]], stack: int) -> NDArray[np.bool_]:
    """Find the utterances that lack a step for each symbol, and one between two that are alike."""
    needed = [len(ids) + int((np.diff(ids) == 0).sum()) for ids in targets]
    steps = -(-frames // stack)
    return steps < np.array(needed)


class Transcripts(Dataset):
    """Some utterances of a transcribed corpus. In training they are augmented anew each epoch."""

    def __init__(
        self,
        corpus: TranscribedCorpus,
        targets: list[list[int]],
        items: Indices,
        settings: CTCSettings,
        seed: int | None,
        mean: Sequence[float] = (),
    ) -> None:
        """In training, `mean` is what takes the place of the features that are masked."""
        super().__init__(settings.batch, seed, corpus.sources, corpus.index.select(items))
        self.corpus = corpus
        self.targets = targets
        self.items = items
        self.stack = settings.model.stack
        self.augment = settings.augment
        self.mean = np.array(mean, np.float32)

    def lengths(self, epoch: int) -> Lengths:
        return self.corpus.stored.features.lengths[self.items, None]

    def collate(self, rows: Rows, epoch: int) -> TranscriptBatch:
        items = self.items[rows[:, ITEM]]
        utterances = [self._augmented(item, epoch) for item in items]
        layout, inputs = pack_by_time([stack_frames(frames, self.stack) for frames in utterances])
        transcripts = [self.targets[item] for item in items]
        targets = np.array([token for ids in transcripts for token in ids], dtype=np.int64)
        target_lengths = np.array([len(ids) for ids in transcripts])
        counts = {"tokens": sum(map(len, utterances)), "examples": len(items)}
        return TranscriptBatch(counts, len(inputs), layout, inputs, targets, target_lengths)

    def facts(self) -> dict[str, Any]:
        is_short = too_short(self.corpus.stored.features.lengths, self.targets, self.stack)
        hours = self.lengths(0).sum() / _FRAMES_AN_HOUR
        return {"hours": float(hours), "too_short": int(is_short.sum())}

    def _augmented(self, item: int, epoch: int) -> Features:
        features = self.corpus.stored.features[item]
        if self.seed is None:
            return features
        random = np.random.default_rng([self.seed, epoch, item, 1])
        masked = np.zeros(features.shape, dtype=bool)
        _mask_stretches(masked.T, self.augment.bands, self.augment.band_share, random)
        _mask_stretches(masked, self.augment.gaps, self.augment.gap_share, random)
        return np.where(masked, self.mean, features)


def _mask_stretches(
    masked: NDArray[np.bool_], count: int, share: float, random: np.random.Generator
) -> None:
    """Set `count` random stretches of rows, each at most that share of them all."""
    for size in random.integers(int(len(masked) * share) + 1, size=count):
        start = random.integers(len(masked) - size + 1)
        masked[start : start + size] = True
