"""Stacks of LSTM layers over packed sequences, as the built-in models use them."""

from typing import Any

import torch
from torch import Tensor, nn

from seqloom.data.layout import TimeMajor
from seqloom.kernels.cpu.dropout import dropout
from seqloom.nn.lstm import LSTMLayer
from seqloom.nn.stages import Hidden, Stage, State


class RecurrentLayer(nn.Module):
    """An LSTM layer, in one direction or both, followed by dropout."""

    def __init__(
        self,
        input_size: int,
        width: int,
        dropout: float,
        projection: int = 0,
        peepholes: bool = False,
        bidirectional: bool = False,
    ) -> None:
        super().__init__()
        self.lstm = LSTMLayer(input_size, width, projection, peepholes)
        self.reverse = None
        self.output_size = self.lstm.output_size
        if bidirectional:
            self.reverse = LSTMLayer(input_size, width, projection, peepholes, reverse=True)
            self.output_size *= 2
        self.dropout = dropout

    def forward(
        self, x: Tensor, layout: TimeMajor, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Map (positions, input_size) to (positions, output_size), and give the final state.

        With two directions, that is the state of the backward one.
        """
        y, state = self.lstm(x, layout, state)
        if self.reverse is not None:
            backward, state = self.reverse(x, layout)
            y = torch.cat([y, backward], dim=1)
        return dropout(y, self.dropout, self.training), state


class RecurrentStack(nn.ModuleList):
    """Recurrent layers, each of which reads the output of the one below."""

    def __init__(self, count: int, input_size: int, width: int, **options: Any) -> None:
        """The options are those of `RecurrentLayer`."""
        super().__init__()
        self.output_size = input_size
        for _ in range(count):
            self.add_layer(width, **options)

    def add_layer(self, width: int, **options: Any) -> RecurrentLayer:
        """Put another layer on top, and return it."""
        layer = RecurrentLayer(self.output_size, width, **options)
        self.append(layer)
        self.output_size = layer.output_size
        return layer

    def forward(
        self, x: Tensor, layout: TimeMajor, state: State | None = None
    ) -> tuple[list[Tensor], State]:
        """Return each layer's output, as (positions, output_size), and the final state."""
        state = state or {}
        outputs = []
        final_state = {}
        for index, layer in enumerate(self):
            x, final_state[index] = layer(x, layout, state.get(index))
            outputs.append(x)
        return outputs, final_state

    def stages(self, keep_outputs: bool = False) -> list[Stage]:
        """Make a stage of each layer. It hands on its output or, if asked, all the outputs."""
        return [
            _RecurrentStage(layer, index, keep_input=keep_outputs and index > 0)
            for index, layer in enumerate(self)
        ]


class _RecurrentStage(Stage):
    state_key: int

    def __init__(self, layer: nn.Module, index: int, keep_input: bool) -> None:
        super().__init__([layer], layer)
        self.state_key = index
        self.keep_input = keep_input

    def __call__(self, batch: Any, hidden: Hidden, state: State) -> tuple[Hidden, State]:
        output, final = self.run(hidden[-1], batch.layout, state.get(self.state_key))
        earlier = hidden if self.keep_input else ()
        return (*earlier, output), {self.state_key: final}
