"""Speech models: a stack of LSTMs over feature frames, with a label a frame or with CTC."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.arrays import Ints
from seqloom.data.vocabulary import END
from seqloom.models.parts import Softmax, table
from seqloom.models.recurrent import RecurrentBatch, RecurrentLayer
from seqloom.models.stack import Flow, Stack, Sums
from seqloom.nn.indexing import pad, take, to_device

BLANK = END
"""CTC's blank. No transcript holds an end marker, so it takes that id."""


@dataclass(frozen=True)
class FeatureBatch(RecurrentBatch):
    features: NDArray[np.float32]


@dataclass(frozen=True)
class FrameBatch(FeatureBatch):
    labels: Ints
    """Negative at the positions that are not scored."""


@dataclass(frozen=True)
class TranscriptBatch(FeatureBatch):
    targets: Ints
    target_lengths: Ints


class Normaliser(nn.Module):
    """Holds the features' statistics, so that they travel with the weights."""

    mean: Tensor
    scale: Tensor

    def __init__(self, mean: NDArray[np.float32], scale: NDArray[np.float32]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("scale", torch.tensor(scale))

    def forward(self, batch: FeatureBatch) -> Flow:
        return ((to_device(batch.features, self.mean.device) - self.mean) * self.scale,)


class FrameHead(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.softmax = Softmax(table(classes, width, std=width**-0.5))

    def forward(self, batch: FrameBatch, flow: Flow) -> Sums:
        scored = np.flatnonzero(batch.labels >= 0)
        loss = self.softmax.loss(take(flow[0], scored), batch.labels[scored])
        return {"loss": loss.total, "correct": loss.correct.sum()}


class CTCHead(FrameHead):
    def forward(self, batch: TranscriptBatch, flow: Flow) -> Sums:  # type: ignore[override]
        logits = self.softmax(flow[0]).to(self.softmax.bias.dtype)
        grid = pad(logits.log_softmax(1), batch.layout).transpose(0, 1)
        lengths = batch.layout.lengths.tolist(), batch.target_lengths.tolist()
        loss = F.ctc_loss(
            grid, to_device(batch.targets, grid.device), *lengths, BLANK, "sum", zero_infinity=True
        )
        return {"loss": loss}


class SpeechModel(Stack):
    entry: Normaliser
    head: FrameHead

    def __init__(
        self,
        entry: Normaliser,
        head: type[FrameHead],
        classes: int,
        *,
        layers: int,
        width: int,
        projection: int,
        peepholes: bool,
        dropout: float,
        bidirectional: bool = False,
    ) -> None:
        stack, inputs = [], len(entry.mean)
        for _ in range(layers):
            stack.append(
                RecurrentLayer(inputs, width, dropout, projection, peepholes, bidirectional)
            )
            inputs = stack[-1].outputs
        super().__init__(
            entry, stack, head(inputs, classes), flow_width=max(inputs, len(entry.mean))
        )
        self.runs_forward_in_time = head is FrameHead

    def log_posteriors(self, batch: FeatureBatch) -> list[Tensor]:
        """For each utterance, a row for each of its positions."""
        ((y,), _), layout = self.features(batch), batch.layout
        by_utterance = take(y, np.argsort(layout.rows, kind="stable"))
        return list(self.head.softmax(by_utterance).log_softmax(1).split(layout.lengths.tolist()))
