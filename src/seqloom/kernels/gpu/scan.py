"""A recurrence as a GPU runs it: a fused step after another, and nothing between them.

The host has to launch each step, and that takes longer than the step. So every step is the same
call: ended sequences run on unseen, and the gradient goes back through time in a loop of its own,
where autograd would keep a node for each step and add up each weight's gradient in each.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.layout import TimeMajor
from seqloom.kernels.devices import Groups, Tensors, grouped, to_device, with_rows
from seqloom.kernels.gpu.fusion import Fused
from seqloom.kernels.gpu.graphs import may_replay, replayed, rounded
from seqloom.kernels.torch_internals import foreach, outside_compiler

Step = Callable[..., Tensors]
ProductOf = Callable[[int, Tensor], Tensor]
"""Multiplies by the weight of the link with that number. A step does so once for each link."""


class Link(NamedTuple):
    """A weight that each step multiplies a part of the state by, as in `F.linear`."""

    weight: Tensor
    source: int
    """The place of that part in the state."""
    is_current: bool = False
    """Whether it reads what the step itself has computed, and not the state before it."""


@outside_compiler  # for a layer inside a model that its user has compiled
def scan(
    step: Step,
    layout: TimeMajor,
    x: Tensor,
    initial: Tensors,
    links: Sequence[Link],
    *,
    constants: Tensors = (),
    shared: Tensors = (),
) -> Tensors:
    """Call `step(state, product_of, x, *constants, *shared)` at each time, for the next state.

    `x` is (positions, width), of which a step gets (sequences, width). The `initial` state has a
    row for each sequence, the longest first. Every step gets the same `constants`, which take no
    gradient, and `shared` tensors, which do. They have a row for each sequence too, and a step
    must stay finite on rows of zeros. The result is the history of each part of the state.
    """
    steps, sequences = layout.longest, len(layout.lengths)
    if may_replay():
        steps, sequences = rounded(steps, 8), rounded(sequences, 4)
        initial, constants, shared = (
            tuple(with_rows(y, sequences) for y in ys) for ys in (initial, constants, shared)
        )
    cells = layout.times * sequences + layout.ranks[layout.rows]  # of the (time, sequences) grid
    is_padded = len(cells) < steps * sequences
    if is_padded:
        x = x.new_zeros(steps * sequences, x.shape[1]).index_copy_(0, to_device(cells, x.device), x)
    x = x.unflatten(0, (steps, sequences))
    weights = tuple(link.weight for link in links)
    if Fused.has_compiler and torch.is_grad_enabled():
        groups = initial, weights, shared, constants
        plan = _Plan(step, tuple(link[1:] for link in links), tuple(map(len, groups)))
        grids = replayed(_ThroughTime.apply, plan, x, *chain(*groups))
    elif Fused.has_compiler:
        grids = _unroll(_fused(_forward, step).repeated(weights, constants, shared), x, initial)
    else:  # an operation at a time, autograd is the faster
        grids = _unroll(partial(_forward, step, weights, constants, shared), x, initial)
    if not is_padded:
        return grids
    real = to_device(np.append(np.arange(len(layout.lengths)), sequences + cells), x.device)
    return tuple(grid.index_select(0, real) for grid in grids)


def _unroll(
    forward: Callable[..., Groups], x: Tensor, state: Tensors, kept: list[Tensor] | None = None
) -> Tensors:
    """Return each part of the state as ((1 + time) * sequences, width). Add products to `kept`."""
    states = [tuple(part.contiguous() for part in state)]
    for inputs in x.contiguous():
        state, products = forward(states[-1], (inputs,))
        states.append(state)
        if kept is not None:
            kept += products
    return tuple(map(torch.cat, zip(*states, strict=True)))


class _Plan(NamedTuple):
    step: Step
    wiring: tuple[tuple[int, bool], ...]
    """Each link's `source` and `is_current`."""
    sizes: tuple[int, ...]
    """The numbers of tensors in the state, of weights, of shared tensors and of constants."""


class _ThroughTime(torch.autograd.Function):
    """Takes a (time, sequences, width) input, and then the groups that the plan counts."""

    @staticmethod
    def forward(ctx: Any, plan: _Plan, x: Tensor, *tensors: Tensor) -> Tensors:
        initial, weights, shared, constants = grouped(tensors, plan.sizes)
        forward = _fused(_forward, plan.step).repeated(weights, constants, shared)
        products: list[Tensor] = []
        grids = _unroll(forward, x, initial, products)
        ctx.plan = plan
        ctx.save_for_backward(x, *grids, *weights, *shared, *constants, *products)
        return grids

    @staticmethod
    @outside_compiler
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *d_grids: Tensor) -> tuple[Tensor | None, ...]:
        step, links, sizes = ctx.plan
        x, *saved = ctx.saved_tensors
        steps, sequences, _ = x.shape
        grids, weights, shared, constants, *products = grouped(
            saved, [*sizes, *[len(links)] * steps]
        )
        inputs, states, d_histories = (
            _by_time(parts, sequences) for parts in ((x.flatten(0, 1),), grids, d_grids)
        )
        backward = _fused(_backward, step).repeated(weights, constants, shared)
        d_state, d_shared = (tuple(y.new_zeros(y.shape) for y in ys) for ys in (states[0], shared))
        d_inputs: list[Tensor] = []
        d_by_link: list[list[Tensor]] = [[] for _ in links]
        d_weights = []
        with torch.autocast(x.device.type, enabled=False):
            for t in reversed(range(steps)):
                d_state, d_products, d_input, d_shared = backward(
                    states[t], products[t], inputs[t], d_histories[t + 1], d_state, d_shared
                )
                d_inputs += d_input
                for column, d_product in zip(d_by_link, d_products, strict=True):
                    column.append(d_product)
            for source, is_current in links:
                factor = grids[source][sequences:] if is_current else grids[source][:-sequences]
                d_weights.append(torch.cat(d_by_link.pop(0)[::-1]).T @ factor)
        d_initial = foreach.add(d_state, d_histories[0])
        d_x, d_constants = torch.stack(d_inputs[::-1]), [None] * len(constants)
        return None, d_x, *d_initial, *d_weights, *d_shared, *d_constants


def _by_time(grids: Tensors, sequences: int) -> Groups:
    return tuple(zip(*(grid.contiguous().split(sequences) for grid in grids), strict=True))


@cache
def _fused(direction: Callable[..., Groups], step: Step) -> Fused:
    return Fused(partial(direction, step))


def _forward(
    step: Step, weights: Tensors, constants: Tensors, shared: Tensors, state: Tensors, x: Tensors
) -> Groups:
    """Return the next state, and each link's product."""
    products = {}

    def product_of(link: int, h: Tensor) -> Tensor:
        products[link] = F.linear(h, weights[link])
        return products[link]

    state = step(state, product_of, *x, *constants, *shared)
    return state, tuple(products[link] for link in range(len(weights)))


def _backward(
    step: Step,
    weights: Tensors,
    constants: Tensors,
    shared: Tensors,
    state: Tensors,
    products: Tensors,
    x: Tensors,
    d_history: Tensors,
    d_later: Tensors,
    d_shared: Tensors,
) -> Groups:
    """Go back through a step, which is computed again from its products.

    The state that it made has a gradient from its place in the history, and one from later steps.
    Return those of the state before, the products and the input, and `d_shared` with its share.
    """
    state, products, x, shared = groups = [
        tuple(y.detach().requires_grad_() for y in ys) for ys in (state, products, x, shared)
    ]

    def product_of(link: int, h: Tensor) -> Tensor:
        return _KnownProduct.apply(products[link], h, weights[link].detach())

    with torch.enable_grad():
        made = step(state, product_of, *x, *constants, *shared)
    pairs = zip(made, _sums(d_history, d_later), strict=True)
    outputs, d_outputs = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
    found = torch.autograd.grad(outputs, [*chain(*groups)], d_outputs, materialize_grads=True)
    d_state, d_products, d_x, share = grouped(found, [*map(len, groups)])
    return d_state, d_products, d_x, _sums(d_shared, share)


def _sums(xs: Tensors, ys: Tensors) -> Tensors:
    return tuple(x + y for x, y in zip(xs, ys, strict=True))


class _KnownProduct(torch.autograd.Function):
    """Stands for `F.linear(h, weight)`, whose value is given, and leaves the weight out of it."""

    @staticmethod
    def forward(ctx: Any, product: Tensor, h: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return product.clone()

    @staticmethod
    def backward(ctx: Any, d_product: Tensor) -> tuple[Tensor | None, ...]:
        return d_product, d_product @ ctx.weight, None
