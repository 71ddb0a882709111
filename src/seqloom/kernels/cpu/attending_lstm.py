"""An LSTM that attends to a memory at each step, and reads what it found at the next.

It is one compiled loop over time each way, as in `lstm.py`. `AttentionLayer.run_steps`, in GNMT, is
the reference. Row r of every step attends to the r-th sentence of the memory.
"""

from typing import Any

import torch
from torch import Tensor

from seqloom.data.layout import RowMajor, TimeMajor
from seqloom.kernels.cpu.kernel import as_arrays, each_block, exp, helper, highest, larger, total
from seqloom.kernels.cpu.lstm import advance_cells, before_each, history, retreat_cells, step_slices
from seqloom.kernels.cpu.products import add_product, pack, weight_gradient
from seqloom.kernels.cpu.products.packing import divide_up
from seqloom.kernels.cpu.simd import VECTOR_WIDTH, horizontal_sum
from seqloom.kernels.numba_internals import jit

_UNSEEN = -1e30


@helper
def _dot(x: Any, y: Any) -> Any:
    products: Any = 0.0
    for u in each_block(x):
        products = products + x[u] * y[u]
    return horizontal_sum(products)


@helper
def _add_scaled(out: Any, x: Any, factor: Any) -> None:
    for u in each_block(out):
        out[u] += x[u] * factor


@helper
def _softmax(scores: Any) -> None:
    peak: Any = _UNSEEN
    mass: Any = 0.0
    for u in each_block(scores):
        peak = larger(scores[u], peak)
    peak = highest(peak)
    for u in each_block(scores):
        scores[u] = exp(scores[u] - peak)
        mass = mass + scores[u]
    for u in each_block(scores):
        scores[u] = scores[u] / total(mass)


@jit(error_model="numpy", counts_references=False)
def _forward(
    gates: Any, cells: Any, found: Any, shares: Any, weights: Any, memory: Any, times: Any
) -> None:
    """Fill the histories `cells` and `found`, and each position's `shares` of attention."""
    keys, values, offsets = memory
    width = cells.shape[1]
    for t in range(len(times[1])):
        before, now, positions = step_slices(times[0], times[1], t)
        add_product(gates[positions], found[before], weights, t)
        contexts, outputs = found[now, :width], found[now, width:]
        advance_cells(gates[positions], cells[before], cells[now], outputs, None)
        for r in range(len(outputs)):
            own, first = shares[positions.start + r], offsets[r]
            for j in range(offsets[r + 1] - first):
                own[j] = _dot(outputs[r], keys[first + j])
            _softmax(own)
            for j in range(offsets[r + 1] - first):
                _add_scaled(contexts[r], values[first + j], own[j])


@jit(error_model="numpy", counts_references=False)
def _backward(gradients: Any, saved: Any, weights: Any, memory: Any, times: Any) -> None:
    d_gates, d_cells, d_found, d_keys, d_values = gradients
    gates, cells, found, shares = saved
    keys, values, offsets = memory
    width = cells.shape[1]
    for t in range(len(times[1]) - 1, -1, -1):
        before, now, positions = step_slices(times[0], times[1], t)
        contexts, outputs = found[now, :width], found[now, width:]
        d_contexts, d_outputs = d_found[now, :width], d_found[now, width:]
        for r in range(len(outputs)):
            mean = _dot(d_contexts[r], contexts[r])
            for place in range(offsets[r], offsets[r + 1]):
                share = shares[positions.start + r, place - offsets[r]]
                d_score = share * (_dot(d_contexts[r], values[place]) - mean)
                _add_scaled(d_values[place], d_contexts[r], share)
                _add_scaled(d_keys[place], outputs[r], d_score)
                _add_scaled(d_outputs[r], keys[place], d_score)
        d_step = d_gates[positions], d_cells[before], d_cells[now], d_outputs
        retreat_cells(d_step, gates[positions], cells[before], cells[now], None)
        add_product(d_found[before], d_gates[positions], weights, t)


class AttendingRecurrence(torch.autograd.Function):
    """Returns each position's context beside its output, as (positions, 2 x width).

    `gates` has what the tokens add, `weights` multiplies the last context beside the last output,
    and `keys` are already scaled.
    """

    @staticmethod
    def forward(
        ctx: Any,
        gates: Tensor,
        state: Tensor,
        weights: Tensor,
        keys: Tensor,
        values: Tensor,
        sources: RowMajor,
        targets: TimeMajor,
    ) -> Tensor:
        output, cell = state.chunk(2, dim=1)
        gates, keys, values = gates.clone(), keys.contiguous(), values.contiguous()
        cells = history(cell, len(gates))
        found = history(torch.cat([torch.zeros_like(output), output], dim=1), len(gates))
        longest = divide_up(sources.longest, VECTOR_WIDTH) * VECTOR_WIDTH
        saved = gates, cells, found, gates.new_full((len(gates), longest), _UNSEEN)
        memory = as_arrays((keys, values, sources.offsets))
        _forward(*as_arrays(saved), pack(weights.T), memory, (targets.starts, targets.sizes))
        ctx.save_for_backward(*saved, weights, keys, values)
        ctx.layouts = sources, targets
        return found[len(state) :]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        *saved, weights, keys, values = ctx.saved_tensors
        gates, cells, found, _ = saved
        sources, targets = ctx.layouts
        rows, width = len(targets.lengths), cells.shape[1]
        d_gates = torch.empty_like(gates)
        d_found = torch.cat([torch.zeros_like(found[:rows]), d_out])
        d_cells, d_keys, d_values = map(torch.zeros_like, (cells, keys, values))
        arrays = as_arrays(((d_gates, d_cells, d_found, d_keys, d_values), tuple(saved)))
        memory = as_arrays((keys, values, sources.offsets))
        _backward(*arrays, pack(weights), memory, (targets.starts, targets.sizes))
        d_state = torch.cat([d_found[:rows, width:], d_cells[:rows]], dim=1)
        d_weights = weight_gradient(d_gates, before_each(found, targets))
        return d_gates, d_state, d_weights, d_keys, d_values, None, None
