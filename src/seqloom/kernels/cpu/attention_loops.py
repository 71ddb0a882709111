"""The compiled loops of `attention`, which work on one sequence and head at a time.

`forward` and `backward` need a head's width to be a multiple of the block size. Their flat
`weights` holds a (queries, keys) matrix `p` for each sequence and head, with its rows padded to
whole blocks. `dropout_mask` has a factor for each weight, or is empty if there is no dropout.
`kernel` is the address of the float32 micro-kernel. `biases` has a row for each head, or none.
It is added to the unscaled scores, and its middle column is for a key at the query's own place.

The loops run without reference counts, which for their many small views would cost more
than the arithmetic. So `workspace` makes what they need beforehand.
"""

from typing import Any

import numpy as np

from seqloom.kernels.cpu.kernel import each_block, exp, helper, highest, larger, total, view_helper
from seqloom.kernels.cpu.products.lookahead import idle_cursors
from seqloom.kernels.cpu.products.packing import MATRIX
from seqloom.kernels.cpu.products.tiles import multiply
from seqloom.kernels.cpu.simd import VECTOR_WIDTH, fetch, horizontal_sum, transpose
from seqloom.kernels.numba_internals import jit

_CAUSAL_BAND = 48
"""So many queries are taken together. What lies past their last key in `p` is never touched."""
_WHOLE = 2**40

_MATRIX = f"{MATRIX}, "
_SPACE = "Tuple((f4[:, ::1], f4[::1], f4[:, ::1], i8[:, ::1]))"
_REST = f"f4[::1], f4[::1], i8[::1], i8[::1], i8, i8, {_SPACE}"


@helper
def workspace(head_size: int, most_queries: int, most_keys: int) -> tuple[Any, ...]:
    """Allocate room for a head's transposed keys, the masks of keys, and two matrices like `p`."""
    longest = padded(most_keys)
    masks = np.zeros(2 * longest + head_size, np.float32)
    masks[:longest] = 1
    matrices = np.empty((2, most_queries * longest), np.float32)
    return np.empty((head_size, longest), np.float32), masks, matrices, idle_cursors()


@helper
def padded(length: Any) -> Any:
    """Round a length up to whole blocks."""
    return -(-length // VECTOR_WIDTH) * VECTOR_WIDTH


@helper
def _extent(offsets: Any, sequence: int) -> tuple[slice, int]:
    """Return a sequence's positions, and how many there are."""
    positions = slice(offsets[sequence], offsets[sequence + 1])
    return positions, positions.stop - positions.start


@helper
def _fetch_next(x: Any, offsets: Any, sequence: int, head: int, heads: int) -> None:
    """Have a head's share of the next sequence's rows brought to the cache.

    A head reads only a few lines of each row, which the CPU does not take for a stream.
    """
    if sequence + 2 < len(offsets):
        for r in range(offsets[sequence + 1] + head, offsets[sequence + 2], heads):
            for u in each_block(x):
                fetch(x, (r, u))


@view_helper
def _first_keys(space: Any, count: int) -> Any:
    """Return `count` ones, which are followed by zeros."""
    return space[1][space[0].shape[1] - count :]


@view_helper
def _matrix(buffer: Any, rows: int, columns: int) -> Any:
    """View a matrix at the start of `buffer`, with its rows padded to whole blocks."""
    return buffer[: rows * padded(columns)].reshape(rows, padded(columns))


@helper
def _product(out: Any, x: Any, y: Any, kernel: int, space: Any) -> None:
    multiply(kernel, out, _first_keys(space, 0)[None, :], x, y, len(y), False, space[3])


@helper
def _by_keys(out: Any, p: Any, x: Any, band: int, kernel: int, space: Any) -> None:
    """Set `out` to `p @ x`."""
    for first in range(0, len(out), band):
        _product(out[first : first + band], p[first:], x[: first + band], kernel, space)


@helper
def _by_queries(out: Any, p: Any, x: Any, band: int, kernel: int, space: Any) -> None:
    """Set `out` to `p.T @ x`."""
    for first in range(0, len(out), band):
        _product(out[first : first + band], p[first:, first:].T, x[first:], kernel, space)


@helper
def _add_biases(p: Any, r: int, biases: Any, head: int, place: int) -> None:
    if len(biases):
        by_key = biases[head, biases.shape[1] // 2 - place :]
        for u in each_block(p):
            p[r, u] += by_key[u]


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


@view_helper
def _dropped(p: Any, mask: Any, buffer: Any) -> Any:
    """Return `p` times the start of the flat `mask`, in `buffer`; or `p` if there is no mask."""
    if not len(mask):
        return p
    flat = p.reshape(p.size)
    for u in each_block(flat):
        buffer[u] = flat[u] * mask[u]
    return buffer[: p.size].reshape(p.shape)


@jit(f"void({_MATRIX * 4}{_REST}, b1, f4[:, ::1])", counts_references=False)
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
    kernel: int,
    space: Any,
    causal: bool,
    biases: Any,
) -> None:
    """Write attention's result to `out`, and each `p` to `weights` unless that is empty."""
    band = _CAUSAL_BAND if causal else _WHOLE
    head_size = q.shape[1] // heads
    scale = head_size**-0.5
    buffers = space[2]
    offset = 0
    for sequence in range(len(q_offsets) - 1):
        queries, query_count = _extent(q_offsets, sequence)
        keys, key_count = _extent(k_offsets, sequence)
        if query_count == 0:
            continue
        for head in range(heads):
            columns = slice(head * head_size, (head + 1) * head_size)
            p = _matrix(weights[offset:] if len(weights) else buffers[0], query_count, key_count)
            _fetch_next(k, k_offsets, sequence, head, heads)
            transpose(space[0], k[keys, columns])
            for first in range(0, query_count, band):
                seen = min(first + band, key_count)
                part = p[first : first + band, : padded(seen)]
                own = q[queries, columns][first:]
                _product(part, own, space[0], kernel, space)
                for r in range(len(part)):
                    _add_biases(part, r, biases, head, first + r)
                    visible = _first_keys(space, first + r + 1 if causal else key_count)
                    _softmax_row(part, r, visible, scale)
            _fetch_next(v, k_offsets, sequence, head, heads)
            p_dropped = _dropped(p, dropout_mask[offset:], buffers[1])
            _fetch_next(q, q_offsets, sequence, head, heads)
            _by_keys(out[queries, columns], p_dropped, v[keys, columns], band, kernel, space)
            offset += p.size


@jit(f"void({_MATRIX * 7}{_REST}, b1)", counts_references=False)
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
    kernel: int,
    space: Any,
    causal: bool,
) -> None:
    """Write the gradients to `d_q`, `d_k` and `d_v`, given the weights that `forward` kept."""
    band = _CAUSAL_BAND if causal else _WHOLE
    head_size = q.shape[1] // heads
    scale = head_size**-0.5
    buffers = space[2]
    offset = 0
    for sequence in range(len(q_offsets) - 1):
        queries, query_count = _extent(q_offsets, sequence)
        keys, key_count = _extent(k_offsets, sequence)
        for head in range(heads):
            columns = slice(head * head_size, (head + 1) * head_size)
            d_head = d_out[queries, columns]
            p = _matrix(weights[offset:], query_count, key_count)
            p_dropped = _dropped(p, dropout_mask[offset:], buffers[1])
            _fetch_next(d_out, q_offsets, sequence, head, heads)
            _by_queries(d_v[keys, columns], p_dropped, d_head, band, kernel, space)
            d_scores = _matrix(buffers[0], query_count, key_count)
            transpose(space[0], v[keys, columns])
            _fetch_next(v, k_offsets, sequence, head, heads)
            for first in range(0, query_count, band):
                seen = min(first + band, key_count)
                part = d_scores[first : first + band, : padded(seen)]
                _product(part, d_head[first:], space[0], kernel, space)
                for r in range(first, first + len(part)):  # back through dropout and softmax
                    mean: Any = 0.0
                    for u in each_block(part):
                        d_scores[r, u] *= p_dropped[r, u]
                        mean = mean + d_scores[r, u]
                    mean = total(mean)
                    for u in each_block(part):
                        d_scores[r, u] = (d_scores[r, u] - p[r, u] * mean) * scale
            _fetch_next(k, k_offsets, sequence, head, heads)
            _by_keys(d_q[queries, columns], d_scores, k[keys, columns], band, kernel, space)
            _fetch_next(q, q_offsets, sequence, head, heads)
            _by_queries(d_k[keys, columns], d_scores, q[queries, columns], band, kernel, space)
            offset += p.size


@jit(f"void({_MATRIX * 4}i8[:, :], i8, {_SPACE}, f4[:, ::1])", counts_references=False)
def at_places(
    out: Any, q: Any, k: Any, v: Any, places: Any, heads: int, space: Any, biases: Any
) -> None:
    """Write to `out` each query's attention to the keys that its row of `places` lists."""
    head_size = q.shape[1] // heads
    scale = head_size**-0.5
    key_count = places.shape[1]
    p = _matrix(space[2][0], 1, key_count)
    p[:] = 0
    for r in range(len(q)):
        for head in range(heads):
            columns = slice(head * head_size, (head + 1) * head_size)
            query = q[r, columns]
            keys = k[:, columns]
            values = v[:, columns]
            mixed = out[r, columns]
            for j in range(head, key_count if r + 1 < len(q) else 0, heads):
                if places[r + 1, j] != places[r, j]:  # what only the next row reads
                    for u in each_block(k):
                        fetch(k, (places[r + 1, j], u))
                        fetch(v, (places[r + 1, j], u))
            for j in range(key_count):
                score: Any = 0.0
                for u in each_block(query):
                    score = score + query[u] * keys[places[r, j], u]
                p[0, j] = horizontal_sum(score)
            _add_biases(p, 0, biases, head, key_count - 1)
            _softmax_row(p, 0, _first_keys(space, key_count), scale)
            for u in each_block(mixed):
                weighted_sum: Any = 0.0
                for j in range(key_count):
                    weighted_sum = weighted_sum + values[places[r, j], u] * p[0, j]
                mixed[u] = weighted_sum
