"""A recurrence as a GPU runs it: a fused step after another, and nothing between them.

Autograd differentiates the steps. Left alone, it would add launches to each: to drop the sequences
that have ended, and to sum the gradient of every weight. So ended sequences run on unseen, and no
weight is differentiated inside a step.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqloom.data.layout import TimeMajor
from seqloom.nn.fusion import varying
from seqloom.nn.indexing import take, to_device

Tensors = tuple[Tensor, ...]
Links = Sequence[tuple[Tensor, Tensor]]
"""For each link, what `F.linear` takes after the state: the weight, and this step's addend."""


class Link(NamedTuple):
    """A weight that each step multiplies a part of the state by, as in `F.linear`."""

    weight: Tensor
    source: int
    """The place of that part in the state."""
    addend: Tensor | None = None
    """What is added to the product at each position, if anything."""
    is_current: bool = False
    """Whether it reads what the step itself has computed, and not the state before it."""


def twice(*state: Tensor) -> tuple[Tensors, Tensors]:
    """Make what a step returns: its state for the next step, and a copy for the history.

    Their gradients then arrive apart, and are added inside the step's own kernel.
    """
    return state, tuple(part.clone() for part in state)


def scan(
    step: Callable[..., tuple[Tensors, Tensors]],
    layout: TimeMajor,
    initial: Sequence[Tensor],
    links: Sequence[Link],
    inputs: Sequence[Tensor] = (),
    constants: Sequence[Tensor] = (),
) -> Tensors:
    """Call `step(state, links, inputs, *constants)` at each time. Return the state's histories.

    The `initial` state has a row for each sequence, the longest first. An input is either
    (positions, width), or a vector that serves at every position. A step gets (sequences, width).
    """
    steps, sequences = layout.longest, len(layout.lengths)
    cells = layout.times * sequences + layout.ranks[layout.rows]  # of the (time, sequences) grid

    def on_grid(x: Tensor) -> Tensor:
        if x.dim() == 1:
            return x.expand(steps, sequences, -1)
        grid = x.new_zeros(steps * sequences, x.shape[1])
        return grid.index_copy_(0, to_device(cells, x.device), x).view(steps, sequences, -1)

    weights = [link.weight.detach() for link in links]
    factors: list[list[Tensor]] = [[] for _ in links]
    addends = []
    for (weight, _, addend, _), factor in zip(links, factors, strict=True):
        addend = weight.new_zeros(len(weight)) if addend is None else addend
        addends.append(_WeightGradient.apply(on_grid(addend), weight, factor).unbind())
    inputs_by_time = [on_grid(x).unbind() for x in inputs]

    state = tuple(part.clone(memory_format=torch.contiguous_format) for part in initial)
    recorded = [tuple(initial)]
    for t in range(steps):
        if torch.is_grad_enabled():  # a step whose state differed in this would be compiled anew
            state = tuple(part.requires_grad_() for part in state)
        own_links = [(weight, varying(x[t])) for weight, x in zip(weights, addends, strict=True)]
        own_inputs = [varying(x[t]) for x in inputs_by_time]
        state, copy = step(tuple(map(varying, state)), own_links, own_inputs, *constants)
        recorded.append(copy)

    grids = [torch.cat(parts) for parts in zip(*recorded, strict=True)]
    for link, factor in zip(links, factors, strict=True):
        grid = grids[link.source].detach()
        factor.append(grid[sequences:] if link.is_current else grid[:-sequences])
    real = np.concatenate([np.arange(sequences), sequences + cells])
    return tuple(take(grid, real) for grid in grids)


class _WeightGradient(torch.autograd.Function):
    """Passes on a link's addends, whose gradient is the products', and so gives the weight's.

    `factor` is a list that receives, after the last step, all that the weight has multiplied.
    """

    @staticmethod
    def forward(ctx: Any, addends: Tensor, weight: Tensor, factor: list[Tensor]) -> Tensor:
        ctx.factor = factor
        return addends.view_as(addends)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_products: Tensor) -> tuple[Tensor | None, ...]:
        (factor,) = ctx.factor
        return d_products, d_products.flatten(0, 1).T @ factor, None
