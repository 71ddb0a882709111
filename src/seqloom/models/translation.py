"""What the two translation models share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from torch import Tensor, nn

from seqloom.data.arrays import Ints
from seqloom.data.dataset import Batch
from seqloom.data.layout import Layout, RowMajor, TimeMajor
from seqloom.models.parts import Softmax
from seqloom.models.stack import Flow, Stack, Sums

L = TypeVar("L", RowMajor, TimeMajor)


@dataclass(frozen=True)
class PairBatch(Batch, Generic[L]):
    source_layout: L
    source: Ints
    layout: L
    inputs: Ints
    targets: Ints


class TargetHead(nn.Module):
    """Predicts the target from the first tensor of the flow."""

    def __init__(self, norm: nn.Module, table: nn.Parameter, smoothing: float) -> None:
        super().__init__()
        self.norm, self.softmax, self.smoothing = norm, Softmax(table), smoothing

    def forward(self, batch: PairBatch, flow: Flow) -> Sums:
        loss = self.softmax.loss(self.norm(flow[0]), batch.targets, self.smoothing)
        return {"smoothed_loss": loss.total, "loss": loss.each.sum()}

    def logits(self, y: Tensor) -> Tensor:
        return self.softmax(self.norm(y))


Decoder = Callable[[Ints, Ints, Ints], Tensor]
"""A model part-way through some sentences, as the `Step` that beam search calls."""


class TranslationModel(Stack):
    """The layers are the encoder's, then as many of the decoder's."""

    layout: ClassVar[type[Layout]]
    """How its batches are laid out."""
    head: TargetHead
    terms = {"smoothed_loss": "tokens"}  # noqa: RUF012

    @property
    def depth(self) -> int:
        return len(self.layers) // 2

    def encode(self, batch: PairBatch) -> Flow:
        return self.through(range(self.depth), batch, self.entry(batch), {})[0]

    def losses(self, batch: PairBatch) -> Tensor:
        """The unsmoothed loss at each target position."""
        flow, _ = self.features(batch)
        return self.head.softmax.loss(self.head.norm(flow[0]), batch.targets).each

    def decoder(self, batch: PairBatch) -> Decoder:
        raise NotImplementedError

    def alignment(self, batch: PairBatch) -> Tensor:
        """For a batch of one pair, the attention of each target token to each source token."""
        raise NotImplementedError
