"""Sharing a planned batch among ranks and micro-batches, with the state that its rows carry."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqloom.data.dataset import Batch
from seqloom.data.layout import Indices, Rows
from seqloom.data.plans import LENGTH, START
from seqloom.kernels.devices import take, to_device
from seqloom.nn.stages import State
from seqloom.parallel.world import World, sum_dicts
from seqloom.runs.weights import Weights

Sums = dict[str, Tensor]
"""Losses and other figures, each summed over a batch and never averaged."""


@dataclass
class MicroBatch:
    """Some rows of a planned batch. An engine runs it, and records what came of it."""

    slots: Indices
    """The places of its rows in the planned batch."""
    batch: Batch
    initial_state: State
    sums: Sums = field(default_factory=dict)
    final_state: State = field(default_factory=dict)

    def record(self, sums: Sums, final_state: State) -> None:
        self.sums = {name: value.detach() for name, value in sums.items()}
        self.final_state = {layer: value.detach() for layer, value in final_state.items()}


def deal_rows(rows: Rows, world: World, count: int, fewest: int = 1) -> list[Indices]:
    """Deal this replica's rows of a batch into at most `count` shards of at least `fewest`.

    A batch that is too small for that leaves the last replicas without rows.
    """
    replicas = min(world.replicas, max(len(rows) // fewest, 1))
    if world.replica >= replicas:
        return []
    slots = np.arange(world.replica, len(rows), replicas)
    slots = slots[rows[slots, LENGTH] > 0]
    if not len(slots):
        return []
    slots = slots[np.argsort(-rows[slots, LENGTH], kind="stable")]  # so that shards come out even
    count = min(count, max(len(slots) // fewest, 1))
    return [slots[first::count] for first in range(count)]


class StreamState:
    """The recurrent state that each stream carries from one batch to the next.

    A stream stays with one replica, and the other replicas hold zeros in its row.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self.state: State = {}

    def initial_state(self, rows: Rows, slots: Indices) -> State:
        """Return the state of those rows of a batch. A row that begins an example has zeros."""
        begins = rows[slots, START, None] == 0
        return {
            layer: take(state, slots).masked_fill_(to_device(begins, state.device), 0)
            for layer, state in self.state.items()
        }

    def advance(self, micro_batches: Sequence[MicroBatch], streams: int) -> None:
        """Keep the state in which the micro-batches ended."""
        for micro_batch in micro_batches:
            for layer, final in micro_batch.final_state.items():
                if layer not in self.state:
                    self.state[layer] = final.new_zeros(streams, final.shape[1])
                slots = to_device(micro_batch.slots, final.device)
                self.state[layer].index_copy_(0, slots, final)

    def gather(self) -> Weights:
        """Give the main rank the state of all ranks."""
        local = {str(layer): state.cpu() for layer, state in self.state.items()}
        return sum_dicts(self.world.gather(local))

    def restore(self, gathered: Weights, weight_of: Callable[[int], Tensor | None]) -> None:
        """Take this rank's share.

        For a layer that this rank runs, `weight_of` gives a tensor with its device and type.
        """
        for layer, state in gathered.items():
            if (weight := weight_of(int(layer))) is not None:
                elsewhere = torch.arange(len(state)) % self.world.replicas != self.world.replica
                self.state[int(layer)] = state.masked_fill(elsewhere[:, None], 0).to(weight)


def as_floats(sums: Mapping[str, Any]) -> dict[str, float]:
    """Turn tensors into Python's numbers. This waits for the device."""
    return {name: float(value) for name, value in sums.items()}
