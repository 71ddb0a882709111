"""The compiled loops of `attention`, which work on one sequence and head at a time.

`forward` and `backward` need a head's width to be a multiple of the block size. Their flat
`weights` holds a (queries, keys) matrix `p` for each sequence and head, with its rows padded to
whole blocks. `dropout_mask` has a factor for each weight, or is empty if there is no dropout.
"""

from typing import Any

import numpy as np

from seqloom.nn.jit import jit
from seqloom.nn.kernel import each_block, exp, helper, highest, larger, total
from seqloom.nn.product import add_product
from seqloom.nn.simd import VECTOR_WIDTH, lane_sum

# Signatures are given so that every mix of contiguous and sliced inputs shares one compilation.
_MATRIX = "f4[:, :], "
_FLAT = "f4[::1], "
_OFFSETS_AND_HEADS = "i8[::1], i8[::1], i8"


@helper
def _padded(length: int) -> int:
    """Round a length up to whole blocks."""
    return -(-length // VECTOR_WIDTH) * VECTOR_WIDTH


@helper
def _extent(offsets: Any, sequence: int) -> tuple[slice, int]:
    """Return a sequence's positions, and how many there are."""
    positions = slice(offsets[sequence], offsets[sequence + 1])
    return positions, positions.stop - positions.start


@helper
def _ones_then_zeros(longest: int) -> Any:
    """Return an array whose slice from `longest - n` on is a mask that shows the first n keys."""
    masks = np.zeros(2 * longest, np.float32)
    masks[:longest] = 1
    return masks


@helper
def _zeros(buffer: Any, rows: int, columns: int) -> Any:
    """Clear a matrix at the start of `buffer`, with its rows padded to whole blocks."""
    flat = buffer[: rows * _padded(columns)]
    for u in each_block(flat):
        flat[u] = 0.0
    return flat.reshape(rows, _padded(columns))


@helper
def _transposed(buffer: Any, x: Any) -> Any:
    """Write the transpose of `x` into `buffer`, with its rows padded to whole blocks."""
    rows, width = x.shape
    out = _zeros(buffer, width, rows)
    for row in range(rows):
        for column in range(width):
            out[column, row] = x[row, column]
    return out


@helper
def _softmax_row(p: Any, r: int, visible: Any, scale: float) -> None:
    """Replace row `r` with the softmax of its scaled scores, over those where `visible` is 1."""
    peak: Any = -1e30
    mass: Any = 0.0
    for u in each_block(p):
        p[r, u] = p[r, u] * scale + (visible[u] - 1) * 1e30
        peak = larger(p[r, u], peak)
    peak = highest(peak)
    for u in each_block(p):
        p[r, u] = exp(p[r, u] - peak) * visible[u]
        mass = mass + p[r, u]
    normaliser = 1 / total(mass)
    for u in each_block(p):
        p[r, u] *= normaliser


@helper
def _masked(buffer: Any, matrix: Any, mask: Any) -> Any:
    """Write `matrix` times the start of the flat `mask` into `buffer`."""
    flat = matrix.reshape(-1)
    for u in each_block(flat):
        buffer[u] = flat[u] * mask[u]
    return buffer[: len(flat)].reshape(matrix.shape)


@jit(f"void({_MATRIX * 4}{_FLAT * 2}{_OFFSETS_AND_HEADS}, b1, b1)")
def forward(
    out: Any,
    q: Any,
    k: Any,
    v: Any,
    weights: Any,
    dropout_mask: Any,
    q_offsets: Any,
    k_offsets: Any,
    heads: int,
    causal: bool,
    keep_weights: bool,
) -> None:
    """Add attention's result to `out`. Without `keep_weights`, each `p` overwrites the last."""
    head_size = q.shape[1] // heads
    scale = head_size**-0.5
    longest = _padded(np.diff(k_offsets).max())
    has_dropout = len(dropout_mask) > 0
    transpose_buffer = np.empty(head_size * longest, np.float32)
    key_masks = _ones_then_zeros(longest)
    dropout_buffer = np.empty(np.diff(q_offsets).max() * longest if has_dropout else 0, np.float32)
    offset = 0
    for sequence in range(len(q_offsets) - 1):
        queries, query_count = _extent(q_offsets, sequence)
        keys, key_count = _extent(k_offsets, sequence)
        if query_count == 0:
            continue
        for head in range(heads):
            columns = slice(head * head_size, (head + 1) * head_size)
            p = _zeros(weights[offset:], query_count, key_count)
            add_product(p, q[queries, columns], _transposed(transpose_buffer, k[keys, columns]))
            for r in range(query_count):
                visible_count = r + 1 if causal else key_count
                _softmax_row(p, r, key_masks[longest - visible_count :], scale)
            p_dropped = _masked(dropout_buffer, p, dropout_mask[offset:]) if has_dropout else p
            add_product(out[queries, columns], p_dropped, v[keys, columns])
            if keep_weights:
                offset += p.size


@jit(f"void({_MATRIX * 7}{_FLAT * 2}{_OFFSETS_AND_HEADS})")
def backward(
    d_q: Any,
    d_k: Any,
    d_v: Any,
    d_out: Any,
    q: Any,
    k: Any,
    v: Any,
    weights: Any,
    dropout_mask: Any,
    q_offsets: Any,
    k_offsets: Any,
    heads: int,
) -> None:
    """Add the gradients to `d_q`, `d_k` and `d_v`, given the weights that `forward` kept."""
    head_size = q.shape[1] // heads
    scale = head_size**-0.5
    longest = _padded(np.diff(k_offsets).max())
    has_dropout = len(dropout_mask) > 0
    transpose_buffer = np.empty(head_size * longest, np.float32)
    gradient_buffer = np.empty(np.diff(q_offsets).max() * longest, np.float32)
    dropout_buffer = np.empty_like(gradient_buffer)
    offset = 0
    for sequence in range(len(q_offsets) - 1):
        queries, query_count = _extent(q_offsets, sequence)
        keys, key_count = _extent(k_offsets, sequence)
        if query_count == 0:
            continue
        for head in range(heads):
            columns = slice(head * head_size, (head + 1) * head_size)
            d_head = d_out[queries, columns]
            d_scores = _zeros(gradient_buffer, query_count, key_count)
            p = weights[offset : offset + d_scores.size].reshape(d_scores.shape)
            p_dropped = _masked(dropout_buffer, p, dropout_mask[offset:]) if has_dropout else p
            add_product(d_v[keys, columns], p_dropped[:, :key_count].T, d_head)
            add_product(d_scores, d_head, _transposed(transpose_buffer, v[keys, columns]))
            for r in range(query_count):  # back through the dropout and the softmax
                mean: Any = 0.0
                for u in each_block(d_scores):
                    d_scores[r, u] *= p_dropped[r, u]
                    mean = mean + d_scores[r, u]
                mean = total(mean)
                for u in each_block(d_scores):
                    d_scores[r, u] = (d_scores[r, u] - p[r, u] * mean) * scale
            add_product(d_q[queries, columns], d_scores, k[keys, columns])
            add_product(d_k[keys, columns], d_scores[:, :key_count].T, q[queries, columns])
            offset += d_scores.size


@jit(f"void({_MATRIX * 4}i8[:, :], i8)")
def at_places(out: Any, q: Any, k: Any, v: Any, places: Any, heads: int) -> None:
    """Write to `out` each query's attention to the keys that its row of `places` lists."""
    head_size = q.shape[1] // heads
    scale = head_size**-0.5
    key_count = places.shape[1]
    p = np.zeros((1, _padded(key_count)), np.float32)
    visible = _ones_then_zeros(p.shape[1])[p.shape[1] - key_count :]
    for r in range(len(q)):
        for head in range(heads):
            columns = slice(head * head_size, (head + 1) * head_size)
            query = q[r, columns]
            keys = k[:, columns]
            values = v[:, columns]
            mixed = out[r, columns]
            for j in range(key_count):
                score: Any = 0.0
                for u in each_block(query):
                    score = score + query[u] * keys[places[r, j], u]
                p[0, j] = lane_sum(score)
            _softmax_row(p, 0, visible, scale)
            for u in each_block(mixed):
                weighted_sum: Any = 0.0
                for j in range(key_count):
                    weighted_sum = weighted_sum + values[places[r, j], u] * p[0, j]
                mixed[u] = weighted_sum
