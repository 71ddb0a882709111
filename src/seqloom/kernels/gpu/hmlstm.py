"""The HM-LSTM's pass over time on a GPU, as a fused step after another."""

from collections.abc import Callable
from functools import cache, partial

from torch import Tensor
from torch.nn import functional as F

from seqloom.data.layout import TimeMajor
from seqloom.kernels.cpu.hmlstm_loops import EPSILON, wiring
from seqloom.kernels.devices import Tensors
from seqloom.kernels.gpu.scan import Link, ProductOf, scan

_FROM_INPUT = 1
"""The link that reads the input. It alone needs no earlier step."""


def _step(
    advance: Callable[..., Tensors],
    state: Tensors,
    product_of: ProductOf,
    x: Tensor,
    slope: Tensor,
    *vectors: Tensor,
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


_step_of = cache(lambda advance: partial(_step, advance))  # a step is compiled once


def fused_hierarchy(
    advance: Callable[..., Tensors],
    layout: TimeMajor,
    slope: float,
    x: Tensor,
    initial: Tensors,
    biases: Tensors,
    weights: Tensors,
    gains: Tensors,
) -> Tensors:
    """Compute what `hierarchy` does, from the equations in `advance`."""
    links = []
    for link, weight in enumerate(weights):
        if link != _FROM_INPUT:
            level, _, is_current = wiring(link)
            links.append(Link(weight, 3 * (level - 1), is_current))
    product = F.linear(x, weights[_FROM_INPUT])
    vectors = tuple(vector.expand(len(layout.lengths), -1) for vector in (*biases, *gains))
    constants = (x.new_full((len(layout.lengths), 1), slope),)
    return scan(
        _step_of(advance), layout, product, initial, links, constants=constants, shared=vectors
    )
