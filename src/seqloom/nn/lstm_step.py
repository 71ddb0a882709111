"""An LSTM's time step in tensor operations, and the pass over time that a GPU makes of it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.layout import TimeMajor
from seqloom.nn.fusion import Fused
from seqloom.nn.scan import Link, Links, Tensors, scan, twice


def advance(gates: Tensor, cell: Tensor, peepholes: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the output before any projection, and the new cell, from the gates' products."""
    i, f, g, o = gates.unflatten(1, (4, -1)).unbind(1)
    if peepholes is not None:
        peep_i, peep_f, peep_o = peepholes.unflatten(-1, (3, -1)).unbind(-2)
        i = i + peep_i * cell
        f = f + peep_f * cell
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    if peepholes is not None:
        o = o + peep_o * cell
    return o.sigmoid() * cell.tanh(), cell


@Fused
def _step(state: Tensors, links: Links, peepholes: Sequence[Tensor]) -> tuple[Tensors, Tensors]:
    hidden, cell = state
    return twice(*advance(F.linear(hidden, *links[0]), cell, *peepholes))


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
    inputs = [] if peepholes is None else [peepholes.flatten()]
    if projection is None:
        return scan(_step, layout, (output, cell), [Link(recurrent, 0, gates)], inputs)
    active = int(layout.sizes[0])  # the sequences that are not empty
    gates[:active] += F.linear(output[:active], recurrent)
    link = Link(recurrent @ projection, 0, gates)
    hidden, cells = scan(_step, layout, (torch.zeros_like(cell), cell), [link], inputs)
    return torch.cat([output, F.linear(hidden[len(cell) :], projection)]), cells
