"""Rotary positions on the CPU, and the tables of sines and cosines that all positions use."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.layout import Indices
from seqloom.kernels.cpu.kernel import each_block
from seqloom.kernels.cpu.simd import swap_neighbours
from seqloom.kernels.numba_internals import jit


class Rotated(torch.autograd.Function):
    """Turns in a direction, 1 or -1. The gradient is turned back."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, times: Indices, head_size: int, direction: int) -> Tensor:
        ctx.way_back = times, head_size, -direction
        out, factors = qkv.new_empty(qkv.shape), rotation_factors(times, head_size)
        rotate(out.numpy(), qkv.contiguous().numpy(force=True), times, factors, float(direction))
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return Rotated.apply(gradient, *ctx.way_back), None, None, None


@jit(counts_references=False)
def rotate(out: Any, qkv: Any, times: Any, factors: Any, direction: float) -> None:
    """Write `rotated` to `out`, which may be `qkv`."""
    head_size = factors.shape[2]
    values_start = qkv.shape[1] // 3 * 2
    for r in range(len(qkv)):
        cosines, sines = factors[0, times[r]], factors[1, times[r]]
        for start in range(0, values_start, head_size):
            head, turned = qkv[r, start:], out[r, start:]
            for u in each_block(cosines):
                turned[u] = head[u] * cosines[u] + swap_neighbours(head[u]) * (sines[u] * direction)
        values, copied = qkv[r, values_start:], out[r, values_start:]
        for u in each_block(values):
            copied[u] = values[u]


def rotation_factors(times: Indices, head_size: int) -> NDArray[np.float32]:
    """Tabulate what multiplies each column, and what its neighbour, as (2, time, head size)."""
    return factor_table(length_for(times), head_size)


@lru_cache(maxsize=8)
def factor_table(length: int, head_size: int) -> NDArray[np.float32]:
    waves = sinusoid_table(length, head_size, True)
    factors = np.stack([waves[:, 1::2], waves[:, ::2]]).repeat(2, axis=2)
    factors[1, :, ::2] *= -1
    return factors


def length_for(times: Indices) -> int:
    """Round the length up, so that few tables serve all batches."""
    return (int(times.max()) // 256 + 1) * 256


@lru_cache(maxsize=8)
def sinusoid_table(length: int, width: int, paired: bool) -> NDArray[np.float32]:
    columns = np.arange(width)
    exponents = 2 * (columns // 2 if paired else columns) / width
    angles = np.arange(length)[:, None] / 10000**exponents
    return np.where(columns % 2, np.cos(angles), np.sin(angles)).astype(np.float32)
