"""What the two speech tasks do alike."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from seqloom.data.cache import cached
from seqloom.data.layout import TimeMajor
from seqloom.data.plans import similar_lengths
from seqloom.data.sequences import Sequences, watched, writing
from seqloom.data.settings import DataSettings
from seqloom.data.speech.locations import Locator
from seqloom.errors import InputError, refuse
from seqloom.files import read_json, write_json
from seqloom.models.speech import FeatureBatch, Normaliser, SpeechModel
from seqloom.tasks.base import Task
from seqloom.tasks.settings import ModelSettings, OptionalWidth, Settings
from seqloom.training.lanes import Lanes

Features = NDArray[np.float32]
T = TypeVar("T")


class SpeechData(DataSettings):
    allow_commands: bool = False
    """Run the `command |` entries of Kaldi's tables. Taken from the command line or the API
    only."""


class SpeechShape(ModelSettings):
    projection: OptionalWidth = 0
    """Above 0, each layer's output is projected to this width."""
    peepholes: bool = False
    """Let the gates see the cell."""


class SpeechSettings(Settings):
    data: SpeechData = SpeechData()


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
                    sums = sums + np.stack(
                        [features.sum(0, np.float64), np.square(features, dtype=np.float64).sum(0)]
                    )
        refuse(problems)
        mean, square = sums / max(sum(writer.lengths), 1)
        deviation = np.sqrt(np.maximum(square - mean**2, 1e-10))
        write_json(
            folder / "summary.json",
            {"kept": kept, "mean": mean.tolist(), "deviation": deviation.tolist()},
        )

    folder = cached(["features", key], build)
    return Stored(Sequences(folder / "features"), **read_json(folder / "summary.json"))


S = TypeVar("S", bound=SpeechSettings)


class SpeechTask(Task[S, SpeechModel]):
    facts: dict[str, Any]
    """What was learned from the training data: `mean` and `deviation`, and the subclass's own."""

    def locator(self) -> Locator:
        return Locator(self.settings.data.allow_commands, self.settings.data.encoding)

    def load_assets(self, folder: Path) -> None:
        self.facts = read_json(folder / "features.json")
        if not isinstance(self.facts, dict) or not {"mean", "deviation"} <= self.facts.keys():
            raise InputError(f"{folder / 'features.json'} is damaged: it has no statistics")

    def save_assets(self, folder: Path) -> None:
        write_json(folder / "features.json", self.facts)

    def normaliser(self, stack: int = 1) -> Normaliser:
        mean, deviation = (
            np.tile(np.array(self.facts[name], np.float32), stack) for name in ("mean", "deviation")
        )
        return Normaliser(mean, 1 / deviation)

    def log_posteriors(
        self, inputs: Sequence[Features], batch_size: int, lanes: Lanes
    ) -> list[Features]:
        def run(items: Any) -> list[torch.Tensor]:
            return self.model.log_posteriors(
                FeatureBatch({}, *laid_out([inputs[item] for item in items]))
            )

        found: dict[int, Features] = {}
        groups = similar_lengths(
            [len(x) for x in inputs], min(batch_size, -(-len(inputs) // lanes.count))
        )
        for items, results in zip(groups, lanes.map(run, groups), strict=True):
            found |= {
                item: result.cpu().numpy() for item, result in zip(items, results, strict=True)
            }
        return [found[item] for item in range(len(inputs))]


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
