"""The settings and the LSTM that the two speech tasks share."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from seqloom.data.layout import Indices
from seqloom.data.plans import POSITIONS
from seqloom.formats.kaldi.locations import Locator
from seqloom.kernels.devices import take, to_device
from seqloom.nn.layers import OutputProjection, normal_matrix
from seqloom.nn.recurrent import RecurrentStack
from seqloom.nn.stages import Stage, Stages, State
from seqloom.parallel.lanes import Lanes
from seqloom.settings.data import DataSettings
from seqloom.settings.recipe import ModelSettings, OptionalWidth
from seqloom.settings.schema import ANY_TIME, LOCAL
from seqloom.tasks.loaded import map_batched
from seqloom.tasks.speech.features import FeatureBatch, Features, FeatureStatistics, pack_by_time

_POSITIONS_IN_CACHE = 2048  # of a batch. Only a recurrence or a GPU gains from more


class SpeechDataSettings(DataSettings):
    allow_commands: Annotated[bool, ANY_TIME, LOCAL] = False
    """Run the `command |` entries of Kaldi's tables. Taken from the command line or the API
    only."""

    def locator(self) -> Locator:
        """Make what finds and reads the inputs that the data names."""
        return Locator(self.allow_commands, self.encoding)


class SpeechModelSettings(ModelSettings):
    projection: OptionalWidth = 0
    """Above 0, each layer's output is projected to this width."""
    peepholes: bool = False
    """Let the gates see the cell."""


class Normaliser(nn.Module):
    """Standardises the features. Its statistics are buffers, so they travel with the weights."""

    mean: Tensor
    scale: Tensor

    def __init__(self, statistics: FeatureStatistics, stacked_frames: int = 1) -> None:
        super().__init__()
        mean = np.tile(np.array(statistics.mean, np.float32), stacked_frames)
        deviation = np.tile(np.array(statistics.deviation, np.float32), stacked_frames)
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("scale", torch.tensor(np.reciprocal(deviation)))

    def forward(self, features: Features) -> Tensor:
        return (to_device(features, self.mean.device) - self.mean) * self.scale


class SpeechModel(nn.Module):
    """Normalised features, a stack of LSTMs, and an output layer for each step."""

    def __init__(
        self,
        normaliser: Normaliser,
        classes: int,
        settings: SpeechModelSettings,
        *,
        bidirectional: bool,
        labels_frames: bool,
    ) -> None:
        """With `labels_frames`, the loss at a step needs no other step's output."""
        super().__init__()
        self.normaliser = normaliser
        self.layers = RecurrentStack(
            settings.layers,
            len(normaliser.mean),
            settings.width,
            dropout=settings.dropout,
            projection=settings.projection,
            peepholes=settings.peepholes,
            bidirectional=bidirectional,
        )
        width = self.layers.output_size
        self.output = OutputProjection(normal_matrix(classes, width, std=width**-0.5))
        self.runs_forward_in_time = labels_frames and not bidirectional

    def forward(self, batch: FeatureBatch, state: State | None = None) -> tuple[Tensor, State]:
        """Return what `output` classifies each step from, a row a position, and the state."""
        x = self.normaliser(batch.features)  # (positions, features)
        outputs, state = self.layers(x, batch.layout, state)
        return outputs[-1], state

    def stages(self) -> Stages:
        return Stages(
            first=Stage([self.normaliser], lambda batch: self.normaliser(batch.features)),
            layers=self.layers.stages(),
            last=Stage([self.output], lambda _, x: x),
            width=max(self.layers.output_size, len(self.normaliser.mean)),
            runs_forward_in_time=self.runs_forward_in_time,
        )


def log_posteriors(
    model: Any, utterances: Sequence[Features], batch_size: int, lanes: Lanes
) -> list[Features]:
    """Return each utterance's log-probabilities of the classes, as (steps, classes).

    The model is called as a `SpeechModel` is, and has its `output`.
    """

    def run(items: Indices) -> list[Features]:
        layout, features = pack_by_time([utterances[item] for item in items])
        hidden, _ = model(FeatureBatch({}, len(features), layout, features))
        by_utterance = take(hidden, np.argsort(layout.rows, kind="stable"))
        results = model.output(by_utterance).log_softmax(1).split(layout.lengths.tolist())
        return [result.cpu().numpy() for result in results]

    gains_from_more = isinstance(model, SpeechModel) or not model.output.weight.is_cpu
    positions = POSITIONS if gains_from_more else _POSITIONS_IN_CACHE
    return map_batched(run, [len(frames) for frames in utterances], batch_size, lanes, positions)
