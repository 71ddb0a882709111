"""The HM-LSTM's time step in tensor operations, and the pass over time that a GPU makes of it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.layout import TimeMajor
from seqloom.nn.fusion import Tensors
from seqloom.nn.hmlstm_kernels import EPSILON, wiring
from seqloom.nn.scan import Link, ProductOf, scan

_FROM_INPUT = 1
"""The link that reads the input. It alone needs no earlier step."""


def advance(
    x: Tensor,
    state: Tensors,
    product_of: ProductOf,
    biases: Sequence[Tensor],
    slope: float | Tensor,
) -> Tensors:
    """Take each layer's h, c and z one step on. `product_of(link, h)` applies a link's weights."""
    input_level = (x, x, torch.ones_like(x[:, :1]))
    old = [input_level, *(state[first : first + 3] for first in range(0, len(state), 3))]
    new = [input_level]
    for layer, bias in enumerate(biases):
        gates = bias
        for link in range(3 * layer, min(3 * layer + 3, len(state) - 1)):
            source, mask_level, current = wiring(link)
            levels = new if current else old
            product = product_of(link, levels[source][0])
            gates = gates + (product * levels[mask_level][2] if mask_level > 0 else product)
        h, c, z_old = old[layer + 1]
        _, _, z_below = new[layer]
        is_top = layer == len(biases) - 1
        i, f, g, o, *boundary = gates.split([h.shape[1]] * 4 + ([] if is_top else [1]), dim=1)
        copy = (1 - z_old) * (1 - z_below)
        update = (1 - z_old) * z_below
        c = copy * c + update * f.sigmoid() * c + (1 - copy) * i.sigmoid() * g.tanh()
        h = copy * h + (1 - copy) * o.sigmoid() * c.tanh()
        if is_top:
            z = torch.zeros_like(z_below)
        else:  # a step, with the gradient of a hard sigmoid
            soft = ((slope * boundary[0] + 1) / 2).clamp(0, 1)
            z = (boundary[0] > 0).to(gates.dtype) + (soft - soft.detach())
        new.append((h, c, z))
    return tuple(part for level in new[1:] for part in level)


def _step(
    state: Tensors, product_of: ProductOf, x: Tensor, slope: Tensor, *vectors: Tensor
) -> Tensors:
    """`x` is the product of the input. The vectors are the biases, and then any gains."""
    layers = len(state) // 3
    biases, gains = vectors[:layers], vectors[layers:]

    def normalised(link: int, h: Tensor) -> Tensor:
        product = h if link == _FROM_INPUT else product_of(link - (link > _FROM_INPUT), h)
        if not gains:
            return product
        return F.layer_norm(product, product.shape[1:], eps=EPSILON) * gains[link]

    return advance(x, state, normalised, biases, slope)


def fused_hierarchy(
    layout: TimeMajor,
    slope: float,
    x: Tensor,
    initial: Tensors,
    biases: Tensors,
    weights: Tensors,
    gains: Tensors,
) -> Tensors:
    """Compute what `hierarchy` does."""
    links = []
    for link, weight in enumerate(weights):
        if link != _FROM_INPUT:
            level, _, is_current = wiring(link)
            links.append(Link(weight, 3 * (level - 1), is_current))
    product = F.linear(x, weights[_FROM_INPUT])
    vectors = tuple(vector.expand(len(layout.lengths), -1) for vector in (*biases, *gains))
    constants = (x.new_full((1,), slope),)
    return scan(_step, layout, product, initial, links, constants=constants, shared=vectors)
