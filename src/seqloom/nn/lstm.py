"""LSTM layers that spend nothing on padding."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from seqloom.data.layout import TimeMajor
from seqloom.nn.dropout import dropout
from seqloom.nn.indexing import pad, take, unpad
from seqloom.nn.lstm_cell import Recurrence

# Given to cuDNN a layer at a time, the weights are copied once a call, which is little.
warnings.filterwarnings("ignore", "RNN module weights are not part of single", module=__name__)


class LSTMLayer(nn.Module):
    """One layer in one direction. Its state is a row a sequence: the output, then the cell."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        proj_size: int = 0,
        peepholes: bool = False,
        reverse: bool = False,
    ) -> None:
        super().__init__()
        self.hidden_size, self.output_size = hidden_size, proj_size or hidden_size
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
        """The output at each position of `layout`, and each sequence's final state."""
        x = x.to(self.bias.dtype)
        if state is None:
            state = x.new_zeros(len(layout.lengths), self.state_size)
        if self.reverse:
            x = take(x, layout.reversal)
        # cuDNN is the faster on a GPU. On the CPU oneDNN needs padding, and is no faster with none.
        covered = self.peepholes is None and self.output_size <= self.hidden_size
        run = self.fused if x.is_cuda and covered else self.tuned
        y, state = run(x, layout, state)
        return take(y, layout.reversal) if self.reverse else y, state

    def tuned(self, x: Tensor, layout: TimeMajor, state: Tensor) -> tuple[Tensor, Tensor]:
        output, cell = self._split(take(state, layout.order))
        weights = self.incoming, self.recurrent, self.bias, self.projection
        peepholes = None if self.peepholes is None else self.peepholes.view(3, -1)
        with torch.autocast(x.device.type, enabled=False):
            outputs, cells = Recurrence.apply(x, output, cell, *weights, peepholes, layout)
        final = torch.cat([take(outputs, layout.final), take(cells, layout.final)], dim=1)
        return outputs[len(state) :], final

    def fused(self, x: Tensor, layout: TimeMajor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The same through PyTorch's own operator, which knows no peepholes."""
        ordered, active = take(state, layout.order), int(layout.sizes[0])
        initial = [part[None].contiguous() for part in self._split(ordered[:active])]
        biases = self.bias, torch.zeros_like(self.bias)
        weights: list[Tensor] = [self.incoming, self.recurrent, *biases]
        weights += [] if self.projection is None else [self.projection]
        sizes = torch.from_numpy(layout.sizes)
        y, output, cell = torch.lstm(x, sizes, initial, weights, True, 1, 0.0, self.training, False)
        final = torch.cat([output[0], cell[0]], dim=1).to(state.dtype)
        return y, take(torch.cat([final, ordered[active:]]), layout.ranks)

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One time step in ordinary autograd operations: for decoding, and as the reference."""
        output, cell = self._split(state)
        gates = torch.addmm(self.bias, x, self.incoming.T) + output @ self.recurrent.T
        i, f, g, o = gates.chunk(4, dim=1)
        if self.peepholes is not None:
            peep_i, peep_f, peep_o = self.peepholes.chunk(3)
            i, f = i + peep_i * cell, f + peep_f * cell
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        if self.peepholes is not None:
            o = o + peep_o * cell
        output = o.sigmoid() * cell.tanh()
        if self.projection is not None:
            output = output @ self.projection.T
        return output, torch.cat([output, cell], dim=1)

    def _split(self, state: Tensor) -> tuple[Tensor, Tensor]:
        return state[:, : self.output_size], state[:, self.output_size :]


def layout_of(x: Tensor, lengths: Tensor | Sequence[int] | None) -> TimeMajor:
    """The layout of a padded (sequence, time, feature) input."""
    if x.dim() != 3 or 0 in x.shape:
        raise ValueError(f"expected a 3-D input that is not empty, got shape {tuple(x.shape)}")
    rows, steps, _ = x.shape
    given = torch.full((rows,), steps) if lengths is None else torch.as_tensor(lengths).cpu()
    if given.shape != (rows,) or given.min() < 0 or not 0 < given.max() <= steps:
        raise ValueError(f"lengths must be {rows} numbers from 0 to {steps}, not all 0")
    return TimeMajor(given.numpy())


class LSTM(nn.Module):
    """A stack of LSTM layers, used like `torch.nn.LSTM`, for sequences of unequal length.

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
        self.batch_first, self.dropout = batch_first, dropout
        self.directions = 2 if bidirectional else 1
        self.output_size, self.hidden_size = proj_size or hidden_size, hidden_size
        sizes = [input_size] + [self.directions * self.output_size] * (num_layers - 1)
        self.layers = nn.ModuleList(
            LSTMLayer(size, hidden_size, proj_size, peepholes, reverse=direction == 1)
            for size in sizes
            for direction in range(self.directions)
        )

    def forward(
        self,
        x: Tensor,
        state: tuple[Tensor, Tensor] | None = None,
        lengths: Tensor | Sequence[int] | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        padded = x if self.batch_first else x.transpose(0, 1)
        layout = layout_of(padded, lengths)
        initial = [None] * len(self.layers) if state is None else torch.cat(state, dim=2)
        y, finals = unpad(padded, layout), []
        for first in range(0, len(self.layers), self.directions):
            below, outputs = dropout(y, self.dropout, self.training and first > 0), []
            for index in range(first, first + self.directions):
                output, final = self.layers[index](below, layout, initial[index])
                outputs.append(output)
                finals.append(final)
            y = torch.cat(outputs, dim=1)
        y = pad(y, layout, padded.shape[1])
        h, c = torch.stack(finals).split([self.output_size, self.hidden_size], dim=2)
        return y if self.batch_first else y.transpose(0, 1), (h, c)
