"""Which of a model's stages go where, and running them on several devices of one process."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from seqloom.data.dataset import Batch
from seqloom.errors import InputError
from seqloom.nn.stages import Hidden, Stage, Stages, State, output_of, run_stages
from seqloom.parallel.micro_batches import Sums
from seqloom.parallel.world import sum_dicts

Criterion = Callable[[Any, Batch], Sums]
"""The part of a loss that follows the model: from its output to the sums."""

_CHUNKS_A_DEVICE = 2


def stages_of(model: nn.Module, setting: str) -> Stages:
    """Ask the model where it can be cut, for the sake of that setting."""
    try:
        return model.stages()  # type: ignore[operator]
    except InputError as reason:
        raise InputError(f"{setting}: this model cannot be split, because {reason}") from reason


def divide_layers(layers: Sequence[Stage], places: int, setting: str) -> list[list[Stage]]:
    """Share out the layers: layer i of L goes to place floor(i x places / L)."""
    count = len(layers)
    if places > count:
        raise InputError(
            f"{setting}: {count} layers cannot fill {places} places; "
            "raise model.layers or use fewer"
        )
    groups = groupby(range(count), lambda index: index * places // count)
    return [[layers[index] for index in indices] for _, indices in groups]


def weight_of_layer(layers: Iterable[Stage], state_key: int) -> Tensor | None:
    """Return a weight of the layer that has that entry in the state, if it is among these."""
    for layer in layers:
        if layer.state_key == state_key:
            return next(layer.modules.parameters())
    return None


class Placement:
    """Keeps a model's layers on several devices, and runs its loss across them.

    Devices run what is queued for them while the host goes on, so they overlap as long as the
    work comes in pieces: chunks of time where the model allows, and otherwise micro-batches.
    """

    def __init__(
        self, model: nn.Module, criterion: Criterion, devices: Sequence[torch.device]
    ) -> None:
        self._devices = devices
        self._stages = stages_of(model, "parallel.devices")
        self._shares = divide_layers(self._stages.layers, len(devices), "parallel.devices")
        self._head = _Head(self._stages.last, criterion)
        self.micro_batches_at_once = 1 if self._stages.runs_forward_in_time else len(devices)
        self.apply()

    def apply(self) -> None:
        """Move each stage to its device."""
        self._head.to(self._devices[-1])
        for device, layers in zip(self._devices, self._shares, strict=True):
            for layer in layers:
                layer.modules.to(device)
        self._stages.first.modules.to(self._devices[0])  # last, so that tied weights live here

    def loss(self, batch: Batch, state: State) -> tuple[Sums, State]:
        chunks: Sequence[Batch] = [batch]
        if self._stages.runs_forward_in_time:
            chunks = batch.chunks(_CHUNKS_A_DEVICE * len(self._devices))
        head_weights = {
            name: weight.to(self._devices[-1]) for name, weight in self._head.named_parameters()
        }
        state = dict(state)
        sums = []
        for chunk in chunks:
            hidden, _ = self._stages.first(chunk, (), state)
            for device, layers in zip(self._devices, self._shares, strict=True):
                hidden = tuple(x.to(device) for x in hidden)
                hidden, changed = run_stages(layers, chunk, hidden, state)
                state |= changed
            sums.append(functional_call(self._head, head_weights, (chunk, hidden)))
        return sum_dicts(sums), state

    def weight_of_layer(self, state_key: int) -> Tensor | None:
        return weight_of_layer(self._stages.layers, state_key)


class _Head(nn.Module):
    """The last stage and the criterion as one module, which can run on copies of tied weights."""

    def __init__(self, stage: Stage, criterion: Criterion) -> None:
        super().__init__()
        self.stage_modules = stage.modules
        self.stage = stage
        self.criterion = criterion

    def forward(self, batch: Batch, hidden: Hidden) -> Sums:
        hidden, _ = self.stage(batch, hidden, {})
        return self.criterion(output_of(hidden), batch)
