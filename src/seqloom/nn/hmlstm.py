"""The hierarchical multiscale LSTM of Chung, Ahn and Bengio (2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.layout import TimeMajor
from seqloom.nn.hmlstm_cell import Hierarchy
from seqloom.nn.hmlstm_kernels import EPSILON, Tensors, wiring
from seqloom.nn.indexing import pad, take, unpad
from seqloom.nn.lstm import layout_of


@torch.no_grad()
def initialise_gates(weight: Tensor, size: int) -> None:
    """Draw each gate's block on its own: orthogonal if it is square, otherwise as Glorot does."""
    if weight.is_meta:
        return
    for block in weight.split(size):
        if block.shape[0] == block.shape[1]:
            nn.init.orthogonal_(block)
        else:
            nn.init.xavier_uniform_(block)


class HMLSTM(nn.Module):
    """Each layer learns where segments end, and works on the segments of the one below.

    `forward` takes a padded input, optionally the state, and optionally each sequence's length. It
    returns all layers' outputs side by side, the boundaries (0 or 1) of all layers but the top,
    and the state, which has a row for each sequence. `slope` may be changed between calls.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 3,
        *,
        batch_first: bool = False,
        layer_norm: bool = False,
        slope: float = 1.0,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.batch_first = batch_first
        self.slope = slope
        # Every layer has four gates, and all but the top have a boundary as well.
        layer_units = [4 * hidden_size + 1] * (num_layers - 1) + [4 * hidden_size]
        link_units = [layer_units[link // 3] for link in range(3 * num_layers - 1)]
        self.biases = nn.ParameterList(torch.zeros(units) for units in layer_units)
        self.links = nn.ParameterList(
            torch.empty(units, input_size if link == 1 else hidden_size)
            for link, units in enumerate(link_units)
        )
        self.gains = nn.ParameterList()
        if layer_norm:
            self.gains.extend(torch.ones(units) for units in link_units)
        for weight in self.links:
            initialise_gates(weight, hidden_size)
        self._parts = [hidden_size, hidden_size, 1] * num_layers  # the widths of h, c and z

    def forward(
        self, x: Tensor, state: Tensor | None = None, lengths: Tensor | Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        padded = x if self.batch_first else x.transpose(0, 1)  # (sequences, time, input_size)
        layout = layout_of(padded, lengths)
        outputs, boundaries, state = self.run_kernels(unpad(padded, layout), layout, state)
        outputs = pad(outputs, layout, padded.shape[1])
        boundaries = pad(boundaries, layout, padded.shape[1])
        if not self.batch_first:
            outputs = outputs.transpose(0, 1)
            boundaries = boundaries.transpose(0, 1)
        return outputs, boundaries, state

    def run_kernels(
        self, x: Tensor, layout: TimeMajor, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run the kernels on an input without padding, of shape (positions, input_size).

        The outputs are (positions, layers * hidden_size), the boundaries (positions, layers - 1)
        and the state (sequences, layers * (2 * hidden_size + 1)).
        """
        x = x.to(self.biases[0].dtype)
        sequences = len(layout.lengths)
        layers = len(self.biases)
        initial = self._initial(x, layout, state)
        with torch.autocast(x.device.type, enabled=False):
            histories = Hierarchy.apply(
                layout,
                float(self.slope),
                layers,
                x,
                *initial,
                *self.biases,
                *self.links,
                *self.gains,
            )
        outputs = torch.cat(histories[0::3], dim=1)[sequences:]
        boundaries = torch.cat(histories[2::3], dim=1)[sequences:]
        final = torch.cat([take(history, layout.final) for history in histories], dim=1)
        return outputs, boundaries[:, :-1], final

    def reference(
        self, x: Tensor, layout: TimeMajor, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the same as `run_kernels`, in ordinary autograd operations."""
        initial = self._initial(x, layout, state)
        states = [initial[first : first + 3] for first in range(0, len(initial), 3)]
        finals = []
        outputs = []
        boundaries = []
        for inputs in x.split(layout.sizes.tolist()):
            active = len(inputs)
            if active < len(states[0][0]):  # some sequences have ended
                finals.append(_join(states)[active:])
                states = [(h[:active], c[:active], z[:active]) for h, c, z in states]
            states = self._step(inputs, states)
            outputs.append(torch.cat([h for h, _, _ in states], dim=1))
            boundaries.append(torch.cat([z for _, _, z in states], dim=1))
        finals.append(_join(states))
        final = torch.cat(finals[::-1])
        return torch.cat(outputs), torch.cat(boundaries)[:, :-1], take(final, layout.ranks)

    @torch.no_grad()
    def cap_boundary_weights(self, norm: float) -> None:
        """Shorten to `norm` the weights that decide each boundary, its three links together."""
        for first in range(0, len(self.links) - 2, 3):
            rows = [self.links[link][-1] for link in range(first, first + 3)]
            shrink = (norm / torch.cat(rows).norm()).clamp(max=1)
            for row in rows:
                row *= shrink

    def _initial(self, x: Tensor, layout: TimeMajor, state: Tensor | None) -> Tensors:
        """Split the state into each layer's h, c and z, with the longest sequence first."""
        if state is None:
            state = x.new_zeros(len(layout.lengths), sum(self._parts))
        return take(state, layout.order).split(self._parts, dim=1)

    def _step(self, x: Tensor, states: list[Tensors]) -> list[Tensors]:
        """Advance each layer's (h, c, z) by one time step."""
        input_level = (x, x, x.new_ones(len(x), 1))
        old: list[Tensors] = [input_level, *states]
        new: list[Tensors] = [input_level]
        for layer, bias in enumerate(self.biases):
            gates = bias
            for link in range(3 * layer, min(3 * layer + 3, len(self.links))):
                source, mask_level, current = wiring(link)
                levels = new if current else old
                product = F.linear(levels[source][0], self.links[link])
                if self.gains:
                    gain = self.gains[link]
                    product = F.layer_norm(product, gain.shape, gain, eps=EPSILON)
                if mask_level > 0:
                    product = product * levels[mask_level][2]
                gates = gates + product
            i, f, g, o, *boundary = gates.split(self.hidden_size, dim=1)
            h, c, z_old = old[layer + 1]
            _, _, z_below = new[layer]
            copy = (1 - z_old) * (1 - z_below)
            update = (1 - z_old) * z_below
            c = copy * c + update * f.sigmoid() * c + (1 - copy) * i.sigmoid() * g.tanh()
            h = copy * h + (1 - copy) * o.sigmoid() * c.tanh()
            if boundary:  # a step, with the gradient of a hard sigmoid
                soft = ((self.slope * boundary[0] + 1) / 2).clamp(0, 1)
                z = (boundary[0] > 0).to(gates.dtype) + (soft - soft.detach())
            else:
                z = torch.zeros_like(z_below)
            new.append((h, c, z))
        return new[1:]


def _join(states: list[Tensors]) -> Tensor:
    """Put every layer's h, c and z side by side."""
    return torch.cat([part for state in states for part in state], dim=1)
