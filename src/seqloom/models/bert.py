"""BERT with its two pre-training heads."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.arrays import Ints
from seqloom.data.dataset import Batch
from seqloom.data.layout import RowMajor
from seqloom.models.blocks import BlockShape, FeedForward, SelfAttention
from seqloom.models.parts import Softmax, linear, look_up, table
from seqloom.models.positions import sinusoids
from seqloom.models.stack import Flow, Stack, Sums, initialise
from seqloom.nn.dropout import dropout
from seqloom.nn.indexing import take

_STD = 0.02


@dataclass(frozen=True)
class MaskedBatch(Batch):
    layout: RowMajor
    ids: Ints
    segments: Ints
    chosen: Ints
    """The positions to predict."""
    targets: Ints
    hidden: Ints
    """Which of the chosen positions hold the mask token."""
    paired: Ints
    """The sequences that have two parts."""
    labels: Ints
    """For each of those, 1 if the second part is from another document."""


class Entry(nn.Module):
    def __init__(self, tokens: int, positions: int, shape: BlockShape) -> None:
        super().__init__()
        self.word_table, self.segment_table, self.position_table = (
            table(entries, shape.width, _STD) for entries in (tokens, 2, positions)
        )
        self.norm, self.dropout = shape.norm(), shape.dropout

    def forward(self, batch: MaskedBatch) -> Flow:
        words, segments = (
            dropout(look_up(*pair), self.dropout, self.training)
            for pair in ((self.word_table, batch.ids), (self.segment_table, batch.segments))
        )
        x = words + segments + look_up(self.position_table, batch.layout.times)
        return (self.norm(dropout(x, self.dropout, self.training)),)


class Layer(nn.Module):
    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        self.attention, self.feed_forward = SelfAttention(shape), FeedForward(shape)

    def forward(self, batch: MaskedBatch, flow: Flow, _: None) -> tuple[Flow, None]:
        return (self.feed_forward(self.attention(flow[0], batch.layout)),), None


class Heads(nn.Module):
    def __init__(self, words: nn.Parameter, shape: BlockShape, next_sentence: bool) -> None:
        super().__init__()
        self.transform = linear(shape.width, shape.width)
        self.norm = shape.norm()
        self.words = Softmax(words)
        self.pooler = linear(shape.width, shape.width)
        self.order = Softmax(table(2, shape.width, _STD))
        for module in self.pooler, self.order:  # kept even when not trained, as exports need them
            module.requires_grad_(next_sentence)

    def at_chosen(self, batch: MaskedBatch, x: Tensor) -> Tensor:
        return self.norm(F.gelu(self.transform(take(x, batch.chosen))))

    def pooled(self, batch: MaskedBatch, x: Tensor) -> Tensor:
        return self.pooler(take(x, batch.layout.offsets[batch.paired])).tanh()

    def forward(self, batch: MaskedBatch, flow: Flow) -> Sums:
        words = self.words.loss(self.at_chosen(batch, flow[0]), batch.targets)
        order = self.order.loss(self.pooled(batch, flow[0]), batch.labels)
        return {
            "loss": words.total,
            "correct": words.correct.sum(),
            "hidden_loss": take(words.each, batch.hidden).sum(),
            "order_loss": order.total,
            "order_correct": order.correct.sum(),
        }


class Bert(Stack):
    entry: Entry
    head: Heads
    terms = {"loss": "chosen", "order_loss": "pairs"}  # noqa: RUF012

    def __init__(
        self, tokens: int, shape: BlockShape, *, layers: int, positions: int, next_sentence: bool
    ) -> None:
        entry = Entry(tokens, positions, shape)
        head = Heads(entry.word_table, shape, next_sentence)
        super().__init__(entry, (Layer(shape) for _ in range(layers)), head, flow_width=shape.width)
        initialise(self, "normal", _STD)
        if not entry.position_table.is_meta:
            # Neighbours that start out alike let attention find them much sooner.
            waves = torch.from_numpy(sinusoids(np.arange(positions), shape.width))
            entry.position_table.data.copy_((waves - waves.mean(0)) * 3 * _STD)
