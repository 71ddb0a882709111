"""An LSTM's pass over time on a GPU: cuDNN's, or a fused step after another."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.layout import TimeMajor
from seqloom.kernels.devices import Tensors, take
from seqloom.kernels.gpu.graphs import may_replay, replayed
from seqloom.kernels.gpu.scan import Link, ProductOf, Step, scan

_ALIGNMENT = 8  # rows of other widths get slower products

# Given to cuDNN a layer at a time, the weights are copied once a call, which is little.
warnings.filterwarnings("ignore", "RNN module weights are not part of single", module=__name__)


def cudnn_recurrence(
    x: Tensor, layout: TimeMajor, state: Tensor, weights: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """Run PyTorch's own operator with the weights of `torch.nn.LSTM`. Return the state too."""
    if layout.sizes[-1] == len(state):  # all have one length, as the windows of streams do
        is_odd = any(size % _ALIGNMENT for size in (x.shape[1], weights[1].shape[1]))
        has_projection = len(weights) > 4
        run = _aligned_lstm if is_odd and may_replay() and not has_projection else _lstm
        y, final = replayed(run, (len(state),) * layout.longest, x, state, *weights)
        return y, final
    sorted_state = take(state, layout.order)
    active = int(layout.sizes[0])  # the sequences that are not empty
    y, final = _lstm(layout.sizes.tolist(), x, sorted_state[:active], *weights)
    return y, take(torch.cat([final, sorted_state[active:]]), layout.ranks)


def _aligned_lstm(sizes: Sequence[int], x: Tensor, state: Tensor, *weights: Tensor) -> Tensors:
    """Add inputs and units whose weights are 0, so that they stay at 0."""
    width = state.shape[1] // 2

    def filled(y: Tensor, blocks: int = 1, dim: int = -1) -> Tensor:
        parts = y.movedim(dim, -1).unflatten(-1, (blocks, -1))
        return F.pad(parts, (0, -parts.shape[-1] % _ALIGNMENT)).flatten(-2).movedim(-1, dim)

    gates = [filled(filled(y) if y.dim() > 1 else y, 4, dim=0).contiguous() for y in weights]
    y, final = _lstm(sizes, filled(x), filled(state, 2), *gates)
    return y[:, :width], final.unflatten(1, (2, -1))[:, :, :width].flatten(1)


def _lstm(sizes: Sequence[int], x: Tensor, state: Tensor, *weights: Tensor) -> Tensors:
    output_size = weights[1].shape[1]
    initial = [x[None].contiguous() for x in state.split([output_size, len(weights[0]) // 4], 1)]
    # Autocast runs cuDNN's LSTM in float16 whatever its own type, and bfloat16 has no loss
    # scaling that would keep such gradients from underflowing.
    device = x.device.type
    may_lower = torch.get_autocast_dtype(device) == torch.float16
    with nullcontext() if may_lower else torch.autocast(device, enabled=False):
        y, output, cell = torch.lstm(
            x,
            torch.tensor(sizes),
            initial,
            weights,
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=torch.is_grad_enabled(),
            bidirectional=False,
        )
    return y, torch.cat([output[0], cell[0]], dim=1).to(state.dtype)


@cache
def _step_of(advance: Callable[..., Tensors]) -> Step:
    def step(state: Tensors, product_of: ProductOf, gates: Tensor, *peepholes: Tensor) -> Tensors:
        hidden, cell = state
        return advance(gates + product_of(0, hidden), cell, peepholes)

    return step


def fused_recurrence(
    advance: Callable[..., Tensors],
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
    """Compute what `Recurrence` does, from the equations in `advance`.

    A projection is folded into the recurrent weight, which saves a launch in each direction of
    every step. The initial output is projected already, so its product joins the first input's.
    """
    gates = F.linear(x, incoming, bias)
    shared = () if peepholes is None else tuple(row.expand_as(cell) for row in peepholes)
    if projection is None:
        initial, link = (output, cell), Link(recurrent, 0)
    else:
        active = int(layout.sizes[0])  # the sequences that are not empty
        gates[:active] += F.linear(output[:active], recurrent)
        initial, link = (torch.zeros_like(cell), cell), Link(recurrent @ projection, 0)
    outputs, cells = scan(_step_of(advance), layout, gates, initial, [link], shared=shared)
    if projection is not None:
        outputs = torch.cat([output, F.linear(outputs[len(cell) :], projection)])
    final = torch.cat([take(outputs, layout.final), take(cells, layout.final)], dim=1)
    return outputs[len(cell) :], final
