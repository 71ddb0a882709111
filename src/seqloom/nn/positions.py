"""Telling a Transformer where each token stands."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.layout import Indices, RowMajor
from seqloom.kernels.cpu.kernel import compiles
from seqloom.kernels.cpu.rotation import Rotated, Spread, factors_for, length_for, sinusoid_table
from seqloom.kernels.cpu.simd import VECTOR_WIDTH
from seqloom.kernels.devices import Tensors, kept_on, on_gpu, take, to_device
from seqloom.kernels.gpu.fusion import Fused
from seqloom.kernels.gpu.rotation import fused_rotation

_REACH_STEP = 64  # whole blocks of the compiled loops, and few different tables


def sinusoids(times: Indices, width: int, paired: bool = True) -> NDArray[np.float32]:
    """Encode the times as (positions, width), with sines in even columns and cosines in odd ones.

    If `paired`, as in the paper, each pair of columns has one frequency; otherwise each column.
    """
    return sinusoid_table(length_for(times), width, paired)[times]


def plus_sinusoids(x: Tensor, times: Indices, paired: bool) -> Tensor:
    """Add `sinusoids` to (positions, width)."""
    table = kept_on(x.device, sinusoid_table, length_for(times), x.shape[1], paired)
    return x + take(table, times)


def biases_by_distance(by_bucket: Tensor, longest: int, farthest: int, causal: bool) -> Tensor:
    """Spread T5's biases, as (buckets, heads), over all distances in sequences of that length."""
    reach = -(-longest // _REACH_STEP) * _REACH_STEP
    buckets = kept_on(by_bucket.device, _buckets, reach, len(by_bucket), farthest, causal)
    return by_bucket.detach()[buckets].T


def _buckets(reach: int, count: int, farthest: int, causal: bool) -> Indices:
    """Short distances have a bucket each, and longer ones share buckets that widen (Raffel et al.,
    2020). Unless attention is causal, half of the buckets are for later keys."""
    offsets = torch.arange(-reach, reach)
    count = count if causal else count // 2
    exact = count // 2
    distances = offsets.abs()
    widening = (distances.clamp(min=exact) / exact).log() / math.log(farthest / exact)
    far = (exact + (widening * (count - exact)).long()).clamp(max=count - 1)
    buckets = torch.where(distances < exact, distances, far)
    return (buckets if causal else buckets + count * (offsets > 0)).numpy()


def rotated(qkv: Tensor, times: Indices, heads: int) -> Tensor:
    """Turn the queries and keys in `qkv`, which is (positions, 3 x width), by their times.

    Each pair of a head's columns is a point in a plane that turns at its own frequency, so that
    the product of a query and a key depends on only their distance (Su et al., 2021).
    """
    head_size = qkv.shape[1] // (3 * heads)
    if compiles(qkv) and head_size % VECTOR_WIDTH == 0:
        return Rotated.apply(qkv, times, head_size, 1)
    return rotated_reference(qkv, times, heads)


def rotated_sequences(qkv: Tensor, layout: RowMajor, heads: int) -> Tensors:
    """Do the same for whole sequences. The queries, keys and values may come back apart."""
    if on_gpu(qkv) and Fused.has_compiler and qkv.requires_grad:  # only training repays compiling
        return fused_rotation(qkv, layout, heads)
    return (rotated(qkv, layout.times, heads),)


def spread(
    qkv: Tensor, places: Indices, times: Indices, heads: int, wavelengths: tuple[float, ...]
) -> Tensor:
    """Take those rows, turn them by their times, and give each query's head a key and a value.

    `qkv` may have fewer heads of keys and of values, each for a group of queries (Ainslie et al.,
    2023). The result is (places, 3 x heads x head size).
    """
    size = 2 * len(wavelengths)
    key_heads = (qkv.shape[1] // size - heads) // 2
    groups = heads + np.arange(heads) // (heads // key_heads)
    sources = np.concatenate([np.arange(heads), groups, groups + key_heads])
    if compiles(qkv):
        return Spread.apply(
            qkv, places, times, sources, factors_for(length_for(times), wavelengths)
        )
    by_head = take(qkv, places).unflatten(1, (-1, size))[:, to_device(sources, qkv.device)]
    q, k, v = by_head.chunk(3, dim=1)
    return torch.cat([*(turned(x, times, wavelengths) for x in (q, k)), v], dim=1).flatten(1)


def turned(x: Tensor, times: Indices, wavelengths: tuple[float, ...]) -> Tensor:
    """Turn (positions, heads, head size) in tensor operations."""
    factors = kept_on(x.device, factors_for, length_for(times), wavelengths)
    cosines, sines = (take(table, times)[:, None] for table in factors)
    swapped = x.unflatten(2, (-1, 2)).flip(3).flatten(2)
    return (x * cosines + swapped * sines).to(x.dtype)


def rotated_reference(qkv: Tensor, times: Indices, heads: int) -> Tensor:
    """Compute `rotated` in complex numbers, as the reference and for other devices and types."""
    exact = qkv.to(torch.promote_types(qkv.dtype, torch.float32))
    points = torch.view_as_complex(exact.unflatten(1, (3, heads, -1, 2)))
    turns = kept_on(qkv.device, _turns, length_for(times), points.shape[-1])
    return torch.view_as_real(points * take(turns, times)).flatten(1).to(qkv.dtype)


def _turns(length: int, pairs: int) -> NDArray[np.complex64]:
    """Tabulate the factors for a head's queries, keys and values, as (time, 3, 1, pairs)."""
    waves = sinusoid_table(length, 2 * pairs, True)
    turns = np.ones((length, 3, 1, pairs), np.complex64)
    turns[:, :2] = (waves[:, 1::2] + 1j * waves[:, ::2])[:, None, None]
    return turns
