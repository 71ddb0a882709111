"""What the stacked LSTM models share."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from seqloom.data.dataset import Batch
from seqloom.data.layout import TimeMajor
from seqloom.models.stack import Flow
from seqloom.nn.dropout import dropout
from seqloom.nn.lstm import LSTMLayer


@dataclass(frozen=True)
class RecurrentBatch(Batch):
    layout: TimeMajor

    def chunks(self, count: int) -> list[Self]:
        """For the batches whose arrays all have a row for each position."""
        whole, found = self.layout, []
        arrays = {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        size = -(-whole.longest // count)
        for first in range(0, whole.longest, size):
            layout = TimeMajor((whole.lengths - first).clip(0, size))
            places = whole.positions(layout.rows, layout.times + first)
            own: dict[str, Any] = {name: array[places] for name, array in arrays.items()}
            found.append(replace(self, positions=len(places), layout=layout, **own))
        return found


class RecurrentLayer(nn.Module):
    """An LSTM layer, in one direction or both, followed by dropout."""

    def __init__(
        self,
        inputs: int,
        width: int,
        dropout: float,
        projection: int = 0,
        peepholes: bool = False,
        bidirectional: bool = False,
    ) -> None:
        super().__init__()
        shape = inputs, width, projection, peepholes
        self.lstm = LSTMLayer(*shape)
        self.reverse = LSTMLayer(*shape, reverse=True) if bidirectional else None
        self.dropout = dropout
        self.outputs = (projection or width) * (2 if bidirectional else 1)

    def run(
        self, x: Tensor, layout: TimeMajor, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs and the final state; with two directions, the backward one's."""
        y, state = self.lstm(x, layout, state)
        if self.reverse is not None:
            backward, state = self.reverse(x, layout)
            y = torch.cat([y, backward], dim=1)
        return dropout(y, self.dropout, self.training), state

    def forward(
        self, batch: RecurrentBatch, flow: Flow, state: Tensor | None
    ) -> tuple[Flow, Tensor]:
        y, state = self.run(flow[0], batch.layout, state)
        return (y,), state
