"""An LSTM's time step in tensor operations, and the pass over time that a GPU makes of it."""

import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.layout import TimeMajor
from seqloom.nn.fusion import Tensors
from seqloom.nn.scan import Link, ProductOf, scan


def advance(gates: Tensor, cell: Tensor, peepholes: Tensors = ()) -> tuple[Tensor, Tensor]:
    """Return the output before any projection, and the new cell, from the gates' products.

    Any peepholes are those of the input, forget and output gates.
    """
    i, f, g, o = gates.unflatten(1, (4, -1)).unbind(1)
    if peepholes:
        i = i + peepholes[0] * cell
        f = f + peepholes[1] * cell
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    if peepholes:
        o = o + peepholes[2] * cell
    return o.sigmoid() * cell.tanh(), cell


def _step(state: Tensors, product_of: ProductOf, gates: Tensor, *peepholes: Tensor) -> Tensors:
    hidden, cell = state
    return advance(gates + product_of(0, hidden), cell, peepholes)


def fused_recurrence(
    x: Tensor,
    output: Tensor,
    cell: Tensor,
    incoming: Tensor,
    recurrent: Tensor,
    bias: Tensor,
    projection: Tensor | None,
    peepholes: Tensor | None,
    layout: TimeMajor,
) -> Tensors:
    """Compute what `Recurrence` does.

    A projection is folded into the recurrent weight, which saves a launch in each direction of
    every step. The initial output is projected already, so its product joins the first input's.
    """
    gates = F.linear(x, incoming, bias)
    shared = () if peepholes is None else tuple(row.expand_as(cell) for row in peepholes)
    if projection is None:
        return scan(_step, layout, gates, (output, cell), [Link(recurrent, 0)], shared=shared)
    active = int(layout.sizes[0])  # the sequences that are not empty
    gates[:active] += F.linear(output[:active], recurrent)
    link = Link(recurrent @ projection, 0)
    initial = torch.zeros_like(cell), cell
    hidden, cells = scan(_step, layout, gates, initial, [link], shared=shared)
    return torch.cat([output, F.linear(hidden[len(cell) :], projection)]), cells
