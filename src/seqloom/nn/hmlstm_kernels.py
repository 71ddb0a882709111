"""The hierarchical multiscale LSTM's loops over time, forward and backward.

The tuples `h`, `c` and `z` hold a history for each level. Level 0 is the input, whose boundary is
always 1, and layer l is level l + 1. A layer's *links* are numbered 3l (from itself), 3l + 1 (from
below) and 3l + 2 (from above; the top layer has none). Each link's product is kept, because the
boundary that masks it needs it for its gradient. A layer's last pre-activation is its boundary's.
"""

from typing import Any

from torch import Tensor

from seqloom.data.arrays import Ints
from seqloom.nn.kernel import (
    Kernel,
    each_block,
    each_row,
    exceeds,
    helper,
    scalar,
    sigmoid,
    sqrt,
    tanh,
    total,
)
from seqloom.nn.lstm_cell import split_gates, step_slices
from seqloom.nn.product import add_product

EPSILON = 1e-5
Tensors = tuple[Tensor, ...]


@helper
def wiring(link: int) -> tuple[int, int, bool]:
    """The level that a link reads, the one whose boundary masks it, and if both are current."""
    level, kind = link // 3 + 1, link % 3
    if kind == 0:
        return level, 0, False
    return (level - 1, level - 1, True) if kind == 1 else (level + 1, level, False)


@helper
def _add_link(
    s: Tensor, product: Tensor, mask: Tensor, scale: Tensor, gains: Tensors | None, link: int
) -> None:
    """s += mask * product. With gains, the product is first normalised in place."""
    for r in each_row(s):
        on = scalar(mask, r)
        if gains is None:
            for u in each_block(s):
                s[r, u] += product[r, u] * on
        else:
            gain = gains[link]
            sum_: Any = 0.0
            squares: Any = 0.0
            for u in each_block(s):
                sum_ = sum_ + product[r, u]
            mean = total(sum_) / s.shape[1]
            for u in each_block(s):
                product[r, u] -= mean
                squares = squares + product[r, u] * product[r, u]
            shrink = 1 / sqrt(total(squares) / s.shape[1] + EPSILON)
            for u in each_block(scale):
                scale[r, u] = shrink
            for u in each_block(s):
                product[r, u] *= shrink
                s[r, u] += product[r, u] * gain[u] * on


@helper
def _link_gradients(
    d_product: Tensor,
    d_mask: Tensor,
    d_s: Tensor,
    product: Tensor,
    mask: Tensor,
    scale: Tensor,
    gains: Tensors | None,
    link: int,
) -> None:
    for r in each_row(d_s):
        on = scalar(mask, r)
        sum_: Any = 0.0
        along: Any = 0.0
        if gains is not None:
            gain = gains[link]
        for u in each_block(d_s):
            d = d_s[r, u]
            if gains is not None:
                d = d * gain[u]
            d_product[r, u] = d * on
            sum_, along = sum_ + d, along + d * product[r, u]
        along = total(along)
        for u in each_block(d_mask):
            d_mask[r, u] += along
        if gains is not None:
            mean, slant = total(sum_) * on / d_s.shape[1], along * on / d_s.shape[1]
            shrink = scalar(scale, r)
            for u in each_block(d_s):
                d_product[r, u] = (d_product[r, u] - mean - product[r, u] * slant) * shrink


@Kernel
def forward(
    first: Tensor,
    s: Tensors,
    h: Tensors,
    c: Tensors,
    z: Tensors,
    products: Tensors,
    scales: Tensors,
    weights: Tensors,
    gains: Tensors | None,
    starts: Ints,
    sizes: Ints,
) -> None:
    size = first.shape[1]
    for t in range(len(sizes)):
        before, now, at = step_slices(starts, sizes, t)
        for layer in range(len(s)):
            level, gates = layer + 1, s[layer][at]
            for link in range(3 * layer, min(3 * layer + 3, len(weights))):
                source, masker, current = wiring(link)
                when = now if current else before
                add_product(products[link][at], h[source][when], weights[link])
                _add_link(gates, products[link][at], z[masker][when], scales[link][at], gains, link)
            i, f, g, o = split_gates(gates, size)
            h_old, h_new = h[level][before], h[level][now]
            c_old, c_new = c[level][before], c[level][now]
            flushed, fed, fired = z[level][before], z[layer][now], z[level][now]
            boundary = gates[:, 4 * size :]
            for r in each_row(gates):
                update = (1 - scalar(flushed, r)) * scalar(fed, r)
                copy = (1 - scalar(flushed, r)) - update
                for u in each_block(c_new):
                    i[r, u], f[r, u] = sigmoid(i[r, u]), sigmoid(f[r, u])
                    g[r, u], o[r, u] = tanh(g[r, u]), sigmoid(o[r, u])
                for u in each_block(c_new):
                    kept = (copy + update * f[r, u]) * c_old[r, u]
                    c_new[r, u] = kept + (1 - copy) * i[r, u] * g[r, u]
                    h_new[r, u] = copy * h_old[r, u] + (1 - copy) * o[r, u] * tanh(c_new[r, u])
                if level < len(s):
                    for u in each_block(fired):
                        fired[r, u] = exceeds(boundary[r, u], 0)


@Kernel
def backward(
    first: Tensor,
    d_s: Tensors,
    d_h: Tensors,
    d_c: Tensors,
    d_z: Tensors,
    d_products: Tensors,
    s: Tensors,
    h: Tensors,
    c: Tensors,
    z: Tensors,
    products: Tensors,
    scales: Tensors,
    weights: Tensors,
    gains: Tensors | None,
    slope: float,
    starts: Ints,
    sizes: Ints,
) -> None:
    size = first.shape[1]
    for t in range(len(sizes) - 1, -1, -1):
        before, now, at = step_slices(starts, sizes, t)
        for layer in range(len(s) - 1, -1, -1):
            level, gates, d_gates = layer + 1, s[layer][at], d_s[layer][at]
            i, f, g, o = split_gates(gates, size)
            d_i, d_f, d_g, d_o = split_gates(d_gates, size)
            boundary, d_boundary = gates[:, 4 * size :], d_gates[:, 4 * size :]
            h_old, c_old, c_new = h[level][before], c[level][before], c[level][now]
            d_h_old, d_h_new = d_h[level][before], d_h[level][now]
            d_c_old, d_c_new = d_c[level][before], d_c[level][now]
            flushed, arrived = z[level][before], z[layer][now]
            d_flushed, d_fed, d_fired = d_z[level][before], d_z[layer][now], d_z[level][now]
            for r in each_row(gates):
                stay, fed = 1 - scalar(flushed, r), scalar(arrived, r)
                update, copy = stay * fed, stay * (1 - fed)
                d_copy: Any = 0.0
                d_update: Any = 0.0
                for u in each_block(c_new):
                    squashed, through = tanh(c_new[r, u]), d_h_new[r, u] * (1 - copy) * o[r, u]
                    d_cell = d_c_new[r, u] + through * (1 - squashed * squashed)
                    written, kept = d_cell * (1 - copy) * i[r, u], d_cell * f[r, u] * c_old[r, u]
                    d_i[r, u] = written * g[r, u] * (1 - i[r, u])
                    d_f[r, u] = kept * update * (1 - f[r, u])
                    d_g[r, u] = written * (1 - g[r, u] * g[r, u])
                    d_o[r, u] = through * squashed * (1 - o[r, u])
                    d_h_old[r, u] += d_h_new[r, u] * copy
                    d_c_old[r, u] += d_cell * (copy + update * f[r, u])
                    d_copy = d_copy + d_h_new[r, u] * (h_old[r, u] - o[r, u] * squashed)
                    d_copy = d_copy + d_cell * (c_old[r, u] - i[r, u] * g[r, u])
                    d_update = d_update + kept
                d_copy, d_update = total(d_copy), total(d_update)
                for u in each_block(d_fed):
                    d_flushed[r, u] -= (1 - fed) * d_copy + fed * d_update
                    d_fed[r, u] += stay * (d_update - d_copy)
                    if level < len(s):
                        saturated = exceeds(boundary[r, u] * boundary[r, u] * slope**2, 1)
                        d_boundary[r, u] = d_fired[r, u] * (1 - saturated) * (slope / 2)
            for link in range(3 * layer, min(3 * layer + 3, len(weights))):
                source, masker, current = wiring(link)
                when = now if current else before
                product, d_product = products[link][at], d_products[link][at]
                mask, d_mask, scale = z[masker][when], d_z[masker][when], scales[link][at]
                _link_gradients(d_product, d_mask, d_gates, product, mask, scale, gains, link)
                add_product(d_h[source][when], d_product, weights[link])
