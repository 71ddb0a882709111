"""An encoder of convolutions: two over the spectrogram, and then a stack of them in time.

Its layers are the Conformer's (Gulati et al., 2020) without attention, which in minutes of training
costs more than it gives. They have layer normalisation where the paper has batch normalisation,
so that an utterance does not depend on the others in its batch.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.layout import Indices, RowMajor
from seqloom.kernels.cpu.convolution import depthwise
from seqloom.kernels.cpu.dropout import dropout
from seqloom.kernels.devices import take
from seqloom.nn.layers import Linear, OutputProjection, normal_matrix
from seqloom.nn.stages import Stage, Stages, State
from seqloom.nn.transformer_blocks import (
    BlockShape,
    FeedForward,
    Sublayer,
    start_as_identity,
    through_layers,
)
from seqloom.tasks.speech.ctc.settings import CTCModelSettings
from seqloom.tasks.speech.features import FeatureBatch
from seqloom.tasks.speech.model import Normaliser

_FFN_RATIO = 2
_TAPS = 15
_CHANNELS = 32


class ConvolutionalModel(nn.Module):
    """Normalised features, the front, the layers, and an output layer for each step."""

    def __init__(self, normaliser: Normaliser, classes: int, settings: CTCModelSettings) -> None:
        super().__init__()
        width = settings.width
        self.shape = shape = BlockShape(
            width, 1, _FFN_RATIO * width, settings.dropout, attention_dropout=0, pre_norm=True
        )
        bins = len(normaliser.mean) // settings.stack
        self.normaliser = normaliser
        self.front = Front(settings.stack, bins, shape)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(settings.layers))
        self.norm = shape.norm()
        self.output = OutputProjection(normal_matrix(classes, width, std=width**-0.5))
        start_as_identity(self)

    def forward(self, batch: FeatureBatch, state: State | None = None) -> tuple[Tensor, State]:
        """Return what `output` classifies each step from, a row a position. There is no state."""
        x = through_layers(self.layers, self._embed(batch), batch.by_utterance)
        return self._finish(batch, x), {}

    def stages(self) -> Stages:
        def run(layer: nn.Module, batch: FeatureBatch, x: Tensor) -> Tensor:
            return layer(x, batch.by_utterance)

        return Stages(
            first=Stage([self.normaliser, self.front], self._embed),
            layers=[Stage([layer], partial(run, layer)) for layer in self.layers],
            last=Stage([self.norm, self.output], self._finish),
            width=self.shape.width,
        )

    def _embed(self, batch: FeatureBatch) -> Tensor:
        """Return (positions, width), an utterance after another."""
        return self.front(self.normaliser(batch.features_by_utterance), batch.by_utterance)

    def _finish(self, batch: FeatureBatch, x: Tensor) -> Tensor:
        return batch.by_time(self.norm(x))


class Front(nn.Module):
    """Two convolutions, each of which halves the bins, and a projection of all that they give.

    The same filters serve all along the spectrum, so what one voice teaches holds for a higher one.
    """

    STEPS = 3
    """The steps that the first convolution sees: the present one, and one on each side."""
    BINS = 5
    """The bins that it sees. The second sees four of its outputs."""

    def __init__(self, stack: int, bins: int, shape: BlockShape) -> None:
        super().__init__()
        self.bins = bins
        self.bands = -(-bins // 4)
        spare = 4 * self.bands + 2 + self.BINS - bins
        self.padding = spare // 2, spare - spare // 2
        self.first = Linear(self.STEPS * stack * self.BINS, _CHANNELS)
        self.second = Linear(4 * _CHANNELS, _CHANNELS)
        self.projection = Linear(self.bands * _CHANNELS, shape.width)
        self.dropout = shape.dropout

    def forward(self, x: Tensor, layout: RowMajor) -> Tensor:
        """Map (positions, stack x bins) to (positions, width)."""
        positions = len(x)
        frames = F.pad(x.unflatten(1, (-1, self.bins)), self.padding)
        windows = frames.unfold(2, self.BINS, 2)  # (positions, stack, places, BINS)
        patches = windows.transpose(1, 2).flatten(2)
        patches = torch.cat([take(patches, rows) for rows in _neighbours(layout)], dim=2)
        pairs = self.first(patches.flatten(0, 1), rectify=True).view(positions, self.bands + 1, -1)
        fours = torch.cat([pairs[:, :-1], pairs[:, 1:]], dim=2)  # (positions, bands, 4 x channels)
        y = self.second(fours.flatten(0, 1), rectify=True).view(positions, -1)
        return dropout(self.projection(y), self.dropout, self.training)


class Convolution(Sublayer):
    """A gated linear unit, a filter in time for each of its outputs, a norm and a swish."""

    def __init__(self, shape: BlockShape) -> None:
        super().__init__(shape, shape.width, bias=True)
        self.gated = Linear(shape.width, 2 * shape.width)
        # With three dimensions, Muon does not take the filters for a linear map.
        self.filters = nn.Parameter(torch.empty(_TAPS, 1, shape.width).normal_(std=_TAPS**-0.5))
        self.inner_norm = shape.norm()

    def forward(self, x: Tensor, layout: RowMajor) -> Tensor:
        y = F.glu(self.gated(self.branch_input(x)))
        y = depthwise(y, self.filters[:, 0], layout)
        return self.add_branch(x, F.silu(self.inner_norm(y)))


class Layer(nn.Module):
    """Convolution over the steps nearby, and then the feed-forward block."""

    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        self.convolution = Convolution(shape)
        self.feed_forward = FeedForward(shape)

    def forward(self, x: Tensor, layout: RowMajor) -> Tensor:
        return self.feed_forward(self.convolution(x, layout))


def _neighbours(layout: RowMajor) -> list[Indices]:
    """List each position's predecessor, itself and its successor. An end is its own neighbour."""
    here = np.arange(len(layout.rows))
    is_last = layout.times == layout.lengths[layout.rows] - 1
    return [here - (layout.times > 0), here, here + ~is_last]
