"""What the two speech tasks do alike."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from seqloom.data.arrays import Ints
from seqloom.data.settings import DataSettings
from seqloom.errors import InputError
from seqloom.files import read_json, write_json
from seqloom.models.speech import FeatureBatch, Normaliser, SpeechModel
from seqloom.tasks.base import Task
from seqloom.tasks.batched import map_batched
from seqloom.tasks.settings import ModelSettings, OptionalWidth, Settings
from seqloom.tasks.speech.features import Features, laid_out
from seqloom.tasks.speech.kaldi.locations import Locator
from seqloom.training.lanes import Lanes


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
        return Normaliser(mean, np.reciprocal(deviation))

    def log_posteriors(
        self, inputs: Sequence[Features], batch_size: int, lanes: Lanes
    ) -> list[Features]:
        def run(items: Ints) -> list[Features]:
            batch = FeatureBatch({}, *laid_out([inputs[item] for item in items]))
            return [x.cpu().numpy() for x in self.model.log_posteriors(batch)]

        return map_batched(run, [len(x) for x in inputs], batch_size, lanes)


def spread(items: Ints, count: int = 6) -> Ints:
    """A few to show, from all through a corpus, which is often sorted by speaker or by text."""
    return items[:: -(-len(items) // count)]
