"""One LSTM layer's pass over time, with a backward pass of its own.

The input's product is taken before the loop and the weights' gradients after it, each as one
large product. Gates are in PyTorch's order: input, forget, candidate, output.
"""

from typing import Any

import torch
from torch import Tensor

from seqloom.data.arrays import Ints
from seqloom.data.layout import TimeMajor
from seqloom.nn.indexing import take
from seqloom.nn.kernel import Kernel, each_block, each_row, helper, sigmoid, tanh
from seqloom.nn.product import add_product, pack


@helper
def split_gates(gates: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        gates[:, :size],
        gates[:, size : 2 * size],
        gates[:, 2 * size : 3 * size],
        gates[:, 3 * size : 4 * size],
    )


@helper
def step_slices(starts: Ints, sizes: Ints, t: int) -> tuple[slice, slice, slice]:
    """Step t's rows: in the history before it, in the history after it, and among the inputs."""
    before, now, position = starts[t], starts[t + 1], starts[t + 1] - starts[1]
    return (
        slice(before, before + sizes[t]),
        slice(now, now + sizes[t]),
        slice(position, position + sizes[t]),
    )


@Kernel
def _forward(
    gates: Tensor,
    cells: Tensor,
    hidden: Tensor,
    outputs: Tensor,
    recurrent: Tensor,
    projection: Tensor | None,
    peepholes: Tensor | None,
    starts: Ints,
    sizes: Ints,
) -> None:
    for t in range(len(sizes)):
        before, now, at = step_slices(starts, sizes, t)
        add_product(gates[at], outputs[before], recurrent)
        i, f, g, o = split_gates(gates[at], cells.shape[1])
        old, new, m = cells[before], cells[now], hidden[at]
        for r in each_row(new):
            for u in each_block(new):
                if peepholes is not None:
                    i[r, u] += peepholes[0, u] * old[r, u]
                    f[r, u] += peepholes[1, u] * old[r, u]
                i[r, u], f[r, u], g[r, u] = sigmoid(i[r, u]), sigmoid(f[r, u]), tanh(g[r, u])
                new[r, u] = f[r, u] * old[r, u] + i[r, u] * g[r, u]
            for u in each_block(new):
                if peepholes is not None:
                    o[r, u] += peepholes[2, u] * new[r, u]
                o[r, u] = sigmoid(o[r, u])
                m[r, u] = o[r, u] * tanh(new[r, u])
        if projection is not None:
            add_product(outputs[now], m, projection)


@Kernel
def _backward(
    d_gates: Tensor,
    d_cells: Tensor,
    d_hidden: Tensor,
    d_outputs: Tensor,
    gates: Tensor,
    cells: Tensor,
    recurrent: Tensor,
    projection: Tensor | None,
    peepholes: Tensor | None,
    starts: Ints,
    sizes: Ints,
) -> None:
    for t in range(len(sizes) - 1, -1, -1):
        before, now, at = step_slices(starts, sizes, t)
        d_old, d_new, d_m = d_cells[before], d_cells[now], d_hidden[at]
        if projection is not None:
            add_product(d_m, d_outputs[now], projection)
        i, f, g, o = split_gates(gates[at], cells.shape[1])
        d_i, d_f, d_g, d_o = split_gates(d_gates[at], cells.shape[1])
        old, new = cells[before], cells[now]
        for r in each_row(new):
            for u in each_block(new):
                squashed, through = tanh(new[r, u]), d_m[r, u] * o[r, u]
                d_o[r, u] = through * squashed * (1 - o[r, u])
                d_c = d_new[r, u] + through * (1 - squashed * squashed)
                if peepholes is not None:
                    d_c += d_o[r, u] * peepholes[2, u]
                written, kept = d_c * i[r, u], d_c * f[r, u]
                d_i[r, u] = written * g[r, u] * (1 - i[r, u])
                d_f[r, u] = kept * old[r, u] * (1 - f[r, u])
                d_g[r, u] = written * (1 - g[r, u] * g[r, u])
                if peepholes is not None:
                    kept += d_i[r, u] * peepholes[0, u] + d_f[r, u] * peepholes[1, u]
                d_old[r, u] += kept
        add_product(d_outputs[before], d_gates[at], recurrent)


def history(initial: Tensor, positions: int) -> Tensor:
    """Room for a state's history, zero but for the initial state in front."""
    return torch.cat([initial, initial.new_zeros(positions, initial.shape[1])])


class Recurrence(torch.autograd.Function):
    """From the input and the initial state to the histories of the output and the cell."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        output: Tensor,
        cell: Tensor,
        incoming: Tensor,
        recurrent: Tensor,
        bias: Tensor,
        projection: Tensor | None,
        peepholes: Tensor | None,
        layout: TimeMajor,
    ) -> tuple[Tensor, Tensor]:
        gates = torch.addmm(bias, x, incoming.T)
        outputs, cells = history(output, len(x)), history(cell, len(x))
        hidden = outputs[len(cell) :] if projection is None else x.new_empty(len(x), cell.shape[1])
        packed = pack(recurrent.T), None if projection is None else pack(projection.T)
        _forward(gates, cells, hidden, outputs, *packed, peepholes, layout.starts, layout.sizes)
        ctx.layout = layout
        unprojected = None if projection is None else hidden
        ctx.save_for_backward(
            x, gates, cells, unprojected, outputs, incoming, recurrent, projection, peepholes
        )
        return outputs, cells

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_outputs: Tensor, d_cells: Tensor) -> tuple[Tensor | None, ...]:
        x, gates, cells, hidden, outputs, incoming, recurrent, projection, peepholes = (
            ctx.saved_tensors
        )
        layout, rows = ctx.layout, len(cells) - len(x)
        d_outputs = d_outputs.clone(memory_format=torch.contiguous_format)
        d_cells = d_cells.clone(memory_format=torch.contiguous_format)
        d_gates = torch.empty_like(gates)
        d_hidden = d_outputs[rows:] if projection is None else torch.zeros_like(hidden)
        packed = pack(recurrent), None if projection is None else pack(projection)
        _backward(
            *(d_gates, d_cells, d_hidden, d_outputs, gates, cells),
            *(*packed, peepholes, layout.starts, layout.sizes),
        )
        d_peepholes = None
        if peepholes is not None:
            d_i, d_f, _, d_o = d_gates.chunk(4, dim=1)
            old = take(cells, layout.previous)
            pairs = (d_i, old), (d_f, old), (d_o, cells[rows:])
            d_peepholes = torch.stack([(d_gate * cell).sum(0) for d_gate, cell in pairs])
        return (
            d_gates @ incoming if ctx.needs_input_grad[0] else None,
            d_outputs[:rows],
            d_cells[:rows],
            d_gates.T @ x,
            d_gates.T @ take(outputs, layout.previous),
            d_gates.sum(0),
            None if projection is None else d_outputs[rows:].T @ hidden,
            d_peepholes,
            None,
        )
