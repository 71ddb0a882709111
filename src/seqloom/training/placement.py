"""Which layers go where, and running one process's layers on several devices."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch.func import functional_call

from seqloom.data.dataset import Batch
from seqloom.errors import InputError
from seqloom.models.stack import Stack, State, Sums
from seqloom.training.tallies import added

_CHUNKS_A_DEVICE = 2


def divide_layers(model: Stack, places: int, setting: str) -> list[list[int]]:
    """Layer i of L goes to place floor(i x places / L)."""
    count = len(model.layers)
    if model.indivisible:
        raise InputError(f"{setting}: this model cannot be split, because {model.indivisible}")
    if places > count:
        raise InputError(
            f"{setting}: {count} layers cannot fill {places} places; "
            "raise model.layers or use fewer"
        )
    return [list(layers) for _, layers in groupby(range(count), lambda i: i * places // count)]


class Spread:
    """Calls a model whose entry is on the first device and whose head is on the last.

    Devices run what is queued for them while the host goes on, so they overlap as long as the
    work comes in pieces: chunks of time where the model allows, and otherwise `together` parts.
    """

    def __init__(self, model: Stack, devices: Sequence[torch.device]) -> None:
        self.model, self.devices = model, devices
        self.shares = divide_layers(model, len(devices), "parallel.devices")
        self.together = 1 if model.runs_forward_in_time else len(devices)
        self.place()

    def place(self) -> None:
        model, devices = self.model, self.devices
        model.head.to(devices[-1])
        for device, layers in zip(devices, self.shares, strict=True):
            for index in layers:
                model.layers[index].to(device)
        model.entry.to(devices[0])  # last, so that tied weights live here

    def __call__(self, batch: Batch, state: State) -> tuple[Sums, State]:
        model, sums = self.model, []
        count = _CHUNKS_A_DEVICE * len(self.devices)
        chunks = batch.chunks(count) if model.runs_forward_in_time else [batch]
        head = {name: weight.to(self.devices[-1]) for name, weight in model.head.named_parameters()}
        state = dict(state)
        for chunk in chunks:
            flow = model.entry(chunk)
            for device, layers in zip(self.devices, self.shares, strict=True):
                flow, after = model.through(layers, chunk, tuple(x.to(device) for x in flow), state)
                state |= after
            sums.append(functional_call(model.head, head, (chunk, flow)))
        return added(sums), state
