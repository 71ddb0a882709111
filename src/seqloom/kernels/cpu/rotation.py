"""Rotary positions on the CPU, and the tables of sines and cosines that all positions use."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.layout import Indices
from seqloom.kernels.cpu.kernel import each_block, helper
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


@helper
def turn(out: Any, head: Any, cosines: Any, sines: Any, direction: float) -> None:
    for u in each_block(cosines):
        out[u] = head[u] * cosines[u] + swap_neighbours(head[u]) * (sines[u] * direction)


@jit(counts_references=False)
def rotate(out: Any, qkv: Any, times: Any, factors: Any, direction: float) -> None:
    """Write `rotated` to `out`, which may be `qkv`."""
    head_size = factors.shape[2]
    values_start = qkv.shape[1] // 3 * 2
    for r in range(len(qkv)):
        cosines, sines = factors[0, times[r]], factors[1, times[r]]
        for start in range(0, values_start, head_size):
            turn(out[r, start:], qkv[r, start:], cosines, sines, direction)
        values, copied = qkv[r, values_start:], out[r, values_start:]
        for u in each_block(values):
            copied[u] = values[u]


class Spread(torch.autograd.Function):
    """Computes `nn.positions.spread`."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, places: Indices, *rest: Any) -> Tensor:
        ctx.shape, ctx.way = qkv.shape, (places, *rest)
        _, sources, factors = rest
        out = qkv.new_empty(len(places), len(sources) * factors.shape[2])
        _spread(out.numpy(), qkv.contiguous().numpy(force=True), *ctx.way, False)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_qkv = d_out.new_zeros(ctx.shape)
        _spread(d_out.contiguous().numpy(force=True), d_qkv.numpy(), *ctx.way, True)
        return d_qkv, None, None, None, None


@jit(counts_references=False)
def _spread(
    wide: Any, qkv: Any, places: Any, times: Any, sources: Any, factors: Any, backwards: bool
) -> None:
    size = factors.shape[2]
    for r in range(len(wide)):
        for head, source in enumerate(sources):
            time = times[r] if 3 * head < 2 * len(sources) else 0  # a value is not turned
            cosines, sines = factors[0, time], factors[1, time]
            copy = wide[r, head * size : (head + 1) * size]
            own = qkv[places[r], source * size : (source + 1) * size]
            if backwards:
                for u in each_block(own):
                    own[u] += copy[u] * cosines[u] - swap_neighbours(copy[u]) * sines[u]
            else:
                turn(copy, own, cosines, sines, 1.0)


def rotation_factors(times: Indices, head_size: int) -> NDArray[np.float32]:
    """Tabulate what multiplies each column, and what its neighbour, as (2, time, head size)."""
    return factor_table(length_for(times), head_size)


@lru_cache(maxsize=8)
def factor_table(length: int, head_size: int) -> NDArray[np.float32]:
    return factors_for(length, wavelengths_of(head_size))


def wavelengths_of(head_size: int, base: float = 10000) -> tuple[float, ...]:
    """Give each pair of a head's columns the tokens over which it turns by a radian."""
    return tuple((base ** (np.arange(0, head_size, 2) / head_size)).tolist())


@lru_cache(maxsize=8)
def factors_for(length: int, wavelengths: tuple[float, ...]) -> NDArray[np.float32]:
    angles = np.arange(length)[:, None] / np.array(wavelengths)
    factors = np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32).repeat(2, axis=2)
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
