"""The compiled loops of `attention`. A head's width must be a multiple of the block size."""

from typing import Any

import numba
import numpy as np

from seqloom.nn.kernel import each_block, exp, helper, highest, larger, total
from seqloom.nn.product import add_product
from seqloom.nn.simd import LANES


@helper
def _padded(length: int) -> int:
    return -(-length // LANES) * LANES


@helper
def _transposed(spare: Any, x: Any) -> Any:
    """x.T, filled up with zeros to whole blocks."""
    rows, width = x.shape
    out = spare[: width * _padded(rows)].reshape(width, _padded(rows))
    out[:] = 0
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


# Signatures are given so that every mix of contiguous and sliced inputs shares one compilation.
_MATRIX, _FLAT, _SHAPE = "f4[:, :], ", "f4[::1], ", "i8[::1], i8[::1], i8"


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
    spare = np.empty(size * longest, np.float32)
    dropped = np.empty(np.diff(q_offsets).max() * longest if len(kept) else 0, np.float32)
    ramp = np.zeros(2 * longest, np.float32)  # any run of ones then zeros is a slice of this
    ramp[:longest] = 1
    at = 0
    for sequence in range(len(q_offsets) - 1):
        asking = slice(q_offsets[sequence], q_offsets[sequence + 1])
        asked = slice(k_offsets[sequence], k_offsets[sequence + 1])
        rows, columns = asking.stop - asking.start, asked.stop - asked.start
        cells = rows * _padded(columns)
        for head in range(heads if rows else 0):
            own = slice(head * size, (head + 1) * size)
            p = weights[at : at + cells].reshape(rows, _padded(columns))
            p[:] = 0
            add_product(p, q[asking, own], _transposed(spare, k[asked, own]))
            for r in range(rows):
                _softmax_row(p, r, ramp[longest - (r + 1 if causal else columns) :], size**-0.5)
            if len(kept):
                p = _times(dropped, p, kept[at : at + cells])
            add_product(out[asking, own], p, v[asked, own])
            at += cells * keep_all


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
        asking = slice(q_offsets[sequence], q_offsets[sequence + 1])
        asked = slice(k_offsets[sequence], k_offsets[sequence + 1])
        rows, columns = asking.stop - asking.start, asked.stop - asked.start
        cells = rows * _padded(columns)
        for head in range(heads if rows else 0):
            own = slice(head * size, (head + 1) * size)
            p = weights[at : at + cells].reshape(rows, _padded(columns))
            used = _times(dropped, p, kept[at : at + cells]) if len(kept) else p
            add_product(d_v[asked, own], used[:, :columns].T, d_out[asking, own])
            d: Any = work[:cells].reshape(p.shape)
            d[:] = 0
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
            at += cells
