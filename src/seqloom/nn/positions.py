"""Telling a Transformer where each token stands."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.arrays import Indices
from seqloom.nn.devices import on_gpu
from seqloom.nn.fusion import Fused
from seqloom.nn.indexing import take, to_device
from seqloom.nn.jit import jit
from seqloom.nn.kernel import compiles, each_block
from seqloom.nn.simd import VECTOR_WIDTH, swap_neighbours


def sinusoids(times: Indices, width: int, paired: bool = True) -> NDArray[np.float32]:
    """Encode the times as (positions, width), with sines in even columns and cosines in odd ones.

    If `paired`, as in the paper, each pair of columns has one frequency; otherwise each column.
    """
    return _sinusoid_table(_length_for(times), width, paired)[times]


def plus_sinusoids(x: Tensor, times: Indices, paired: bool) -> Tensor:
    """Add `sinusoids` to (positions, width)."""
    table = _kept_on(x.device, _sinusoid_table, _length_for(times), x.shape[1], paired)
    return x + take(table, times)


def rotated(qkv: Tensor, times: Indices, heads: int) -> Tensor:
    """Turn the queries and keys in `qkv`, which is (positions, 3 x width), by their times.

    Each pair of a head's columns is a point in a plane that turns at its own frequency, so that
    the product of a query and a key depends on only their distance (Su et al., 2021).
    """
    head_size = qkv.shape[1] // (3 * heads)
    if compiles(qkv) and head_size % VECTOR_WIDTH == 0:
        return _Rotated.apply(qkv, partial(_turn_on_cpu, times, head_size), 1)
    if on_gpu(qkv) and Fused.has_compiler and qkv.requires_grad:  # only training repays compiling
        sent = to_device(times[:, None], qkv.device)
        return _Rotated.apply(qkv, partial(_turn_on_gpu, sent, _length_for(times), head_size), 1)
    return rotated_reference(qkv, times, heads)


def rotated_reference(qkv: Tensor, times: Indices, heads: int) -> Tensor:
    """Compute `rotated` in complex numbers, as the reference and for other devices and types."""
    exact = qkv.to(torch.promote_types(qkv.dtype, torch.float32))
    points = torch.view_as_complex(exact.unflatten(1, (3, heads, -1, 2)))
    turns = _kept_on(qkv.device, _turns, _length_for(times), points.shape[-1])
    return torch.view_as_real(points * take(turns, times)).flatten(1).to(qkv.dtype)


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
    factors = _kept_on(qkv.device, _factors_side_by_side, length, head_size, direction)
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


@jit(_nrt=False)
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
    return _factors(_length_for(times), head_size)


@lru_cache(maxsize=8)
def _factors(length: int, head_size: int) -> NDArray[np.float32]:
    waves = _sinusoid_table(length, head_size, True)
    factors = np.stack([waves[:, 1::2], waves[:, ::2]]).repeat(2, axis=2)
    factors[1, :, ::2] *= -1
    return factors


def _factors_side_by_side(length: int, head_size: int, direction: int) -> NDArray[np.float32]:
    cosines, sines = _factors(length, head_size)
    return np.hstack([cosines, direction * sines])


def _length_for(times: Indices) -> int:
    """Round the length up, so that few tables serve all batches."""
    return (int(times.max()) // 256 + 1) * 256


@lru_cache(maxsize=32)
def _kept_on(device: torch.device, tabulate: Callable[..., Any], *sizes: int) -> Tensor:
    """Keep a table on its device. A batch's rows of it would be megabytes to send each time."""
    return torch.from_numpy(tabulate(*sizes)).to(device)


def _turns(length: int, pairs: int) -> NDArray[np.complex64]:
    """Tabulate the factors for a head's queries, keys and values, as (time, 3, 1, pairs)."""
    waves = _sinusoid_table(length, 2 * pairs, True)
    turns = np.ones((length, 3, 1, pairs), np.complex64)
    turns[:, :2] = (waves[:, 1::2] + 1j * waves[:, ::2])[:, None, None]
    return turns


@lru_cache(maxsize=8)
def _sinusoid_table(length: int, width: int, paired: bool) -> NDArray[np.float32]:
    columns = np.arange(width)
    exponents = 2 * (columns // 2 if paired else columns) / width
    angles = np.arange(length)[:, None] / 10000**exponents
    return np.where(columns % 2, np.cos(angles), np.sin(angles)).astype(np.float32)
