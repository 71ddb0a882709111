"""LSTM layers that spend nothing on padding."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from seqloom.data.layout import TimeMajor
from seqloom.kernels.cpu.dropout import dropout
from seqloom.kernels.cpu.linear import linear
from seqloom.kernels.cpu.lstm import Recurrence
from seqloom.kernels.devices import Tensors, on_gpu, pad, take, unpad
from seqloom.kernels.gpu.lstm import cudnn_recurrence, fused_recurrence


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


class LSTMLayer(nn.Module):
    """Runs one layer in one direction.

    Its state is (sequences, state_size), and holds each sequence's output followed by its cell.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        proj_size: int = 0,
        peepholes: bool = False,
        reverse: bool = False,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.output_size = proj_size or hidden_size
        self.reverse = reverse

        def uniform(*shape: int) -> nn.Parameter:
            bound = hidden_size**-0.5
            return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))

        self.incoming = uniform(4 * hidden_size, input_size)
        self.recurrent = uniform(4 * hidden_size, self.output_size)
        self.bias = nn.Parameter(torch.zeros(4 * hidden_size))
        self.projection = uniform(proj_size, hidden_size) if proj_size else None
        self.peepholes = nn.Parameter(torch.zeros(3 * hidden_size)) if peepholes else None

    @property
    def state_size(self) -> int:
        return self.output_size + self.hidden_size

    def forward(
        self, x: Tensor, layout: TimeMajor, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Map (positions, input_size) to (positions, output_size), and return the final state."""
        x = x.to(self.bias.dtype)
        if state is None:
            state = x.new_zeros(len(layout.lengths), self.state_size)
        if self.reverse:
            x = take(x, layout.reversal)
        # cuDNN is the faster on a GPU. On the CPU oneDNN needs padding, and is no faster with none.
        # It has no peepholes, and no projection but one that narrows.
        projection_suits = self.projection is None or self.output_size < self.hidden_size
        if on_gpu(x) and self.peepholes is None and projection_suits:
            y, state = self.run_cudnn(x, layout, state)
        else:
            y, state = self.run_kernels(x, layout, state)
        if self.reverse:
            y = take(y, layout.reversal)
        return y, state

    def run_kernels(self, x: Tensor, layout: TimeMajor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Run forwards in time through seqloom's kernels or, on a GPU, its fused steps."""
        recur = partial(fused_recurrence, advance) if on_gpu(x) else Recurrence.apply
        output, cell = self._split(take(state, layout.order))
        peepholes = None if self.peepholes is None else self.peepholes.view(3, -1)
        with torch.autocast(x.device.type, enabled=False):
            return recur(
                x,
                output,
                cell,
                self.incoming,
                self.recurrent,
                self.bias,
                self.projection,
                peepholes,
                layout,
            )

    def run_cudnn(self, x: Tensor, layout: TimeMajor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Run forwards in time through PyTorch's own operator, which knows no peepholes."""
        projection = [] if self.projection is None else [self.projection]
        weights = [self.incoming, self.recurrent, self.bias, torch.zeros_like(self.bias)]
        return cudnn_recurrence(x, layout, state, [*weights, *projection])

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Take one time step, from (sequences, input_size) to the output and the new state.

        It uses ordinary autograd operations, and serves for decoding and as the reference.
        """
        output, cell = self._split(state)
        gates = linear(x, self.incoming, self.bias) + linear(output, self.recurrent)
        peepholes = () if self.peepholes is None else self.peepholes.chunk(3)
        output, cell = advance(gates, cell, peepholes)
        if self.projection is not None:
            output = linear(output, self.projection)
        return output, torch.cat([output, cell], dim=1)

    def _split(self, state: Tensor) -> tuple[Tensor, Tensor]:
        return state[:, : self.output_size], state[:, self.output_size :]


def layout_of(x: Tensor, lengths: Tensor | Sequence[int] | None) -> TimeMajor:
    """Check a padded (sequences, time, features) input against its lengths, and lay it out."""
    if x.dim() != 3 or 0 in x.shape:
        raise ValueError(f"expected a 3-D input that is not empty, got shape {tuple(x.shape)}")
    rows, steps, _ = x.shape
    lengths = torch.full((rows,), steps) if lengths is None else torch.as_tensor(lengths).cpu()
    if lengths.shape != (rows,) or lengths.min() < 0 or not 0 < lengths.max() <= steps:
        raise ValueError(f"lengths must be {rows} numbers from 0 to {steps}, not all 0")
    return TimeMajor(lengths.numpy())


class LSTM(nn.Module):
    """Stacks LSTM layers for sequences of unequal length. It is used like `torch.nn.LSTM`.

    `forward` takes a padded input, optionally the state (h, c), and optionally each sequence's
    length. Outputs past a sequence's end are zero, and its final state is that at its own end.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        peepholes: bool = False,
    ) -> None:
        super().__init__()
        self.batch_first = batch_first
        self.dropout = dropout
        self.directions = 2 if bidirectional else 1
        self.output_size = proj_size or hidden_size
        self.hidden_size = hidden_size
        input_sizes = [input_size] + [self.directions * self.output_size] * (num_layers - 1)
        self.layers = nn.ModuleList(
            LSTMLayer(size, hidden_size, proj_size, peepholes, reverse=direction == 1)
            for size in input_sizes
            for direction in range(self.directions)
        )

    def forward(
        self,
        x: Tensor,
        state: tuple[Tensor, Tensor] | None = None,
        lengths: Tensor | Sequence[int] | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        padded = x if self.batch_first else x.transpose(0, 1)  # (sequences, time, input_size)
        layout = layout_of(padded, lengths)
        initial = [None] * len(self.layers) if state is None else torch.cat(state, dim=2)
        y = unpad(padded, layout)  # (positions, input_size)
        finals = []
        for first in range(0, len(self.layers), self.directions):
            if first > 0:
                y = dropout(y, self.dropout, self.training)
            outputs = []
            for index in range(first, first + self.directions):
                output, final = self.layers[index](y, layout, initial[index])
                outputs.append(output)
                finals.append(final)
            y = torch.cat(outputs, dim=1)  # (positions, directions * output_size)
        y = pad(y, layout, padded.shape[1])
        h, c = torch.stack(finals).split([self.output_size, self.hidden_size], dim=2)
        if not self.batch_first:
            y = y.transpose(0, 1)
        return y, (h, c)
