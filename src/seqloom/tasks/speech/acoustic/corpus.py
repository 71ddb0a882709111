"""Utterances with a label for each frame."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloom.data.cache import cached
from seqloom.data.corpora import ExampleIndex
from seqloom.data.dataset import Dataset
from seqloom.data.layout import Ids, Indices, Ints, Lengths, Rows, TimeMajor
from seqloom.data.plans import ITEM, LENGTH, START
from seqloom.data.sequences import Sequences, open_writer
from seqloom.errors import InputError, first_few, log, refuse
from seqloom.formats.kaldi.archives import Entry, find_table
from seqloom.formats.kaldi.locations import Locator, find_parts
from seqloom.settings.data import StreamSettings
from seqloom.tasks.speech.acoustic.alignments import (
    FEATURE_TABLES,
    SpeakerStatistics,
    find_aligned,
    read_features,
)
from seqloom.tasks.speech.acoustic.settings import AcousticSettings
from seqloom.tasks.speech.features import (
    FeatureBatch,
    FeatureStatistics,
    StoredFeatures,
    store_features,
)

_CLASS_LIMIT = 1_000_000


@dataclass(frozen=True)
class AcousticAssets(FeatureStatistics):
    counts: list[int]
    """The training frames of each class."""

    @property
    def log_priors(self) -> NDArray[np.float32]:
        """A class seen at most once gets a prior of 1, so that dividing by it gives no boost."""
        counts = np.array(self.counts, np.float64)
        return np.log(np.where(counts > 1, counts / counts.sum(), 1)).astype(np.float32)


@dataclass(frozen=True)
class FrameBatch(FeatureBatch):
    labels: Ids
    """They are negative at the positions that are not scored."""


@dataclass(frozen=True)
class AlignedCorpus:
    """Utterances by key, with their features and their labels."""

    name: str
    keys: list[str]
    stored: StoredFeatures
    labels: Sequences
    """Where that is allowed, they are trimmed to no more than the frames."""
    sources: dict[str, str]
    index: ExampleIndex

    def check_labels(self, classes: int) -> None:
        starts = self.labels.offsets[:-1]
        lowest = np.minimum.reduceat(self.labels.values, starts)
        highest = np.maximum.reduceat(self.labels.values, starts)
        problems = []
        for item in np.flatnonzero((lowest < 0) | (highest >= classes)):
            label = lowest[item] if lowest[item] < 0 else highest[item]
            problems.append(
                f"{self.name}, utterance {self.keys[item]}: label {label} is not among the "
                f"{classes} classes (model.classes). "
                "Transition ids are not pdf ids: convert them with ali-to-pdf"
            )
        refuse(problems)

    def class_counts(self, classes: int, items: Indices) -> Ints:
        """Count each class's frames in those utterances. 0 classes is as many as labels need."""
        self.check_labels(classes or _CLASS_LIMIT)
        counts = np.zeros(classes or int(self.labels.values.max()) + 1, np.int64)
        for item in items:
            np.add.at(counts, self.labels[item], 1)
        return counts


@dataclass(frozen=True)
class _Utterance:
    corpus: int
    features: Entry
    labels: Entry
    speakers: SpeakerStatistics | None


def read_aligned(paths: Sequence[str], settings: AcousticSettings, width: int) -> AlignedCorpus:
    """Read data folders and list files. A `width` of 0 is that of the first features."""
    data = settings.data
    name = first_few(paths)
    by_speaker = settings.features.normalise == "speaker"
    utterances: list[_Utterance] = []
    unlabelled = []
    with data.locator() as locator:
        for corpus, path in enumerate(paths):
            for part in find_parts(path, FEATURE_TABLES, is_listing=lambda _: False):
                features, labels = find_aligned(part, data.format, locator)
                speakers = _speaker_statistics(Path(part), locator) if by_speaker else None
                if not features.keys() & labels.keys():
                    raise InputError(
                        f"{part}: no utterance has both features and labels; their keys must match"
                    )
                for key, entry in features.items():
                    if key in labels:
                        utterances.append(_Utterance(corpus, entry, labels[key], speakers))
                    else:
                        unlabelled.append(key)
        width = width or _first_width(utterance.features for utterance in utterances)
        sources = locator.sources()
        rules = [data.format, width, by_speaker, data.encoding]
        origin = [list(sources.values()), [x.features.key for x in utterances], rules]
        stored = store_features(
            origin, utterances, lambda x: (read_features(x.features, width, x.speakers), ())
        )

        empty = np.delete(np.arange(len(utterances)), stored.not_empty)
        if skipped := sorted([*unlabelled, *(utterances[item].features.key for item in empty)]):
            log.warning(
                f"{name}: skipped {len(skipped)} utterances "
                f"with no labels or no frames ({first_few(skipped)})"
            )
        if not (utterances := [utterances[item] for item in stored.not_empty]):
            raise InputError(f"{name}: no utterance has any frames")
        entries = [utterance.labels for utterance in utterances]
        trimmed = _store_labels(origin, entries, stored.features.lengths, data.length_tolerance)
    keys = [utterance.features.key for utterance in utterances]
    counts = np.bincount([utterance.corpus for utterance in utterances]).tolist()
    index = ExampleIndex.of(stored.keys, counts, lambda item: utterances[item].features.where)
    return AlignedCorpus(name, keys, stored, trimmed, sources, index)


def _speaker_statistics(path: Path, locator: Locator) -> SpeakerStatistics:
    folder = path if path.is_dir() else path.parent
    cmvn = find_table(folder, "cmvn.scp", "cmvn.ark")
    return SpeakerStatistics.read(cmvn, find_table(folder, "utt2spk"), locator)


def _first_width(entries: Iterable[Entry]) -> int:
    for entry in entries:
        if len(features := entry.read()):
            return features.shape[1]
    return 0


def _store_labels(origin: Any, entries: list[Entry], frames: Lengths, tolerance: int) -> Sequences:
    def build(folder: Path) -> None:
        problems = []
        with open_writer(folder / "labels") as writer:
            for entry, length in zip(entries, frames, strict=True):
                labels = entry.read()
                if abs(len(labels) - length) > tolerance or not len(labels):
                    problems.append(
                        f"{entry.where}: {length} frames but {len(labels)} labels; "
                        "data.length_tolerance allows trimming"
                    )
                writer.append(labels[:length])
        refuse(problems)

    return Sequences(cached(["labels", origin, tolerance], build) / "labels")


class Frames(Dataset):
    """Some utterances of an aligned corpus.

    The output for frame t comes `delay` steps later. So the input is extended by that many copies
    of its last frame, and the first outputs are not scored.
    """

    def __init__(
        self,
        corpus: AlignedCorpus,
        items: Indices,
        delay: int,
        batch: StreamSettings,
        seed: int | None,
    ) -> None:
        super().__init__(batch, seed, corpus.sources, corpus.index.select(items))
        self.corpus = corpus
        self.items = items
        self.delay = delay
        self.planned_delay = delay if batch.window else 0
        """Streams must plan for the extra steps. Whole utterances get them as they are collated."""

    def example_lengths(self) -> Lengths:
        return self.corpus.labels.lengths[self.items]

    def lengths(self, epoch: int) -> Lengths:
        return self.example_lengths()[:, None] + self.planned_delay

    def collate(self, rows: Rows, epoch: int) -> FrameBatch:
        features = self.corpus.stored.features
        labels = self.corpus.labels
        layout = TimeMajor(rows[:, LENGTH] + self.delay - self.planned_delay)
        items = self.items[rows[:, ITEM]][layout.rows]
        times = rows[layout.rows, START] + layout.times
        inputs = features.values[
            features.offsets[items] + np.minimum(times, labels.lengths[items] - 1)
        ]
        is_scored = times >= self.delay
        delayed = labels.values[labels.offsets[items] + np.maximum(times - self.delay, 0)]
        targets = np.where(is_scored, delayed, -1).astype(np.int64)
        counts = {"tokens": int(is_scored.sum()), "examples": len(rows)}
        return FrameBatch(counts, len(times), layout, inputs, targets)

    def facts(self) -> dict[str, Any]:
        return {
            "features": self.corpus.stored.features.values.shape[1],
            "highest_label": int(self.corpus.labels.values.max()),
        }
