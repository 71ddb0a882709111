"""The hierarchical multiscale LSTM of Chung, Ahn and Bengio (2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.layout import TimeMajor
from seqloom.nn.hmlstm_cell import Hierarchy
from seqloom.nn.hmlstm_kernels import EPSILON, wiring
from seqloom.nn.indexing import pad, take, unpad
from seqloom.nn.lstm import layout_of


@torch.no_grad()
def initialise_gates(weight: Tensor, size: int) -> None:
    """Draw each gate's block on its own: orthogonal if it is square, otherwise as Glorot does."""
    for block in () if weight.is_meta else weight.split(size):
        square = block.shape[0] == block.shape[1]
        (nn.init.orthogonal_ if square else nn.init.xavier_uniform_)(block)


class HMLSTM(nn.Module):
    """Layers that learn where segments end, each working on the segments of the one below.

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
        self.hidden_size, self.batch_first, self.slope = hidden_size, batch_first, slope
        units = [4 * hidden_size + 1] * (num_layers - 1) + [4 * hidden_size]
        links = [units[link // 3] for link in range(3 * num_layers - 1)]
        self.biases = nn.ParameterList(torch.zeros(count) for count in units)
        self.links = nn.ParameterList(
            torch.empty(count, input_size if link == 1 else hidden_size)
            for link, count in enumerate(links)
        )
        self.gains = nn.ParameterList(torch.ones(count) for count in links if layer_norm)
        for weight in self.links:
            initialise_gates(weight, hidden_size)
        self._parts = [hidden_size, hidden_size, 1] * num_layers

    def forward(
        self, x: Tensor, state: Tensor | None = None, lengths: Tensor | Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        padded = x if self.batch_first else x.transpose(0, 1)
        layout = layout_of(padded, lengths)
        *results, state = self.tuned(unpad(padded, layout), layout, state)
        y, z = (pad(result, layout, padded.shape[1]) for result in results)
        return (y, z, state) if self.batch_first else (y.transpose(0, 1), z.transpose(0, 1), state)

    def tuned(
        self, x: Tensor, layout: TimeMajor, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `forward`, with a row for each position of `layout`."""
        x, rows = x.to(self.biases[0].dtype), len(layout.lengths)
        given = *self._initial(x, layout, state), *self.biases, *self.links, *self.gains
        with torch.autocast(x.device.type, enabled=False):
            histories = Hierarchy.apply(layout, float(self.slope), len(self.biases), x, *given)
        y, z = (torch.cat(histories[part::3], dim=1)[rows:] for part in (0, 2))
        final = torch.cat([take(history, layout.final) for history in histories], dim=1)
        return y, z[:, :-1], final

    def reference(
        self, x: Tensor, layout: TimeMajor, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `tuned`, in ordinary autograd operations."""
        initial = self._initial(x, layout, state)
        old = [initial[k : k + 3] for k in range(0, len(initial), 3)]
        ended, outputs, boundaries = [], [], []
        for inputs in x.split(layout.sizes.tolist()):
            rows = len(inputs)
            if rows < len(old[0][0]):
                ended.append(torch.cat([part[rows:] for layer in old for part in layer], dim=1))
                old = [tuple(part[:rows] for part in layer) for layer in old]
            old = self._step(inputs, old)
            outputs.append(torch.cat([h for h, _, _ in old], dim=1))
            boundaries.append(torch.cat([z for _, _, z in old], dim=1))
        ended.append(torch.cat([part for layer in old for part in layer], dim=1))
        final = torch.cat(ended[::-1])
        return torch.cat(outputs), torch.cat(boundaries)[:, :-1], take(final, layout.ranks)

    @torch.no_grad()
    def cap_boundary_weights(self, norm: float) -> None:
        """Shorten to `norm` the weights that decide each boundary, its three links together."""
        for first in range(0, len(self.links) - 2, 3):
            rows = [self.links[link][-1] for link in range(first, first + 3)]
            shrink = (norm / torch.cat(rows).norm()).clamp(max=1)
            for row in rows:
                row *= shrink

    def _initial(self, x: Tensor, layout: TimeMajor, state: Tensor | None) -> tuple[Tensor, ...]:
        if state is None:
            state = x.new_zeros(len(layout.lengths), sum(self._parts))
        return take(state, layout.order).split(self._parts, dim=1)

    def _step(self, x: Tensor, layers: list[tuple[Tensor, ...]]) -> list[tuple[Tensor, ...]]:
        size, new = self.hidden_size, list[tuple[Tensor, ...]]([(x, x, x.new_ones(len(x), 1))])
        old = [new[0], *layers]
        for layer, s in enumerate(self.biases):
            for link in range(3 * layer, min(3 * layer + 3, len(self.links))):
                source, masker, current = wiring(link)
                levels = new if current else old
                product = F.linear(levels[source][0], self.links[link])
                if self.gains:
                    gain = self.gains[link]
                    product = F.layer_norm(product, gain.shape, gain, eps=EPSILON)
                s = s + (product * levels[masker][2] if masker else product)
            i, f, g, o, *boundary = s.split(size, dim=1)
            (h, c, flushed), fed = old[layer + 1], new[layer][2]
            copy, update = (1 - flushed) * (1 - fed), (1 - flushed) * fed
            c = copy * c + update * f.sigmoid() * c + (1 - copy) * i.sigmoid() * g.tanh()
            h = copy * h + (1 - copy) * o.sigmoid() * c.tanh()
            z = torch.zeros_like(fed)
            if boundary:
                soft = ((self.slope * boundary[0] + 1) / 2).clamp(0, 1)
                z = (boundary[0] > 0).to(s.dtype) + (soft - soft.detach())
            new.append((h, c, z))
        return new[1:]
