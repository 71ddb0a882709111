"""The Transformer's blocks, which several families use.

All work on (positions, width): sequences that lie one after another, without padding.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.layout import Indices, RowMajor
from seqloom.kernels.cpu.dropout import dropout
from seqloom.kernels.cpu.gating import swiglu
from seqloom.kernels.cpu.linear import linear
from seqloom.kernels.devices import to_device
from seqloom.kernels.gpu.stacks import replayed_layers
from seqloom.nn.attention import attend, attend_at, attention_weights
from seqloom.nn.layers import LayerNorm, Linear, RMSNorm
from seqloom.nn.positions import biases_by_distance, rotated, rotated_sequences
from seqloom.settings.recipe import AttentionModelSettings


@dataclass(frozen=True)
class BlockShape:
    """The sizes and the choices that all the blocks of a model share."""

    width: int
    heads: int
    ffn: int
    dropout: float
    attention_dropout: float
    pre_norm: bool
    rotary: bool = False
    attention_bias: bool = False
    activation: Callable[[Tensor], Tensor] = F.relu
    epsilon: float = 1e-5
    rms: bool = False
    """Normalise by the root mean square alone, and have no biases in the feed-forward block."""
    gated: bool = False
    """Multiply the activation by a second projection (Shazeer, 2020)."""
    head_size: int = 0
    """Above 0, the heads together need not be as wide as the model."""
    buckets: int = 0
    farthest: int = 0
    """T5's fixed biases of self-attention: their buckets, and the distance that they cover."""

    @property
    def attention_width(self) -> int:
        return self.heads * self.head_size or self.width

    @classmethod
    def of(cls, settings: AttentionModelSettings, **choices: Any) -> Self:
        """Take the sizes from the settings, and the rest from the arguments."""
        return cls(
            width=settings.width,
            heads=settings.heads,
            ffn=settings.ffn,
            dropout=settings.dropout,
            attention_dropout=settings.attention_dropout_rate,
            **choices,
        )

    def norm(self, wanted: bool = True) -> nn.Module:
        """Make a layer normalisation or, if none is wanted, the identity."""
        kind = RMSNorm if self.rms else LayerNorm
        return kind(self.width, self.epsilon) if wanted else nn.Identity()


class Sublayer(nn.Module):
    """A residual branch that ends in `out`, with the norm before it or after the sum."""

    def __init__(self, shape: BlockShape, branch_width: int, bias: bool) -> None:
        super().__init__()
        self.shape = shape
        self.norm = shape.norm()
        self.out = Linear(branch_width, shape.width, bias)

    def branch_input(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.shape.pre_norm else x

    def add_branch(self, x: Tensor, branch: Tensor) -> Tensor:
        x = dropout(self.out(branch), self.shape.dropout, self.training, plus=x)
        return x if self.shape.pre_norm else self.norm(x)


def start_as_identity(model: nn.Module) -> None:
    """Zero the end of every residual branch, so that each pre-norm layer starts as the identity."""
    for module in model.modules():
        if isinstance(module, Sublayer) and module.shape.pre_norm:
            nn.init.zeros_(module.out.weight)


class Attention(Sublayer):
    """Multi-head attention. A subclass makes the queries, keys and values."""

    def __init__(self, shape: BlockShape) -> None:
        super().__init__(shape, shape.attention_width, shape.attention_bias)

    def attend(
        self,
        inputs: Sequence[Tensor],
        queries: RowMajor,
        keys: RowMajor,
        causal: bool = False,
        biases: Tensor | None = None,
    ) -> Tensor:
        rate = self.shape.attention_dropout if self.training else 0.0
        return attend(inputs, queries, keys, self.shape.heads, causal, rate, biases=biases)


class SelfAttention(Attention):
    """Attention of each sequence to itself."""

    def __init__(self, shape: BlockShape) -> None:
        super().__init__(shape)
        self.qkv = Linear(shape.width, 3 * shape.attention_width, shape.attention_bias)
        if shape.buckets:
            self.by_bucket = nn.Parameter(torch.zeros(shape.buckets, shape.heads), False)

    def biases(self, longest: int, causal: bool = True) -> Tensor | None:
        if not self.shape.buckets:
            return None
        return biases_by_distance(self.by_bucket, longest, self.shape.farthest, causal)

    def projected(self, x: Tensor) -> Tensor:
        return self.qkv(self.branch_input(x))

    def forward(self, x: Tensor, layout: RowMajor, causal: bool = False) -> Tensor:
        qkv = self.projected(x)
        inputs = rotated_sequences(qkv, layout, self.shape.heads) if self.shape.rotary else (qkv,)
        biases = self.biases(layout.longest, causal)
        return self.add_branch(x, self.attend(inputs, layout, layout, causal, biases))

    def step(self, x: Tensor, cache: Tensor, places: Indices) -> Tensor:
        """Attend from one new position in each row of `x`, which is (rows, width).

        `cache` is (places, 2 x width). `places` is (rows, length), and lists where each row's keys
        and values lie in it. The new ones are written to the last of them.
        """
        qkv = self.projected(x)
        if self.shape.rotary:
            qkv = rotated(qkv, np.full(len(x), places.shape[1] - 1), self.shape.heads)
        q, keys_values = qkv.tensor_split([self.shape.attention_width], dim=1)
        cache.index_copy_(0, to_device(places[:, -1], x.device), keys_values.to(cache.dtype))
        k, v = cache.chunk(2, dim=1)
        biases = self.biases(places.shape[1])
        return self.add_branch(x, attend_at(q, k, v, places, self.shape.heads, biases))


class CrossAttention(Attention):
    """Attention of each target sequence to the encoder's output for its source."""

    def __init__(self, shape: BlockShape) -> None:
        super().__init__(shape)
        self.query = Linear(shape.width, shape.attention_width, shape.attention_bias)
        self.key_value = Linear(shape.width, 2 * shape.attention_width, shape.attention_bias)

    def forward(self, x: Tensor, keys_values: Tensor, queries: RowMajor, keys: RowMajor) -> Tensor:
        """`keys_values` is what `key_value` makes of the memory: (source positions, 2 x width)."""
        q = self.query(self.branch_input(x))
        return self.add_branch(x, self.attend([q, keys_values], queries, keys))

    def weights(
        self, x: Tensor, keys_values: Tensor, queries: RowMajor, keys: RowMajor, heads: int
    ) -> Tensor:
        """Return the attention of that many first heads, as (sequences, heads, queries, keys)."""
        size = self.shape.attention_width // self.shape.heads * heads
        bias = None if self.query.bias is None else self.query.bias[:size]
        q = linear(self.branch_input(x), self.query.weight[:size], bias)
        return attention_weights(q, keys_values[:, :size], queries, keys, heads)


class FeedForward(Sublayer):
    """Two linear layers with an activation between them, at each position on its own."""

    def __init__(self, shape: BlockShape) -> None:
        super().__init__(shape, shape.ffn, bias=not shape.rms)
        self.inner = Linear(shape.width, shape.ffn * (1 + shape.gated), bias=not shape.rms)

    def forward(self, x: Tensor) -> Tensor:
        activation = self.shape.activation
        if self.shape.gated and activation is F.silu:
            return self.add_branch(x, swiglu(self.inner(self.branch_input(x))))
        if self.shape.gated:
            gate, values = self.inner(self.branch_input(x)).chunk(2, dim=1)
            return self.add_branch(x, activation(gate) * values)
        if activation is F.relu:  # the product applies it, before it writes its result
            return self.add_branch(x, self.inner(self.branch_input(x), rectify=True))
        return self.add_branch(x, activation(self.inner(self.branch_input(x))))


class EncoderLayer(nn.Module):
    """Self-attention that sees the whole sequence, and then the feed-forward block."""

    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        self.attention = SelfAttention(shape)
        self.feed_forward = FeedForward(shape)

    def forward(self, x: Tensor, layout: RowMajor) -> Tensor:
        return self.feed_forward(self.attention(x, layout))


def through_layers(layers: Iterable[nn.Module], x: Tensor, layout: RowMajor, *more: Any) -> Tensor:
    """Give each layer the output of the one before, its layout, and any other such pairs."""
    layers = list(layers)
    if (y := replayed_layers(layers, x, layout, *more)) is not None:
        return y
    for layer in layers:
        x = layer(x, layout, *more)
    return x
