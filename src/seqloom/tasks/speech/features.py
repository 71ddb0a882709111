"""A corpus's features: stored once, and laid out in batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from seqloom.data.cache import cached
from seqloom.data.layout import TimeMajor
from seqloom.data.sequences import Sequences, watched, writing
from seqloom.errors import InputError, refuse
from seqloom.files import read_json, write_json

Features = NDArray[np.float32]
T = TypeVar("T")


@dataclass(frozen=True)
class Stored:
    """A corpus's features, decoded once and memory-mapped."""

    features: Sequences
    kept: list[int]
    """Which of the utterances given have frames."""
    mean: list[float]
    deviation: list[float]


def store_features(key: Any, utterances: Sequence[T], read: Callable[[T], Features]) -> Stored:
    """Every utterance is read before any fault is raised, so that all are named at once."""

    def build(folder: Path) -> None:
        kept, problems, sums = [], [], np.zeros((2, 1))
        with writing(folder / "features", "float32") as writer:
            for index, utterance in enumerate(watched(utterances, "Reading speech", every=20)):
                try:
                    features = read(utterance)
                except InputError as error:
                    problems.append(str(error))
                    continue
                if len(features):
                    writer.append(features)
                    kept.append(index)
                    wide = features.astype(np.float64)
                    sums = sums + np.stack([wide.sum(0), np.square(wide).sum(0)])
        refuse(problems)
        mean, square = sums / max(sum(writer.lengths), 1)
        deviation = np.sqrt(np.maximum(square - mean**2, 1e-10))
        summary = {"kept": kept, "mean": mean.tolist(), "deviation": deviation.tolist()}
        write_json(folder / "summary.json", summary)

    folder = cached(["features", key], build)
    return Stored(Sequences(folder / "features"), **read_json(folder / "summary.json"))


def laid_out(inputs: Sequence[Features]) -> tuple[int, TimeMajor, Features]:
    """The fields of a `FeatureBatch` after its counts."""
    layout = TimeMajor([len(x) for x in inputs])
    starts = np.cumsum(layout.lengths) - layout.lengths
    return len(layout.rows), layout, np.concatenate(inputs)[starts[layout.rows] + layout.times]


def by_frames(
    utterances: Iterable[tuple[T, Features]], most: int = 20_000
) -> Iterator[list[tuple[T, Features]]]:
    """A stream of utterances in groups that are worth a batch, and small enough to hold."""
    group, frames = [], 0
    for utterance in utterances:
        group.append(utterance)
        frames += len(utterance[1])
        if frames >= most:
            yield group
            group, frames = [], 0
    if group:
        yield group
