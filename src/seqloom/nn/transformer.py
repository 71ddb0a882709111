"""The Transformer's encoder and decoder, over packed sequences, and decoding step by step."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.layout import Ids, Indices, RowMajor
from seqloom.kernels.cpu.beams import next_places
from seqloom.kernels.cpu.kernel import compiles
from seqloom.kernels.cpu.products import frozen_precision, made_once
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

if TYPE_CHECKING:
    from seqloom.kernels.cpu.stacks.relu_layers import CompiledLayers

_FEWEST_NEW_PLACES = 64


class Encoder(nn.Module):
    """A stack of encoder layers, which ends in a norm if they begin with theirs."""

    def __init__(self, shape: BlockShape, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(EncoderLayer(shape) for _ in range(layers))
        self.norm = shape.norm(shape.pre_norm)

    def forward(self, x: Tensor, layout: RowMajor) -> Tensor:
        if compiled := compiled_layers(self, x, causal=False):
            return compiled(x, layout)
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


class Decoder(nn.Module):
    """A stack of decoder layers, which ends in a norm if they begin with theirs."""

    def __init__(self, shape: BlockShape, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecoderLayer(shape) for _ in range(layers))
        self.norm = shape.norm(shape.pre_norm)

    def forward(self, y: Tensor, targets: RowMajor, memory: Tensor, sources: RowMajor) -> Tensor:
        if compiled := compiled_layers(self, y, causal=True):
            return compiled(y, targets, self.memories(memory), sources)
        return self.norm(through_layers(self.layers, y, targets, memory, sources))

    def step(
        self,
        y: Tensor,
        caches: Tensor,
        places: Indices,
        memories: Tensor,
        targets: RowMajor,
        sources: RowMajor,
    ) -> Tensor:
        """Take one new position of each hypothesis.

        `caches` has the targets' keys and values, and `memories` those of the sources. Both are
        (layers, places, 2 x width).
        """
        layers: list[Any] = list(self.layers)
        for layer, cache, memory in zip(layers, caches, memories, strict=True):
            y = layer.self_attention.step(y, cache, places)
            y = layer.feed_forward(layer.cross_attention(y, memory, targets, sources))
        return self.norm(y)

    def memories(self, memory: Tensor) -> Tensor:
        """Make each layer's keys and values of the sources, as (layers, places, 2 x width)."""
        layers: list[Any] = list(self.layers)
        width = len(layers[0].cross_attention.key_value.weight)
        memories = memory.new_empty(len(layers), len(memory), width)
        for own, layer in zip(memories, layers, strict=True):
            own.copy_(layer.cross_attention.key_value(memory))
        return memories


def compiled_layers(stack: Any, x: Tensor, causal: bool) -> "CompiledLayers | None":
    """Return a stack's `layers` and last `norm` as one compiled call, where that can serve."""
    precision = frozen_precision()
    if not precision or stack.training or not compiles(x) or torch.get_num_threads() > 1:
        return None

    def make() -> "CompiledLayers | None":
        block = stack.layers[0].feed_forward
        shape = block.shape
        fits = (
            shape.width // shape.heads % VECTOR_WIDTH == 0
            and shape.attention_width == shape.width
            and shape.activation is F.relu
            and not shape.gated
            and isinstance(block.inner, Linear)  # and has no adapter
        )
        if not fits:
            return None
        from seqloom.kernels.cpu.stacks.relu_layers import CompiledLayers  # slow to import

        return CompiledLayers(stack, causal, precision)

    return made_once(stack, make)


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
        self.sources = sources
        self.step = (compiled_layers(decoder, memory, causal=True) or decoder).step
        self.memories = decoder.memories(memory)
        self.caches = self.memories[:, :0]
        self.places = np.empty((len(sources.lengths), 0), np.int64)
        """Each hypothesis's places in the caches, as (hypotheses, length)."""

    def __call__(self, tokens: Ids, parents: Indices, owners: Indices) -> Tensor:
        y = self.embed(tokens, np.full(len(tokens), self.places.shape[1]))
        size = self.caches.shape[1]
        self.places = next_places(self.places, parents, size)
        if self.places[-1, -1] >= size:
            more = max(size // 8 + len(tokens), _FEWEST_NEW_PLACES)
            self.caches = F.pad(self.caches, (0, 0, 0, more))
        by_sentence = RowMajor(np.bincount(owners, minlength=len(self.sources.lengths)))
        return self.step(y, self.caches, self.places, self.memories, by_sentence, self.sources)
