"""The compiled loops of `attention`, which work on one sequence and head at a time.

`forward` and `backward` need a head's width to be a multiple of the block size.
"""

from typing import Any

import numba
import numpy as np

from seqloom.nn.kernel import each_block, exp, helper, highest, larger, total
from seqloom.nn.product import add_product
from seqloom.nn.simd import VECTOR_WIDTH, lane_sum

# Signatures are given so that every mix of contiguous and sliced inputs shares one compilation.
_MATRIX, _FLAT, _SHAPE = "f4[:, :], ", "f4[::1], ", "i8[::1], i8[::1], i8"


@helper
def _padded(length: int) -> int:
    return -(-length // VECTOR_WIDTH) * VECTOR_WIDTH


@helper
def _extent(q_offsets: Any, k_offsets: Any, sequence: int) -> tuple[slice, slice, int, int]:
    """Where a sequence's queries and keys lie, and how many there are of each."""
    asking = slice(q_offsets[sequence], q_offsets[sequence + 1])
    asked = slice(k_offsets[sequence], k_offsets[sequence + 1])
    return asking, asked, asking.stop - asking.start, asked.stop - asked.start


@helper
def _ramp(longest: int) -> Any:
    """Any run of ones and then zeros is a slice of this."""
    ramp = np.zeros(2 * longest, np.float32)
    ramp[:longest] = 1
    return ramp


@helper
def _zeros(spare: Any, rows: int, columns: int) -> Any:
    """A matrix at the start of `spare`, with its rows filled up to whole blocks."""
    flat = spare[: rows * _padded(columns)]
    for u in each_block(flat):
        flat[u] = 0.0
    return flat.reshape(rows, _padded(columns))


@helper
def _transposed(spare: Any, x: Any) -> Any:
    rows, width = x.shape
    out = _zeros(spare, width, rows)
    for row in range(rows):
        for column in range(width):
            out[column, row] = x[row, column]
    return out


@helper
def _softmax_row(p: Any, r: int, visible: Any, scale: float) -> None:
    peak: Any = -1e30
    mass: Any = 0.0
    for u in each_block(p):
        p[r, u] = p[r, u] * scale + (visible[u] - 1) * 1e30
        peak = larger(p[r, u], peak)
    peak = highest(peak)
    for u in each_block(p):
        p[r, u] = exp(p[r, u] - peak) * visible[u]
        mass = mass + p[r, u]
    share = 1 / total(mass)
    for u in each_block(p):
        p[r, u] *= share


@helper
def _times(spare: Any, matrix: Any, factors: Any) -> Any:
    flat = matrix.reshape(-1)
    for u in each_block(flat):
        spare[u] = flat[u] * factors[u]
    return spare[: len(flat)].reshape(matrix.shape)


@numba.njit(f"void({_MATRIX * 4}{_FLAT * 2}{_SHAPE}, b1, b1)", nogil=True, cache=True)
def forward(
    out: Any,
    q: Any,
    k: Any,
    v: Any,
    weights: Any,
    kept: Any,
    q_offsets: Any,
    k_offsets: Any,
    heads: int,
    causal: bool,
    keep_all: bool,
) -> None:
    size, longest = q.shape[1] // heads, _padded(np.diff(k_offsets).max())
    spare, ramp = np.empty(size * longest, np.float32), _ramp(longest)
    dropped = np.empty(np.diff(q_offsets).max() * longest if len(kept) else 0, np.float32)
    scale, at = size**-0.5, 0
    for sequence in range(len(q_offsets) - 1):
        asking, asked, rows, columns = _extent(q_offsets, k_offsets, sequence)
        for head in range(heads if rows else 0):
            own, p = slice(head * size, (head + 1) * size), _zeros(weights[at:], rows, columns)
            add_product(p, q[asking, own], _transposed(spare, k[asked, own]))
            for r in range(rows):
                _softmax_row(p, r, ramp[longest - (r + 1 if causal else columns) :], scale)
            used = _times(dropped, p, kept[at:]) if len(kept) else p
            add_product(out[asking, own], used, v[asked, own])
            at += p.size * keep_all


@numba.njit(f"void({_MATRIX * 7}{_FLAT * 2}{_SHAPE})", nogil=True, cache=True)
def backward(
    d_q: Any,
    d_k: Any,
    d_v: Any,
    d_out: Any,
    q: Any,
    k: Any,
    v: Any,
    weights: Any,
    kept: Any,
    q_offsets: Any,
    k_offsets: Any,
    heads: int,
) -> None:
    size, longest = q.shape[1] // heads, _padded(np.diff(k_offsets).max())
    spare = np.empty(size * longest, np.float32)
    work = np.empty(np.diff(q_offsets).max() * longest, np.float32)
    dropped = np.empty_like(work)
    scale, at = size**-0.5, 0
    for sequence in range(len(q_offsets) - 1):
        asking, asked, rows, columns = _extent(q_offsets, k_offsets, sequence)
        for head in range(heads if rows else 0):
            own, d = slice(head * size, (head + 1) * size), _zeros(work, rows, columns)
            p = weights[at : at + d.size].reshape(d.shape)
            used = _times(dropped, p, kept[at:]) if len(kept) else p
            add_product(d_v[asked, own], used[:, :columns].T, d_out[asking, own])
            add_product(d, d_out[asking, own], _transposed(spare, v[asked, own]))
            for r in range(rows):
                mean: Any = 0.0
                for u in each_block(d):
                    d[r, u] *= used[r, u]
                    mean = mean + d[r, u]
                mean = total(mean)
                for u in each_block(d):
                    d[r, u] = (d[r, u] - p[r, u] * mean) * scale
            add_product(d_q[asking, own], d, k[asked, own])
            add_product(d_k[asked, own], d[:, :columns].T, q[asking, own])
            at += d.size


@numba.njit(f"void({_MATRIX * 4}i8[:, :], i8)", nogil=True, cache=True)
def at_places(out: Any, q: Any, k: Any, v: Any, places: Any, heads: int) -> None:
    size, count = q.shape[1] // heads, places.shape[1]
    p = np.zeros((1, _padded(count)), np.float32)
    scale, visible = size**-0.5, _ramp(p.shape[1])[p.shape[1] - count :]
    for r in range(len(q)):
        for head in range(heads):
            own = slice(head * size, (head + 1) * size)
            query, keys, values, mixed = q[r, own], k[:, own], v[:, own], out[r, own]
            for j in range(count):
                score: Any = 0.0
                for u in each_block(query):
                    score = score + query[u] * keys[places[r, j], u]
                p[0, j] = lane_sum(score)
            _softmax_row(p, 0, visible, scale)
            for u in each_block(mixed):
                sum_: Any = 0.0
                for j in range(count):
                    sum_ = sum_ + values[places[r, j], u] * p[0, j]
                mixed[u] = sum_
