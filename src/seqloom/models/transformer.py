"""The Transformer for translation. Its flow is (target, source)."""

from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.arrays import Ints
from seqloom.data.layout import RowMajor
from seqloom.models.blocks import BlockShape, CrossAttention, FeedForward, SelfAttention, Sublayer
from seqloom.models.parts import look_up, table
from seqloom.models.positions import sinusoids
from seqloom.models.stack import Flow
from seqloom.models.translation import Decoder, PairBatch, TargetHead, TranslationModel
from seqloom.nn.attention import attention_weights
from seqloom.nn.dropout import dropout
from seqloom.nn.indexing import to_device


class Embedding(nn.Module):
    def __init__(self, table: nn.Parameter, shape: BlockShape, paired: bool, normed: bool) -> None:
        super().__init__()
        self.table, self.shape, self.paired, self.norm = table, shape, paired, shape.norm(normed)

    def forward(self, ids: Ints, times: Ints) -> Tensor:
        x = look_up(self.table, ids) * self.shape.width**0.5
        if not self.shape.rotary:
            x = x + to_device(sinusoids(times, self.shape.width, self.paired), x.device)
        return self.norm(dropout(x, self.shape.dropout, self.training))


class Entry(nn.Module):
    def __init__(self, source: Embedding, target: Embedding) -> None:
        super().__init__()
        self.source, self.target = source, target

    def forward(self, batch: PairBatch) -> Flow:
        y = self.target(batch.inputs, batch.layout.times)
        return y, self.source(batch.source, batch.source_layout.times)


class EncoderLayer(nn.Module):
    def __init__(self, shape: BlockShape, last: bool) -> None:
        super().__init__()
        self.attention, self.feed_forward = SelfAttention(shape), FeedForward(shape)
        self.norm = shape.norm(last and shape.pre_norm)

    def forward(self, batch: PairBatch, flow: Flow, _: None) -> tuple[Flow, None]:
        y, x = flow
        return (y, self.norm(self.feed_forward(self.attention(x, batch.source_layout)))), None


class DecoderLayer(nn.Module):
    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        self.attention, self.cross = SelfAttention(shape), CrossAttention(shape)
        self.feed_forward = FeedForward(shape)

    def forward(self, batch: PairBatch, flow: Flow, _: None) -> tuple[Flow, None]:
        y, memory = flow
        y = self.attention(y, batch.layout, causal=True)
        y = self.cross(y, self.cross.key_value(memory), batch.layout, batch.source_layout)
        return (self.feed_forward(y), memory), None


class Transformer(TranslationModel):
    layout = RowMajor
    entry: Entry

    def __init__(
        self,
        tokens: int,
        shape: BlockShape,
        *,
        layers: int,
        tied: bool,
        smoothing: float,
        paired: bool,
        input_norm: bool,
    ) -> None:
        first = table(tokens, shape.width, std=shape.width**-0.5)
        second, third = (
            first if tied else table(tokens, shape.width, shape.width**-0.5) for _ in range(2)
        )
        super().__init__(
            Entry(
                Embedding(first, shape, paired, input_norm),
                Embedding(second, shape, paired, input_norm),
            ),
            [
                *(EncoderLayer(shape, last=index == layers - 1) for index in range(layers)),
                *(DecoderLayer(shape) for _ in range(layers)),
            ],
            TargetHead(shape.norm(shape.pre_norm), third, smoothing),
            flow_width=shape.width,
        )
        self.shape = shape
        for module in self.modules():
            if isinstance(module, Sublayer) and shape.pre_norm:
                nn.init.zeros_(module.out.weight)  # each layer starts as the identity

    def decoder(self, batch: PairBatch) -> Decoder:
        (_, memory), sources = self.encode(batch), batch.source_layout
        layers: list[Any] = list(self.layers)[self.depth :]
        memories = [layer.cross.key_value(memory) for layer in layers]
        # Keys and values stay where they are written; a hypothesis knows the places of its own.
        caches = memory.new_empty(len(layers), 0, 2 * self.shape.width)
        places, used = np.empty((len(sources.lengths), 0), np.int64), 0

        def step(tokens: Ints, parents: Ints, owners: Ints) -> Tensor:
            nonlocal caches, places, used
            y = self.entry.target(tokens, np.full(len(tokens), places.shape[1]))
            places = np.column_stack([places[parents], used + np.arange(len(tokens))])
            used += len(tokens)
            if used > caches.shape[1]:
                caches = F.pad(caches, (0, 0, 0, used))
            by_sentence = RowMajor(np.bincount(owners, minlength=len(sources.lengths)))
            for layer, cache, keys_values in zip(layers, caches, memories, strict=True):
                y = layer.attention.step(y, cache[:used], places)
                y = layer.feed_forward(layer.cross(y, keys_values, by_sentence, sources))
            return self.head.logits(y)

        return step

    def alignment(self, batch: PairBatch) -> Tensor:
        """The mean over the last layer's heads."""
        (y, memory), _ = self.through(range(len(self.layers) - 1), batch, self.entry(batch), {})
        last: Any = self.layers[-1]
        q = last.cross.query(last.cross.enter(last.attention(y, batch.layout, causal=True)))
        k, _ = last.cross.key_value(memory).chunk(2, dim=1)
        weights = attention_weights(q, k, batch.layout, batch.source_layout, self.shape.heads)
        return weights[0].mean(0)
