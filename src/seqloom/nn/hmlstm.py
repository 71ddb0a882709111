"""The hierarchical multiscale LSTM of Chung, Ahn and Bengio (2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.layout import TimeMajor
from seqloom.nn.devices import on_gpu
from seqloom.nn.fusion import Tensors
from seqloom.nn.hmlstm_cell import hierarchy
from seqloom.nn.hmlstm_kernels import EPSILON
from seqloom.nn.hmlstm_step import advance, fused_hierarchy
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
        """Run the kernels or, on a GPU, the fused steps, on an input of (positions, input_size).

        The outputs are (positions, layers * hidden_size), the boundaries (positions, layers - 1)
        and the state (sequences, layers * (2 * hidden_size + 1)).
        """
        x = x.to(self.biases[0].dtype)
        sequences = len(layout.lengths)
        initial = self._initial(x, layout, state)
        recur = fused_hierarchy if on_gpu(x) else hierarchy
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
