"""Scaled dot-product attention between sequences that lie one after another, without padding."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.layout import Indices, RowMajor
from seqloom.kernels.cpu.attention import attend_at_places, attend_ragged
from seqloom.kernels.cpu.dropout import dropout
from seqloom.kernels.cpu.kernel import compiles
from seqloom.kernels.cpu.simd import VECTOR_WIDTH
from seqloom.kernels.devices import kept_on, on_cpu, pad, take, unpad
from seqloom.kernels.gpu.attention import attend_flash, suits_flash


def attend(
    inputs: Sequence[Tensor],
    queries: RowMajor,
    keys: RowMajor,
    heads: int = 1,
    causal: bool = False,
    rate: float = 0.0,
    window: int = 0,
    biases: Tensor | None = None,
) -> Tensor:
    """Let each sequence's queries attend to its own keys. `rate` is the dropout of the weights.

    With a `window`, a query sees only the keys that are fewer places away than that.
    `biases` are added to the scores, and get no gradient. They are (heads, distances), by how far
    a key lies after its query, with 0 in the middle.

    The inputs are q, k and v, of which neighbours may lie side by side in one matrix, as a linear
    layer has made them. Their gradients then need no joining.

    q and the result are (query positions, width), in the layout `queries`. k and v are
    (key positions, width), in the layout `keys`.
    """
    width = sum(x.shape[1] for x in inputs) // 3
    window = window if window < keys.longest else 0
    if not window and all(map(compiles, inputs)) and width // heads % VECTOR_WIDTH == 0:
        return attend_ragged(inputs, queries, keys, heads, causal, rate, biases)
    # Slices would each have a gradient as large as their whole input.
    q, k, v = (part for x in inputs for part in (x.split(width, 1) if x.shape[1] > width else [x]))
    if not window and biases is None and suits_flash(q, k, v, queries, heads):
        return attend_flash(q, k, v, queries, keys, heads, causal, rate)
    return attend_padded(q, k, v, queries, keys, heads, causal, rate, window, biases)


def attend_at(
    q: Tensor, k: Tensor, v: Tensor, places: Indices, heads: int, biases: Tensor | None = None
) -> Tensor:
    """Let each query attend to the keys that its row of `places` lists. This has no gradient.

    `q` and the result are (queries, width), `k` and `v` are (keys, width), and `places` is
    (queries, keys for each query).
    """
    if compiles(q) and compiles(k) and compiles(v):
        return attend_at_places(q, k, v, places, heads, biases)
    rows, count = places.shape
    queries = RowMajor(np.ones(rows))
    keys = RowMajor(np.full(rows, count))
    k, v = take(k, places.ravel()), take(v, places.ravel())
    from_last = None if biases is None else biases.roll(count - 1, 1)
    return attend([q, k, v], queries, keys, heads, biases=from_last)


def attend_padded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: RowMajor,
    keys: RowMajor,
    heads: int = 1,
    causal: bool = False,
    rate: float = 0.0,
    window: int = 0,
    biases: Tensor | None = None,
) -> Tensor:
    """Compute `attend` on padded copies.

    This is the reference, and the path for devices and types that have no faster one.
    """
    # PyTorch would draw the mask of dropout from a generator that all lanes share.
    if biases is not None or (rate and on_cpu(q)):
        weights = attention_weights(q, k, queries, keys, heads, causal, window, biases)
        mixed = dropout(weights, rate).to(v.dtype) @ _by_head(v, keys, heads)
    else:
        mask = None if causal else kept_on(q.device, _mask, keys, window)
        q = _by_head(q, queries, heads)
        k = _by_head(k, keys, heads)
        v = _by_head(v, keys, heads)
        mixed = F.scaled_dot_product_attention(q, k, v, mask, rate, is_causal=causal)
    grid = mixed.transpose(1, 2).flatten(2)
    return grid.flatten(0, 1) if queries.is_even else unpad(grid, queries)


def attention_weights(
    q: Tensor,
    k: Tensor,
    queries: RowMajor,
    keys: RowMajor,
    heads: int = 1,
    causal: bool = False,
    window: int = 0,
    biases: Tensor | None = None,
) -> Tensor:
    """Return the attention probabilities, padded to (sequences, heads, queries, keys)."""
    head_size = q.shape[1] / heads
    scores = _by_head(q, queries, heads) @ _by_head(k, keys, heads).mT / head_size**0.5
    if biases is not None:
        sizes = queries.longest, keys.longest, biases.shape[1] // 2
        scores = scores + biases[:, kept_on(q.device, _distances, *sizes)]
    visible = (
        kept_on(q.device, _earlier, keys.longest)
        if causal
        else kept_on(q.device, _mask, keys, window)
    )
    return scores.masked_fill(~visible, -torch.inf).softmax(-1)


def _distances(queries: int, keys: int, middle: int) -> Indices:
    return middle + np.arange(keys) - np.arange(queries)[:, None]


def _earlier(keys: int) -> NDArray[np.bool_]:
    return np.tri(keys, dtype=bool)


def _mask(keys: RowMajor, window: int) -> NDArray[np.bool_]:
    """Mark what each query sees. One of padding sees itself, so that it has something to see."""
    if not window:
        return keys.mask[:, None, None]
    distances = abs(np.arange(keys.longest)[:, None] - np.arange(keys.longest))
    return keys.mask[:, None, None] & (distances < window) | (distances == 0)


def _by_head(x: Tensor, layout: RowMajor, heads: int) -> Tensor:
    """Pad (positions, width) to (sequences, heads, time, head size)."""
    grid = x if layout.is_even else pad(x, layout)
    shape = len(layout.lengths), layout.longest, heads, x.shape[1] // heads
    return grid.view(shape).transpose(1, 2)
