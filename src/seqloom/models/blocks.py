"""The Transformer's blocks, for translation and for BERT. All work on unpadded rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.arrays import Ints
from seqloom.data.layout import RowMajor
from seqloom.models.parts import linear
from seqloom.models.positions import rotated
from seqloom.nn.attention import attend, attend_at
from seqloom.nn.dropout import dropout


@dataclass(frozen=True)
class BlockShape:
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

    def norm(self, wanted: bool = True) -> nn.Module:
        return nn.LayerNorm(self.width, self.epsilon) if wanted else nn.Identity()


class Sublayer(nn.Module):
    """A residual branch that ends in `out`, with the norm before it or after the sum."""

    def __init__(self, shape: BlockShape, inner: int, bias: bool) -> None:
        super().__init__()
        self.shape, self.norm, self.out = shape, shape.norm(), linear(inner, shape.width, bias)

    def enter(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.shape.pre_norm else x

    def leave(self, x: Tensor, branch: Tensor) -> Tensor:
        x = x + dropout(self.out(branch), self.shape.dropout, self.training)
        return x if self.shape.pre_norm else self.norm(x)


class Attention(Sublayer):
    def __init__(self, shape: BlockShape) -> None:
        super().__init__(shape, shape.width, shape.attention_bias)

    def mix(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        queries: RowMajor,
        keys: RowMajor,
        causal: bool = False,
    ) -> Tensor:
        rate = self.shape.attention_dropout if self.training else 0.0
        return attend(q, k, v, queries, keys, self.shape.heads, causal, rate)


class SelfAttention(Attention):
    def __init__(self, shape: BlockShape) -> None:
        super().__init__(shape)
        self.qkv = linear(shape.width, 3 * shape.width, shape.attention_bias)

    def forward(self, x: Tensor, layout: RowMajor, causal: bool = False) -> Tensor:
        q, k, v = self._project(x, layout.times).chunk(3, dim=1)
        return self.leave(x, self.mix(q, k, v, layout, layout, causal))

    def step(self, x: Tensor, cache: Tensor, places: Ints) -> Tensor:
        """One new position a row, whose key and value go in the last rows of the cache.

        `places` lists where in the cache each row's positions are, the new one included.
        """
        qkv = self._project(x, np.full(len(x), places.shape[1] - 1))
        q, cache[-len(x) :] = qkv.tensor_split([self.shape.width], dim=1)
        k, v = cache.chunk(2, dim=1)
        return self.leave(x, attend_at(q, k, v, places, self.shape.heads))

    def _project(self, x: Tensor, times: Ints) -> Tensor:
        qkv = self.qkv(self.enter(x))
        return rotated(qkv, times, self.shape.heads) if self.shape.rotary else qkv


class CrossAttention(Attention):
    def __init__(self, shape: BlockShape) -> None:
        super().__init__(shape)
        self.query = linear(shape.width, shape.width, shape.attention_bias)
        self.key_value = linear(shape.width, 2 * shape.width, shape.attention_bias)

    def forward(self, x: Tensor, keys_values: Tensor, queries: RowMajor, keys: RowMajor) -> Tensor:
        """`keys_values` is what `key_value` makes of the memory."""
        k, v = keys_values.chunk(2, dim=1)
        return self.leave(x, self.mix(self.query(self.enter(x)), k, v, queries, keys))


class FeedForward(Sublayer):
    def __init__(self, shape: BlockShape) -> None:
        super().__init__(shape, shape.ffn, bias=True)
        self.inner = linear(shape.width, shape.ffn)

    def forward(self, x: Tensor) -> Tensor:
        return self.leave(x, self.shape.activation(self.inner(self.enter(x))))
