"""A corpus's features: stored once, and laid out in batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from seqloom.data.arrays import Indices
from seqloom.data.batches import RecurrentBatch
from seqloom.data.cache import cached
from seqloom.data.layout import TimeMajor, offsets_of
from seqloom.data.sequences import Sequences, open_writer, with_progress
from seqloom.errors import InputError, refuse
from seqloom.files import read_json, write_json

T = TypeVar("T")

Features = NDArray[np.float32]
"""A matrix with a row for each frame."""


@dataclass(frozen=True)
class FeatureBatch(RecurrentBatch):
    features: Features


@dataclass(frozen=True)
class StoredFeatures:
    """A corpus's features, decoded once and memory-mapped."""

    features: Sequences
    not_empty: list[int]
    """Which of the utterances given have frames. Only those are stored."""
    mean: list[float]
    deviation: list[float]


def store_features(
    key: Any, utterances: Sequence[T], read: Callable[[T], Features]
) -> StoredFeatures:
    """Put the utterances' features in the cache, or find them there.

    Every utterance is read before any fault is raised, so that all are named at once.
    """

    def build(folder: Path) -> None:
        not_empty = []
        problems = []
        sums = np.zeros((2, 1))
        with open_writer(folder / "features", "float32") as writer:
            for index, utterance in enumerate(
                with_progress(utterances, "Reading speech", every=20)
            ):
                try:
                    features = read(utterance)
                except InputError as error:
                    problems.append(str(error))
                    continue
                if len(features):
                    writer.append(features)
                    not_empty.append(index)
                    exact = features.astype(np.float64)
                    sums = sums + np.stack([exact.sum(0), np.square(exact).sum(0)])
        refuse(problems)
        mean, mean_square = sums / max(sum(writer.lengths), 1)
        deviation = np.sqrt(np.maximum(mean_square - mean**2, 1e-10))
        summary = {"kept": not_empty, "mean": mean.tolist(), "deviation": deviation.tolist()}
        write_json(folder / "summary.json", summary)

    folder = cached(["features", key], build)
    summary = read_json(folder / "summary.json")
    features = Sequences(folder / "features")
    return StoredFeatures(features, summary["kept"], summary["mean"], summary["deviation"])


def pack_by_time(utterances: Sequence[Features]) -> tuple[TimeMajor, Features]:
    """Lay out the utterances' frames in one matrix, a time step after another."""
    layout = TimeMajor([len(frames) for frames in utterances])
    starts = offsets_of(layout.lengths)
    return layout, np.concatenate(utterances)[starts[layout.rows] + layout.times]


def group_by_frames(
    utterances: Iterable[tuple[T, Features]], most: int = 20_000
) -> Iterator[list[tuple[T, Features]]]:
    """Cut a stream of utterances into groups that are worth a batch, and small enough to hold."""
    group = []
    frames = 0
    for utterance in utterances:
        group.append(utterance)
        frames += len(utterance[1])
        if frames >= most:
            yield group
            group = []
            frames = 0
    if group:
        yield group


def evenly_spaced(items: Indices, count: int = 6) -> Indices:
    """Pick a few from all through a corpus, which is often sorted by speaker or by text."""
    return items[:: -(-len(items) // count)]
