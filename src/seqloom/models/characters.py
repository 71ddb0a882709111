"""Character models: the HM-LSTM, and a stacked LSTM with the same output module as its baseline.

The first tensor of the flow holds all layers' outputs side by side.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from seqloom.models.language import LanguageModel, TokenBatch, TokenEntry, TokenHead
from seqloom.models.parts import linear, table
from seqloom.models.recurrent import RecurrentLayer
from seqloom.models.stack import Flow, Sums
from seqloom.nn.dropout import dropout
from seqloom.nn.hmlstm import HMLSTM, initialise_gates


class GatedReadout(nn.Module):
    """Weighs each layer's output by a gate that sees them all, and embeds the sum."""

    def __init__(self, layers: int, width: int, outputs: int) -> None:
        super().__init__()
        self.gates, self.embed = linear(layers * width, layers), linear(layers * width, outputs)

    def forward(self, outputs: Tensor) -> Tensor:
        gates = self.gates(outputs).sigmoid()
        gated = outputs.unflatten(1, (gates.shape[1], -1)) * gates[:, :, None]
        return self.embed(gated.flatten(1)).relu()


class CharacterHead(TokenHead):
    def forward(self, batch: TokenBatch, flow: Flow) -> Sums:
        fired = flow[1].sum(0) if len(flow) > 1 else ()
        return super().forward(batch, flow) | {
            f"boundaries_{n}": count for n, count in enumerate(fired, 1)
        }


class CharacterModel(LanguageModel):
    def __init__(
        self,
        stack: Iterable[nn.Module],
        symbols: int,
        layers: int,
        width: int,
        embedding: int,
        readout: int,
    ) -> None:
        entry = TokenEntry(table(symbols, embedding, std=embedding**-0.5), dropout=0.0)
        head = CharacterHead(
            GatedReadout(layers, width, readout), table(symbols, readout, std=readout**-0.5)
        )
        super().__init__(entry, stack, head, flow_width=layers * width)


class BaselineLayer(RecurrentLayer):
    def __init__(self, inputs: int, width: int, dropout: float, first: bool) -> None:
        super().__init__(inputs, width, dropout)
        self.first = first
        initialise_gates(self.lstm.incoming, width)
        initialise_gates(self.lstm.recurrent, width)

    def forward(self, batch: TokenBatch, flow: Flow, state: Tensor | None) -> tuple[Flow, Tensor]:  # type: ignore[override]
        (below,) = flow
        y, state = self.run(below if self.first else below[:, -self.outputs :], batch.layout, state)
        return (y if self.first else torch.cat([below, y], dim=1),), state


class BaselineModel(CharacterModel):
    def __init__(
        self, symbols: int, *, layers: int, width: int, embedding: int, readout: int, dropout: float
    ) -> None:
        stack = (
            BaselineLayer(width if index else embedding, width, dropout, not index)
            for index in range(layers)
        )
        super().__init__(stack, symbols, layers, width, embedding, readout)


class HierarchyLayer(nn.Module):
    """All the HM-LSTM's layers, as one stage. The second tensor of its flow is the boundaries."""

    def __init__(self, cells: HMLSTM, dropout: float) -> None:
        super().__init__()
        self.cells, self.dropout = cells, dropout

    def forward(self, batch: TokenBatch, flow: Flow, state: Tensor | None) -> tuple[Flow, Tensor]:
        y, z, state = self.cells.tuned(flow[0], batch.layout, state)
        return (dropout(y, self.dropout, self.training), z.detach()), state


class HierarchicalModel(CharacterModel):
    indivisible = (
        "each HM-LSTM layer reads the one above it at every step; model.cell=lstm can be split"
    )

    def __init__(
        self,
        symbols: int,
        *,
        layers: int,
        width: int,
        embedding: int,
        readout: int,
        dropout: float,
        layer_norm: bool,
        slope: float,
        slope_epochs: int,
        boundary_norm: float,
    ) -> None:
        cells = HMLSTM(embedding, width, layers, layer_norm=layer_norm)
        super().__init__(
            [HierarchyLayer(cells, dropout)], symbols, layers, width, embedding, readout
        )
        self.final_slope, self.slope_epochs, self.boundary_norm = slope, slope_epochs, boundary_norm

    @property
    def cells(self) -> HMLSTM:
        return self.layers[0].cells  # type: ignore[return-value]

    def begin_epoch(self, epoch: int) -> dict[str, float]:
        self.cells.slope = 1 + (self.final_slope - 1) * min(epoch / self.slope_epochs, 1)
        return {"slope": self.cells.slope}

    def constrain(self) -> None:
        if self.boundary_norm:
            self.cells.cap_boundary_weights(self.boundary_norm)
