"""Rotary positions on a GPU, in one pass over the queries and keys in each direction."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.layout import Indices, RowMajor
from seqloom.kernels.cpu.rotation import factor_table, length_for
from seqloom.kernels.devices import Tensors, kept_on
from seqloom.kernels.gpu.fusion import Fused


def fused_rotation(qkv: Tensor, layout: RowMajor, heads: int) -> Tensors:
    """Return the turned queries and keys, and the values, each as (positions, width)."""
    length, head_size = length_for(np.array(layout.longest - 1)), qkv.shape[1] // (3 * heads)
    factors = kept_on(qkv.device, _factors_side_by_side, length, head_size)
    return _Rotated.apply(qkv, factors.index_select(0, kept_on(qkv.device, _times, layout)))


class _Rotated(torch.autograd.Function):
    """Takes each position's own factors."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, factors: Tensor) -> Tensors:
        ctx.save_for_backward(factors)
        return *_turn(qkv, factors), qkv.chunk(3, dim=1)[2]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_q: Tensor, d_k: Tensor, d_v: Tensor) -> tuple[Tensor, None]:
        # The compiler would join them with masked loads, which take longer than a copy.
        return torch.cat([*_turn_back(d_q, d_k, *ctx.saved_tensors), d_v], dim=1), None


@Fused
def _turn(qkv: Tensor, factors: Tensor) -> Tensors:
    return tuple(_turned(x, factors, 1) for x in qkv.chunk(3, dim=1)[:2])


@Fused
def _turn_back(d_q: Tensor, d_k: Tensor, factors: Tensor) -> Tensors:
    return _turned(d_q, factors, -1), _turned(d_k, factors, -1)


def _turned(x: Tensor, factors: Tensor, direction: int) -> Tensor:
    cosines, sines = factors[:, None].chunk(2, dim=2)  # (positions, 1, head size)
    heads = x.unflatten(1, (-1, cosines.shape[2]))
    neighbours = heads.unflatten(2, (-1, 2)).flip(3).flatten(2)
    return (heads * cosines + neighbours * sines * direction).flatten(1).to(x.dtype)


def _times(layout: RowMajor) -> Indices:
    return layout.times


def _factors_side_by_side(length: int, head_size: int) -> NDArray[np.float32]:
    return np.hstack(list(factor_table(length, head_size)))
