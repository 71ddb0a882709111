"""A corpus's features: stored once, and laid out in batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.cache import cached
from seqloom.data.corpora import Keys, key_of
from seqloom.data.dataset import RecurrentBatch
from seqloom.data.layout import Indices, RowMajor, TimeMajor, offsets_of
from seqloom.data.records import Record
from seqloom.data.sequences import Sequences, open_writer, with_progress
from seqloom.errors import InputError, refuse
from seqloom.kernels.devices import take

T = TypeVar("T")
F = TypeVar("F", bound=Sized)

Features = NDArray[np.float32]
"""A matrix with a row for each frame."""

_GROUP_FRAMES = 20_000


@dataclass(frozen=True)
class FeatureStatistics(Record):
    """The mean and the standard deviation of each feature. A task adds its own facts to them."""

    file_name = "features.json"

    mean: list[float]
    deviation: list[float]


@dataclass(frozen=True)
class FeatureBatch(RecurrentBatch):
    features: Features

    @cached_property
    def by_utterance(self) -> RowMajor:
        """The layout of the same utterances, one after another."""
        return RowMajor(self.layout.lengths)

    @property
    def features_by_utterance(self) -> Features:
        layout = self.by_utterance
        return self.features[self.layout.positions(layout.rows, layout.times)]

    def by_time(self, x: Tensor) -> Tensor:
        """Go back from the order of `by_utterance` to the batch's own."""
        return take(x, self.by_utterance.offsets[self.layout.rows] + self.layout.times)


@dataclass(frozen=True)
class StoredFeatures:
    """A corpus's features, decoded once and memory-mapped."""

    features: Sequences
    not_empty: Indices
    """Which of the utterances given have frames. Only those are stored."""
    keys: Keys
    notes: NDArray[np.int64]
    """The numbers that came with each one's features, as (utterances, notes)."""

    def statistics(
        self, items: Indices, prepare: Callable[[Features], Features] = np.asarray, key: str = ""
    ) -> FeatureStatistics:
        """Measure the features of those utterances, or recall that from the cache.

        Each passes through `prepare` first, which the cache knows by `key`.
        """

        def build(folder: Path) -> None:
            sums = np.zeros((2, 1))
            for item in items:
                exact = prepare(self.features[item]).astype(np.float64)
                sums = sums + np.stack([exact.sum(0), np.square(exact).sum(0)])
            mean, mean_square = sums / self.features.lengths[items].sum()
            deviation = np.sqrt(np.maximum(mean_square - mean**2, 1e-10))
            FeatureStatistics(mean.tolist(), deviation.tolist()).save(folder)

        origin = [self.features.stem.parent.name, key_of(items.tobytes()), key]
        return FeatureStatistics.load(cached(["statistics", origin], build))


def store_features(
    key: Any, utterances: Sequence[T], read: Callable[[T], tuple[Features, Sequence[int]]]
) -> StoredFeatures:
    """Put the utterances' features in the cache, with any notes, or find them there.

    Every utterance is read before any fault is raised, so that all are named at once.
    """

    def build(folder: Path) -> None:
        not_empty = []
        keys = []
        notes: list[int] = []
        problems = []
        with open_writer(folder / "features", "float32") as writer:
            for index, utterance in enumerate(
                with_progress(utterances, "Reading speech", every=20)
            ):
                try:
                    features, own_notes = read(utterance)
                except InputError as error:
                    problems.append(str(error))
                    continue
                if len(features):
                    writer.append(features)
                    not_empty.append(index)
                    keys.append(key_of(features.tobytes()))
                    notes += own_notes
        refuse(problems)
        with open_writer(folder / "utterances", "int64") as writer:
            writer.extend([not_empty, keys, notes])

    folder = cached(["features", key], build)
    summary = Sequences(folder / "utterances")
    not_empty, keys, notes = summary[0], summary[1], summary[2]
    by_utterance = notes.reshape(len(keys), len(notes) // max(len(keys), 1))
    return StoredFeatures(Sequences(folder / "features"), not_empty, keys, by_utterance)


def pack_by_time(utterances: Sequence[Features]) -> tuple[TimeMajor, Features]:
    """Lay out the utterances' frames in one matrix, a time step after another."""
    layout = TimeMajor([len(frames) for frames in utterances])
    starts = offsets_of(layout.lengths)
    return layout, np.concatenate(utterances)[starts[layout.rows] + layout.times]


def group_by_frames(utterances: Iterable[tuple[T, F]]) -> Iterator[list[tuple[T, F]]]:
    """Cut a stream of utterances into groups that are worth a batch, and small enough to hold."""
    group = []
    frames = 0
    for utterance in utterances:
        group.append(utterance)
        frames += len(utterance[1])
        if frames >= _GROUP_FRAMES:
            yield group
            group = []
            frames = 0
    if group:
        yield group


def evenly_spaced(items: Indices, count: int = 6) -> Indices:
    """Pick a few from all through a corpus, which is often sorted by speaker or by text."""
    return items[:: -(-len(items) // count)]
