"""The hierarchical multiscale LSTM's loops over time, forward and backward.

The tuples `h`, `c` and `z` hold a history for each level. Level 0 is the input, whose boundary is
always 1, and layer l is level l + 1. A layer's *links* are numbered 3l (from itself), 3l + 1 (from
below) and 3l + 2 (from above; the top layer has none). Each link's product is kept, because the
boundary that masks it needs it for its gradient. `s` holds each layer's pre-activations: those of
the four gates, and last that of the boundary.
"""

from typing import Any

from torch import Tensor

from seqloom.data.layout import Ints, Offsets
from seqloom.kernels.cpu.kernel import (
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
from seqloom.kernels.cpu.lstm import split_gates, step_slices
from seqloom.kernels.cpu.products import add_product
from seqloom.kernels.devices import Tensors

EPSILON = 1e-5


@helper
def wiring(link: int) -> tuple[int, int, bool]:
    """Return the level that a link reads, the level whose boundary masks it, and a flag.

    The flag is true if both are read at the current step, and false if at the one before.
    """
    level = link // 3 + 1
    kind = link % 3
    if kind == 0:  # from itself
        return level, 0, False
    if kind == 1:  # from below
        return level - 1, level - 1, True
    return level + 1, level, False  # from above


@helper
def _add_link(
    s: Tensor, product: Tensor, mask: Tensor, scale: Tensor, gains: Tensors | None, link: int
) -> None:
    """Add `mask * product` to `s`.

    With gains, the product is first normalised in place, and `scale` keeps each row's factor.
    """
    for r in each_row(s):
        row_mask = scalar(mask, r)
        if gains is None:
            for u in each_block(s):
                s[r, u] += product[r, u] * row_mask
        else:
            gain = gains[link]
            row_sum: Any = 0.0
            squares: Any = 0.0
            for u in each_block(s):
                row_sum = row_sum + product[r, u]
            mean = total(row_sum) / s.shape[1]
            for u in each_block(s):
                product[r, u] -= mean
                squares = squares + product[r, u] * product[r, u]
            inverse_std = 1 / sqrt(total(squares) / s.shape[1] + EPSILON)
            for u in each_block(scale):
                scale[r, u] = inverse_std
            for u in each_block(s):
                product[r, u] *= inverse_std
                s[r, u] += product[r, u] * gain[u] * row_mask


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
    """Take `d_s` back through `_add_link`: write `d_product`, and add to `d_mask`."""
    for r in each_row(d_s):
        row_mask = scalar(mask, r)
        d_sum: Any = 0.0
        d_dot_product: Any = 0.0
        if gains is not None:
            gain = gains[link]
        for u in each_block(d_s):
            d = d_s[r, u]
            if gains is not None:
                d = d * gain[u]
            d_product[r, u] = d * row_mask
            d_sum = d_sum + d
            d_dot_product = d_dot_product + d * product[r, u]
        d_dot_product = total(d_dot_product)
        for u in each_block(d_mask):
            d_mask[r, u] += d_dot_product
        if gains is not None:
            mean = total(d_sum) * row_mask / d_s.shape[1]
            mean_dot = d_dot_product * row_mask / d_s.shape[1]
            inverse_std = scalar(scale, r)
            for u in each_block(d_s):
                d_product[r, u] = (d_product[r, u] - mean - product[r, u] * mean_dot) * inverse_std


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
    starts: Offsets,
    sizes: Ints,
) -> None:
    """Fill the histories. `s` starts as the biases, and its gates end as their activations.

    `first` is the first layer's `h`. It gives the hidden size, and decides how the kernel runs.
    """
    hidden_size = first.shape[1]
    for t in range(len(sizes)):
        before, now, positions = step_slices(starts, sizes, t)
        for layer in range(len(s)):
            level = layer + 1
            gates = s[layer][positions]
            for link in range(3 * layer, min(3 * layer + 3, len(weights))):
                source, mask_level, current = wiring(link)
                rows = now if current else before
                product = products[link][positions]
                add_product(product, h[source][rows], weights[link], t)
                _add_link(gates, product, z[mask_level][rows], scales[link][positions], gains, link)

            i, f, g, o = split_gates(gates, hidden_size)
            boundary = gates[:, 4 * hidden_size :]
            h_old = h[level][before]
            h_new = h[level][now]
            c_old = c[level][before]
            c_new = c[level][now]
            z_old = z[level][before]
            z_new = z[level][now]
            z_below = z[layer][now]
            for r in each_row(gates):
                update = (1 - scalar(z_old, r)) * scalar(z_below, r)
                copy = (1 - scalar(z_old, r)) - update
                for u in each_block(c_new):
                    i[r, u] = sigmoid(i[r, u])
                    f[r, u] = sigmoid(f[r, u])
                    g[r, u] = tanh(g[r, u])
                    o[r, u] = sigmoid(o[r, u])
                for u in each_block(c_new):
                    retained = (copy + update * f[r, u]) * c_old[r, u]
                    c_new[r, u] = retained + (1 - copy) * i[r, u] * g[r, u]
                    h_new[r, u] = copy * h_old[r, u] + (1 - copy) * o[r, u] * tanh(c_new[r, u])
                if level < len(s):
                    for u in each_block(z_new):
                        z_new[r, u] = exceeds(boundary[r, u], 0)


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
    starts: Offsets,
    sizes: Ints,
) -> None:
    """Carry `d_h`, `d_c` and `d_z` back through time, and fill `d_s` and `d_products`."""
    hidden_size = first.shape[1]
    for t in range(len(sizes) - 1, -1, -1):
        before, now, positions = step_slices(starts, sizes, t)
        for layer in range(len(s) - 1, -1, -1):
            level = layer + 1
            gates = s[layer][positions]
            i, f, g, o = split_gates(gates, hidden_size)
            boundary = gates[:, 4 * hidden_size :]
            h_old = h[level][before]
            c_old = c[level][before]
            c_new = c[level][now]
            z_old = z[level][before]
            z_below = z[layer][now]

            d_gates = d_s[layer][positions]
            d_i, d_f, d_g, d_o = split_gates(d_gates, hidden_size)
            d_boundary = d_gates[:, 4 * hidden_size :]
            d_h_old = d_h[level][before]
            d_h_new = d_h[level][now]
            d_c_old = d_c[level][before]
            d_c_new = d_c[level][now]
            d_z_old = d_z[level][before]
            d_z_new = d_z[level][now]
            d_z_below = d_z[layer][now]

            for r in each_row(gates):
                no_flush = 1 - scalar(z_old, r)
                below = scalar(z_below, r)
                update = no_flush * below
                copy = no_flush * (1 - below)
                d_copy: Any = 0.0
                d_update: Any = 0.0
                for u in each_block(c_new):
                    tanh_c = tanh(c_new[r, u])
                    d_tanh_c = d_h_new[r, u] * (1 - copy) * o[r, u]
                    d_cell = d_c_new[r, u] + d_tanh_c * (1 - tanh_c * tanh_c)
                    d_candidate = d_cell * (1 - copy) * i[r, u]
                    d_update_term = d_cell * f[r, u] * c_old[r, u]
                    d_i[r, u] = d_candidate * g[r, u] * (1 - i[r, u])
                    d_f[r, u] = d_update_term * update * (1 - f[r, u])
                    d_g[r, u] = d_candidate * (1 - g[r, u] * g[r, u])
                    d_o[r, u] = d_tanh_c * tanh_c * (1 - o[r, u])
                    d_h_old[r, u] += d_h_new[r, u] * copy
                    d_c_old[r, u] += d_cell * (copy + update * f[r, u])
                    d_copy = d_copy + d_h_new[r, u] * (h_old[r, u] - o[r, u] * tanh_c)
                    d_copy = d_copy + d_cell * (c_old[r, u] - i[r, u] * g[r, u])
                    d_update = d_update + d_update_term
                d_copy = total(d_copy)
                d_update = total(d_update)
                for u in each_block(d_z_below):
                    d_z_old[r, u] -= (1 - below) * d_copy + below * d_update
                    d_z_below[r, u] += no_flush * (d_update - d_copy)
                    if level < len(s):
                        saturated = exceeds(boundary[r, u] * boundary[r, u] * slope**2, 1)
                        d_boundary[r, u] = d_z_new[r, u] * (1 - saturated) * (slope / 2)

            for link in range(3 * layer, min(3 * layer + 3, len(weights))):
                source, mask_level, current = wiring(link)
                rows = now if current else before
                product = products[link][positions]
                d_product = d_products[link][positions]
                mask = z[mask_level][rows]
                d_mask = d_z[mask_level][rows]
                scale = scales[link][positions]
                _link_gradients(d_product, d_mask, d_gates, product, mask, scale, gains, link)
                add_product(d_h[source][rows], d_product, weights[link], t)
