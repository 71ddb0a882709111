"""Rotary positions in one pass over the queries and keys, and the tables of their waves."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.layout import Indices
from seqloom.kernels.cpu.kernel import compiles
from seqloom.kernels.cpu.rotation import factor_table, length_for, rotate, rotation_factors
from seqloom.kernels.cpu.simd import VECTOR_WIDTH
from seqloom.kernels.devices import on_gpu, to_device
from seqloom.kernels.gpu.fusion import Fused


def rotated_in_one_pass(qkv: Tensor, times: Indices, heads: int) -> Tensor | None:
    """Turn the queries and keys, if there is a kernel for such a tensor."""
    head_size = qkv.shape[1] // (3 * heads)
    if compiles(qkv) and head_size % VECTOR_WIDTH == 0:
        return _Rotated.apply(qkv, partial(_turn_on_cpu, times, head_size), 1)
    if on_gpu(qkv) and Fused.has_compiler and qkv.requires_grad:  # only training repays compiling
        sent = to_device(times[:, None], qkv.device)
        return _Rotated.apply(qkv, partial(_turn_on_gpu, sent, length_for(times), head_size), 1)
    return None


class _Rotated(torch.autograd.Function):
    """Turns in a direction, 1 or -1. The gradient is turned back."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, turn: Callable[..., Tensor], direction: int) -> Tensor:
        ctx.way_back = turn, -direction
        return turn(qkv.contiguous(), direction)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotated.apply(gradient, *ctx.way_back), None, None


def _turn_on_gpu(times: Tensor, length: int, head_size: int, qkv: Tensor, direction: int) -> Tensor:
    """Pass over `qkv` once. In 16 bits, the reference would move five times as many bytes."""
    factors = kept_on(qkv.device, _factors_side_by_side, length, head_size, direction)
    return _fused_rotation(qkv, times, factors)[0]


@Fused
def _fused_rotation(qkv: Tensor, times: Tensor, factors: Tensor) -> tuple[Tensor]:
    cosines, sines = factors[times].chunk(2, dim=2)  # (positions, 1, head size)
    heads = qkv.unflatten(1, (-1, cosines.shape[2]))
    neighbours = heads.unflatten(2, (-1, 2)).flip(3).flatten(2)
    turned = (heads * cosines + neighbours * sines).flatten(1).to(qkv.dtype)
    is_value = torch.arange(qkv.shape[1], device=qkv.device) >= qkv.shape[1] // 3 * 2
    return (torch.where(is_value, qkv, turned),)


def _turn_on_cpu(times: Indices, head_size: int, qkv: Tensor, direction: int) -> Tensor:
    out = qkv.new_empty(qkv.shape)
    factors = rotation_factors(times, head_size)
    rotate(out.numpy(), qkv.numpy(force=True), times, factors, float(direction))
    return out


def _factors_side_by_side(length: int, head_size: int, direction: int) -> NDArray[np.float32]:
    cosines, sines = factor_table(length, head_size)
    return np.hstack([cosines, direction * sines])


@lru_cache(maxsize=32)
def kept_on(device: torch.device, tabulate: Callable[..., Any], *sizes: int) -> Tensor:
    """Keep a table on its device. A batch's rows of it would be megabytes to send each time."""
    return torch.from_numpy(tabulate(*sizes)).to(device)
