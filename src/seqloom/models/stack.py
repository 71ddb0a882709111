"""The shape that every model has, so that parallelism can be applied from outside."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from seqloom.data.dataset import Batch

Flow = tuple[Tensor, ...]
"""What passes from stage to stage."""

State = dict[int, Tensor]
"""By layer, a row for each sequence. A missing layer starts from zero."""

Sums = dict[str, Tensor]
"""Losses and other figures, summed over a batch and never averaged."""

Initialiser = Literal["default", "uniform", "normal", "xavier"]


class Stack(nn.Module):
    """An entry, some layers and a head.

    - `entry(batch)` gives the first flow.
    - `layer(batch, flow, state)` gives the next flow and the layer's new state, or None.
    - `head(batch, flow)` gives the sums.
    """

    terms: Mapping[str, str] = {"loss": "tokens"}
    """The sums that make the objective, each with the count that it is divided by."""

    indivisible: ClassVar[str] = ""
    """Why the layers cannot be put on several devices, if that is so."""

    runs_forward_in_time = False
    """Whether a batch can be run a chunk of time after another, with the state passed on."""

    def __init__(
        self, entry: nn.Module, layers: Iterable[nn.Module], head: nn.Module, flow_width: int
    ) -> None:
        super().__init__()
        self.entry, self.layers, self.head = entry, nn.ModuleList(layers), head
        self.flow_width = flow_width
        """No flow holds more numbers than this for each of a batch's positions."""

    def forward(self, batch: Batch, state: State | None = None) -> tuple[Sums, State]:
        flow, state = self.features(batch, state)
        return self.head(batch, flow), state

    def features(self, batch: Batch, state: State | None = None) -> tuple[Flow, State]:
        """What the head would be given."""
        return self.through(range(len(self.layers)), batch, self.entry(batch), state or {})

    def through(
        self, layers: Iterable[int], batch: Batch, flow: Flow, state: State
    ) -> tuple[Flow, State]:
        """Pass a flow through some of the layers."""
        after = {}
        for index in layers:
            flow, final = self.layers[index](batch, flow, state.get(index))
            if final is not None:
                after[index] = final
        return flow, after

    def begin_epoch(self, epoch: int) -> dict[str, float]:
        """Adapt to the epoch, and return what should be logged about that."""
        return {}

    def constrain(self) -> None:
        """Bring the weights back within their limits after an update."""


@torch.no_grad()
def initialise(model: nn.Module, method: Initialiser, scale: float) -> None:
    """Draw every weight matrix anew. Biases, gains and peepholes keep their start."""
    for weight in model.parameters():
        if weight.dim() < 2 or method == "default":
            continue
        if method == "normal":
            weight.normal_(std=scale)
        else:
            bound = scale if method == "uniform" else (2 * scale / sum(weight.shape)) ** 0.5
            weight.uniform_(-bound, bound)
