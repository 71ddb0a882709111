"""The hierarchical multiscale LSTM of Chung, Ahn and Bengio (2017)."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.layout import TimeMajor
from seqloom.kernels.cpu.hmlstm import hierarchy
from seqloom.kernels.cpu.hmlstm_loops import EPSILON, wiring
from seqloom.kernels.devices import Tensors, on_gpu, pad, take, unpad
from seqloom.kernels.gpu.hmlstm import fused_hierarchy
from seqloom.kernels.gpu.scan import ProductOf
from seqloom.nn.lstm import layout_of

_FIRST_GAIN = 0.3
"""Of layer normalisation. From about 0.5 the gradient grows with every step back in time."""


def advance(
    x: Tensor,
    state: Tensors,
    product_of: ProductOf,
    biases: Sequence[Tensor],
    slope: float | Tensor,
) -> Tensors:
    """Take each layer's h, c and z one step on. `product_of(link, h)` applies a link's weights."""
    input_level = (x, x, torch.ones_like(x[:, :1]))
    old = [input_level, *(state[first : first + 3] for first in range(0, len(state), 3))]
    new = [input_level]
    for layer, bias in enumerate(biases):
        gates = bias
        for link in range(3 * layer, min(3 * layer + 3, len(state) - 1)):
            source, mask_level, current = wiring(link)
            levels = new if current else old
            product = product_of(link, levels[source][0])
            gates = gates + (product * levels[mask_level][2] if mask_level > 0 else product)
        h, c, z_old = old[layer + 1]
        _, _, z_below = new[layer]
        is_top = layer == len(biases) - 1
        i, f, g, o, *boundary = gates.split([h.shape[1]] * 4 + ([] if is_top else [1]), dim=1)
        copy = (1 - z_old) * (1 - z_below)
        update = (1 - z_old) * z_below
        c = copy * c + update * f.sigmoid() * c + (1 - copy) * i.sigmoid() * g.tanh()
        h = copy * h + (1 - copy) * o.sigmoid() * c.tanh()
        if is_top:
            z = torch.zeros_like(z_below)
        else:  # a step, with the gradient of a hard sigmoid
            soft = ((slope * boundary[0] + 1) / 2).clamp(0, 1)
            z = (boundary[0] > 0).to(gates.dtype) + (soft - soft.detach())
        new.append((h, c, z))
    return tuple(part for level in new[1:] for part in level)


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
            self.gains.extend(torch.full([units], _FIRST_GAIN) for units in link_units)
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
        """Run the kernels or, on a GPU, the fused steps, on an input of (positions, input_size).

        The outputs are (positions, layers * hidden_size), the boundaries (positions, layers - 1)
        and the state (sequences, layers * (2 * hidden_size + 1)).
        """
        x = x.to(self.biases[0].dtype)
        sequences = len(layout.lengths)
        initial = self._initial(x, layout, state)
        recur = partial(fused_hierarchy, advance) if on_gpu(x) else hierarchy
        weights = tuple(self.biases), tuple(self.links), tuple(self.gains)
        with torch.autocast(x.device.type, enabled=False):
            histories = recur(layout, float(self.slope), x, initial, *weights)
        outputs = torch.cat(histories[0::3], dim=1)[sequences:]
        boundaries = torch.cat(histories[2::3], dim=1)[sequences:]
        final = torch.cat([take(history, layout.final) for history in histories], dim=1)
        return outputs, boundaries[:, :-1], final

    def reference(
        self, x: Tensor, layout: TimeMajor, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the same as `run_kernels`, in ordinary autograd operations."""
        parts = self._initial(x, layout, state)
        biases = tuple(self.biases)
        finals = []
        outputs = []
        boundaries = []
        for inputs in x.split(layout.sizes.tolist()):
            active = len(inputs)
            if active < len(parts[0]):  # some sequences have ended
                finals.append(torch.cat(parts, dim=1)[active:])
                parts = tuple(part[:active] for part in parts)
            parts = advance(inputs, parts, self._product_of, biases, self.slope)
            outputs.append(torch.cat(parts[0::3], dim=1))
            boundaries.append(torch.cat(parts[2::3], dim=1))
        finals.append(torch.cat(parts, dim=1))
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

    def _product_of(self, link: int, h: Tensor) -> Tensor:
        product = F.linear(h, self.links[link])
        if not self.gains:
            return product
        return F.layer_norm(product, product.shape[1:], self.gains[link], eps=EPSILON)
