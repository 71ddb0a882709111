"""The Transformer's encoder and decoder, over packed sequences, and decoding step by step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.layout import Ids, Indices, RowMajor
from seqloom.kernels.cpu.kernel import compiles
from seqloom.kernels.cpu.simd import VECTOR_WIDTH
from seqloom.nn.layers import Linear
from seqloom.nn.transformer_blocks import (
    BlockShape,
    CrossAttention,
    EncoderLayer,
    FeedForward,
    SelfAttention,
    through_layers,
)


class Encoder(nn.Module):
    """A stack of encoder layers, which ends in a norm if they begin with theirs."""

    def __init__(self, shape: BlockShape, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(EncoderLayer(shape) for _ in range(layers))
        self.norm = shape.norm(shape.pre_norm)

    def forward(self, x: Tensor, layout: RowMajor) -> Tensor:
        return self.norm(through_layers(self.layers, x, layout))


class DecoderLayer(nn.Module):
    """Attention to the target so far, attention to the source, and the feed-forward block."""

    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        self.self_attention = SelfAttention(shape)
        self.cross_attention = CrossAttention(shape)
        self.feed_forward = FeedForward(shape)

    def forward(self, y: Tensor, targets: RowMajor, memory: Tensor, sources: RowMajor) -> Tensor:
        y = self.self_attention(y, targets, causal=True)
        keys_values = self.cross_attention.key_value(memory)
        return self.feed_forward(self.cross_attention(y, keys_values, targets, sources))

    def attending(
        self, y: Tensor, targets: RowMajor, keys_values: Tensor, sources: RowMajor, heads: int
    ) -> tuple[Tensor, Tensor]:
        """Do the same, and also return how that many first heads attend to the source."""
        inputs = self.self_attention(y, targets, causal=True), keys_values, targets, sources
        output = self.feed_forward(self.cross_attention(*inputs))
        return output, self.cross_attention.weights(*inputs, heads=heads)

    def step(
        self,
        y: Tensor,
        cache: Tensor,
        places: Indices,
        memory: Tensor,
        targets: RowMajor,
        sources: RowMajor,
    ) -> Tensor:
        """Take one new position of each hypothesis. `memory` is the source's keys and values."""
        y = self.self_attention.step(y, cache, places)
        return self.feed_forward(self.cross_attention(y, memory, targets, sources))

    def for_search(self, y: Tensor) -> Any:
        """Return what takes `step` fastest. The compiled layer works on only one thread."""
        shape = self.feed_forward.shape
        has_whole_blocks = shape.width // shape.heads % VECTOR_WIDTH == 0
        is_plain = (
            shape.activation is F.relu
            and not (shape.attention_bias or shape.gated)
            and shape.attention_width == shape.width
            and isinstance(self.feed_forward.inner, Linear)  # and has no adapter
        )
        if not (compiles(y) and has_whole_blocks and is_plain and torch.get_num_threads() == 1):
            return self
        from seqloom.kernels.cpu.stacks.decoder_step import CompiledLayer  # slow to import

        return CompiledLayer(self.self_attention, self.cross_attention, self.feed_forward)


class Decoder(nn.Module):
    """A stack of decoder layers, which ends in a norm if they begin with theirs."""

    def __init__(self, shape: BlockShape, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecoderLayer(shape) for _ in range(layers))
        self.norm = shape.norm(shape.pre_norm)

    def forward(self, y: Tensor, targets: RowMajor, memory: Tensor, sources: RowMajor) -> Tensor:
        return self.norm(through_layers(self.layers, y, targets, memory, sources))


class CachedDecoder:
    """Decodes a token at a time, as a `DecoderStep`.

    Keys and values are not reordered at each step. Each hypothesis lists the places of its own,
    most of which it shares with others. A place that none lists any more is used again.
    """

    def __init__(
        self,
        embed: Callable[[Ids, Indices], Tensor],
        decoder: Decoder,
        memory: Tensor,
        sources: RowMajor,
    ) -> None:
        """`embed` takes tokens and their places in their sequences."""
        self.embed = embed
        self.norm = decoder.norm
        self.sources = sources
        layers: list[Any] = list(decoder.layers)
        self.layers = [layer.for_search(memory) for layer in layers]
        self.memories = [layer.cross_attention.key_value(memory) for layer in layers]
        self.caches = [memory.new_empty(0, own.shape[1]) for own in self.memories]
        """Each layer's keys and values of self-attention, as (places, 2 x width)."""
        self.places = np.empty((len(sources.lengths), 0), np.int64)
        """Each hypothesis's places in the caches, as (hypotheses, length)."""

    def __call__(self, tokens: Ids, parents: Indices, owners: Indices) -> Tensor:
        y = self.embed(tokens, np.full(len(tokens), self.places.shape[1]))
        earlier = self.places[parents]
        self.places = np.column_stack([earlier, self._free_places(earlier)])
        by_sentence = RowMajor(np.bincount(owners, minlength=len(self.sources.lengths)))
        for layer, cache, memory in zip(self.layers, self.caches, self.memories, strict=True):
            y = layer.step(y, cache, self.places, memory, by_sentence, self.sources)
        return self.norm(y)

    def _free_places(self, taken: Indices) -> Indices:
        """Find a place for each row of `taken` that no row lists. The caches grow if need be."""
        size = len(self.caches[0])
        is_free = np.ones(size + len(taken), dtype=bool)
        is_free[taken] = False
        places = np.flatnonzero(is_free)[: len(taken)]
        if places[-1] >= size:
            for layer, cache in enumerate(self.caches):
                self.caches[layer] = F.pad(cache, (0, 0, 0, size // 8 + len(taken)))
        return places
