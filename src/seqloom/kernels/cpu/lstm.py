"""One LSTM layer's pass over time, with a backward pass of its own.

The input's product is taken before the loop and the weights' gradients after it, each as one
large product. Gates are in PyTorch's order: input, forget, candidate, output.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.layout import Ints, Offsets, TimeMajor
from seqloom.kernels.cpu.kernel import Kernel, each_block, each_row, helper, sigmoid, tanh
from seqloom.kernels.cpu.products import add_product, by_weight, matmul, pack, weight_gradient
from seqloom.kernels.devices import Tensors, take, to_device


@helper
def split_gates(gates: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return views of the input, forget, candidate and output gates, each (rows, size)."""
    return (
        gates[:, :size],
        gates[:, size : 2 * size],
        gates[:, 2 * size : 3 * size],
        gates[:, 3 * size : 4 * size],
    )


@helper
def step_slices(starts: Offsets, sizes: Ints, t: int) -> tuple[slice, slice, slice]:
    """Return step t's rows in the history before it, in that after it, and among the inputs."""
    before = starts[t]
    now = starts[t + 1]
    position = now - starts[1]
    return (
        slice(before, before + sizes[t]),
        slice(now, now + sizes[t]),
        slice(position, position + sizes[t]),
    )


@helper
def advance_cells(
    gates: Tensor, c_old: Tensor, c_new: Tensor, h: Tensor, peepholes: Tensor | None
) -> None:
    """Turn one step's `gates` into their activations, and write its cells and its outputs."""
    i, f, g, o = split_gates(gates, c_new.shape[1])
    for r in each_row(c_new):
        for u in each_block(c_new):
            if peepholes is not None:
                i[r, u] += peepholes[0, u] * c_old[r, u]
                f[r, u] += peepholes[1, u] * c_old[r, u]
            i[r, u] = sigmoid(i[r, u])
            f[r, u] = sigmoid(f[r, u])
            g[r, u] = tanh(g[r, u])
            c_new[r, u] = f[r, u] * c_old[r, u] + i[r, u] * g[r, u]
        for u in each_block(c_new):
            if peepholes is not None:
                o[r, u] += peepholes[2, u] * c_new[r, u]
            o[r, u] = sigmoid(o[r, u])
            h[r, u] = o[r, u] * tanh(c_new[r, u])


advance_one_step = Kernel(advance_cells)


@helper
def retreat_cells(
    gradients: Tensors, gates: Tensor, c_old: Tensor, c_new: Tensor, peepholes: Tensor | None
) -> None:
    """Fill the gradient of one step's gates, and add to that of the cells before it."""
    d_gates, d_c_old, d_c_new, d_h = gradients
    i, f, g, o = split_gates(gates, c_new.shape[1])
    d_i, d_f, d_g, d_o = split_gates(d_gates, c_new.shape[1])
    for r in each_row(c_new):
        for u in each_block(c_new):
            tanh_c = tanh(c_new[r, u])
            d_tanh_c = d_h[r, u] * o[r, u]
            d_o[r, u] = d_tanh_c * tanh_c * (1 - o[r, u])
            d_cell = d_c_new[r, u] + d_tanh_c * (1 - tanh_c * tanh_c)
            if peepholes is not None:
                d_cell += d_o[r, u] * peepholes[2, u]
            d_candidate = d_cell * i[r, u]
            d_previous = d_cell * f[r, u]
            d_i[r, u] = d_candidate * g[r, u] * (1 - i[r, u])
            d_f[r, u] = d_previous * c_old[r, u] * (1 - f[r, u])
            d_g[r, u] = d_candidate * (1 - g[r, u] * g[r, u])
            if peepholes is not None:
                d_previous += d_i[r, u] * peepholes[0, u] + d_f[r, u] * peepholes[1, u]
            d_c_old[r, u] += d_previous


@Kernel
def _forward(
    gates: Tensor,
    cells: Tensor,
    hidden: Tensor,
    outputs: Tensor,
    recurrent: Tensor,
    projection: Tensor | None,
    peepholes: Tensor | None,
    starts: Offsets,
    sizes: Ints,
) -> None:
    """Fill the histories `cells` and `outputs`, and turn `gates` into their activations.

    `hidden` receives the outputs before the projection. Without one it is a view of `outputs`.
    """
    for t in range(len(sizes)):
        before, now, positions = step_slices(starts, sizes, t)
        add_product(gates[positions], outputs[before], recurrent, t)
        advance_cells(gates[positions], cells[before], cells[now], hidden[positions], peepholes)
        if projection is not None:
            add_product(outputs[now], hidden[positions], projection, t)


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
    starts: Offsets,
    sizes: Ints,
) -> None:
    """Carry `d_cells` and `d_outputs` back through time, and fill `d_gates`."""
    for t in range(len(sizes) - 1, -1, -1):
        before, now, positions = step_slices(starts, sizes, t)
        if projection is not None:
            add_product(d_hidden[positions], d_outputs[now], projection, t)
        d_step = d_gates[positions], d_cells[before], d_cells[now], d_hidden[positions]
        retreat_cells(d_step, gates[positions], cells[before], cells[now], peepholes)
        add_product(d_outputs[before], d_gates[positions], recurrent, t)


def history(initial: Tensor, positions: int) -> Tensor:
    """Allocate a (sequences + positions, width) history: the initial state, followed by zeros."""
    return F.pad(initial, (0, 0, 0, positions))


def before_each(history: Tensor, layout: TimeMajor) -> Tensor:
    """Return, for each position, the row of a history that came before it."""
    is_even = layout.lengths.min() == layout.longest
    return history[: -len(layout.lengths)] if is_even else take(history, layout.previous)


class Recurrence(torch.autograd.Function):
    """Runs one layer over time, and returns its outputs and the final state.

    `x` is (positions, input_size). The initial `output` and `cell` have a row for each sequence,
    the longest first.
    """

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
        sequences, hidden_size = cell.shape
        gates = by_weight(x, incoming, bias)  # (positions, 4 * hidden_size)
        outputs = history(output, len(x))
        cells = history(cell, len(x))
        hidden = outputs[sequences:] if projection is None else x.new_empty(len(x), hidden_size)
        _forward(
            gates,
            cells,
            hidden,
            outputs,
            pack(recurrent.T),
            None if projection is None else pack(projection.T),
            peepholes,
            layout.starts,
            layout.sizes,
        )
        ctx.layout = layout
        unprojected = None if projection is None else hidden
        ctx.save_for_backward(
            x, gates, cells, unprojected, outputs, incoming, recurrent, projection, peepholes
        )
        final = torch.cat([take(outputs, layout.final), take(cells, layout.final)], dim=1)
        return outputs[sequences:], final

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_y: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        x, gates, cells, hidden, outputs, incoming, recurrent, projection, peepholes = (
            ctx.saved_tensors
        )
        layout = ctx.layout
        sequences = len(layout.lengths)
        d_outputs = torch.cat([torch.zeros_like(outputs[:sequences]), d_y])
        d_cells = torch.zeros_like(cells)
        d_ends = d_final.tensor_split([outputs.shape[1]], dim=1)
        for d_history, d_end in zip((d_outputs, d_cells), d_ends, strict=True):
            d_history.index_add_(0, to_device(layout.final, x.device), d_end)
        d_gates = torch.empty_like(gates)
        d_hidden = d_outputs[sequences:] if projection is None else torch.zeros_like(hidden)
        _backward(
            d_gates,
            d_cells,
            d_hidden,
            d_outputs,
            gates,
            cells,
            pack(recurrent),
            None if projection is None else pack(projection),
            peepholes,
            layout.starts,
            layout.sizes,
        )
        d_peepholes = None
        if peepholes is not None:
            d_i, d_f, _, d_o = d_gates.chunk(4, dim=1)
            c_old = before_each(cells, layout)
            c_new = cells[sequences:]
            d_peepholes = torch.stack(
                [(d_i * c_old).sum(0), (d_f * c_old).sum(0), (d_o * c_new).sum(0)]
            )
        d_x = matmul(d_gates, incoming) if ctx.needs_input_grad[0] else None
        d_output = d_outputs[:sequences]
        d_cell = d_cells[:sequences]
        d_incoming = weight_gradient(d_gates, x)
        d_recurrent = weight_gradient(d_gates, before_each(outputs, layout))
        d_bias = d_gates.sum(0)
        d_projection = (
            None if projection is None else weight_gradient(d_outputs[sequences:], hidden)
        )
        return (
            d_x,
            d_output,
            d_cell,
            d_incoming,
            d_recurrent,
            d_bias,
            d_projection,
            d_peepholes,
            None,
        )
