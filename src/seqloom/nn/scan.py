"""A recurrence as a GPU runs it: a fused step after another, and nothing between them.

The host has to launch each step, and that takes longer than the step. So every step is the same
call: ended sequences run on unseen, and the gradient goes back through time in a loop of its own,
where autograd would keep a node for each step and add up each weight's gradient in each.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.layout import TimeMajor
from seqloom.nn.fusion import Fused, Tensors
from seqloom.nn.indexing import to_device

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


def scan(
    step: Step,
    layout: TimeMajor,
    x: Tensor,
    initial: Tensors,
    links: Sequence[Link],
    shared: Tensors = (),
    constants: Tensors = (),
) -> Tensors:
    """Call `step(state, product_of, x, *constants, *shared)` at each time, for the next state.

    `x` is (positions, width), of which a step gets (sequences, width). The `initial` state has a
    row for each sequence, the longest first. Every step gets the same `shared` tensors, and the
    same `constants`, which take no gradient. The result is the history of each part of the state.
    """
    steps, sequences = layout.longest, len(layout.lengths)
    cells = layout.times * sequences + layout.ranks[layout.rows]  # of the (time, sequences) grid
    is_padded = len(cells) < steps * sequences
    if is_padded:
        x = x.new_zeros(steps * sequences, x.shape[1]).index_copy_(0, to_device(cells, x.device), x)
    x = x.unflatten(0, (steps, sequences))
    plan, weights = _Plan(step, links, constants, len(initial)), tuple(x.weight for x in links)
    if Fused.has_compiler:
        grids = _ThroughTime.apply(plan, x, *initial, *weights, *shared)
    else:  # an operation at a time, autograd is the faster
        grids, _ = plan.unroll(partial(_forward, step, weights, constants, shared), x, initial)
    if not is_padded:
        return grids
    real = to_device(np.concatenate([np.arange(sequences), sequences + cells]), x.device)
    return tuple(grid.index_select(0, real) for grid in grids)


@dataclass(frozen=True)
class _Plan:
    step: Step
    links: Sequence[Link]
    constants: Tensors
    parts: int
    """The number of tensors in the state."""

    def split(self, tensors: Tensors) -> tuple[Tensors, Tensors, Tensors]:
        """Cut off a tensor for each part of the state, and then one for each link."""
        end = self.parts + len(self.links)
        return tensors[: self.parts], tensors[self.parts : end], tensors[end:]

    def unroll(self, forward: Step, x: Tensor, state: Tensors) -> tuple[Tensors, list[Tensor]]:
        """Return each part's grid of ((1 + time) * sequences, width), and all the products."""
        states = [state]
        products: list[Tensor] = []
        for inputs in x:
            state, own_products, _ = self.split(forward(state, (inputs,)))
            states.append(state)
            products += own_products
        return tuple(map(torch.cat, zip(*states, strict=True))), products


class _ThroughTime(torch.autograd.Function):
    """Takes a (time, sequences, width) input, the first state, the weights and what is shared."""

    @staticmethod
    def forward(ctx: Any, plan: _Plan, x: Tensor, *tensors: Tensor) -> Tensors:
        state, weights, shared = plan.split(tensors)
        x, state = x.contiguous(), tuple(part.contiguous() for part in state)
        forward = _fused(_forward, plan.step).repeated(weights, plan.constants, shared)
        grids, products = plan.unroll(forward, x, state)
        ctx.plan, ctx.shared_count = plan, len(shared)
        ctx.save_for_backward(x, *grids, *weights, *shared, *products)
        return grids

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *d_grids: Tensor) -> tuple[Tensor | None, ...]:
        plan: _Plan = ctx.plan
        x, *tensors = ctx.saved_tensors
        grids, weights, rest = plan.split(tuple(tensors))
        shared, products = rest[: ctx.shared_count], rest[ctx.shared_count :]
        sequences, count = x.shape[1], len(weights)
        states, d_histories = (_by_time(parts, sequences) for parts in (grids, d_grids))
        backward = _fused(_backward, plan.step).repeated(weights, plan.constants, shared)
        d_state, d_shared = (tuple(y.new_zeros(y.shape) for y in ys) for ys in (states[0], shared))
        per_step = []
        with torch.autocast(x.device.type, enabled=False):
            for t, inputs in reversed(list(enumerate(x))):
                seen = states[t], products[t * count : (t + 1) * count], (inputs,)
                results = backward(*seen, d_histories[t + 1], d_state, d_shared)
                d_state, d_products, rest = plan.split(results)
                per_step.append((rest[0], *d_products))
                d_shared = rest[1:]
            d_x, *d_by_link = map(torch.cat, zip(*reversed(per_step), strict=True))
            d_weights = [
                d.T @ (grids[source][sequences:] if is_current else grids[source][:-sequences])
                for d, (_, source, is_current) in zip(d_by_link, plan.links, strict=True)
            ]
        d_initial = torch._foreach_add(d_state, d_histories[0])
        return None, d_x.view_as(x), *d_initial, *d_weights, *d_shared


def _by_time(grids: Tensors, sequences: int) -> list[Tensors]:
    return list(zip(*(grid.contiguous().split(sequences) for grid in grids), strict=True))


@cache
def _fused(direction: Callable[..., Tensors], step: Step) -> Fused:
    return Fused(partial(direction, step))


def _forward(
    step: Step, weights: Tensors, constants: Tensors, shared: Tensors, state: Tensors, x: Tensors
) -> Tensors:
    """Return the next state, and each link's product."""
    products = {}

    def product_of(link: int, h: Tensor) -> Tensor:
        products[link] = F.linear(h, weights[link])
        return products[link]

    state = step(state, product_of, *x, *constants, *shared)
    return *state, *(products[link] for link in range(len(weights)))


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
) -> Tensors:
    """Go back through a step, which is computed again from its products.

    The state that it made has a gradient from its place in the history, and one from later steps.
    Return those of the state before, the products and the input, and `d_shared` with its share.
    """

    def again(state: Tensors, products: Tensors, x: Tensors, shared: Tensors) -> Tensors:
        def product_of(link: int, h: Tensor) -> Tensor:
            return _KnownProduct.apply(products[link], h, weights[link])

        return step(state, product_of, *x, *constants, *shared)

    pull_back = torch.func.vjp(again, state, products, x, shared)[1]
    d_state, d_products, d_x, share = pull_back(_sums(d_history, d_later))
    return *d_state, *d_products, *d_x, *_sums(d_shared, share)


def _sums(xs: Tensors, ys: Tensors) -> Tensors:
    return tuple(x + y for x, y in zip(xs, ys, strict=True))


class _KnownProduct(torch.autograd.Function):
    """Stands for `F.linear(h, weight)`, whose value is given, and leaves the weight out of it."""

    @staticmethod
    def forward(product: Tensor, h: Tensor, weight: Tensor) -> Tensor:
        return product.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Tensors, output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(ctx: Any, d_product: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        return d_product, d_product @ weight, None
