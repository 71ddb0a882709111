"""Sharing a planned batch among ranks and micro-batches, with the state that its rows carry."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from seqloom.data.arrays import Ints
from seqloom.data.dataset import Batch, Dataset
from seqloom.data.plans import LENGTH, START, Plan
from seqloom.models.stack import State, Sums
from seqloom.nn.indexing import take, to_device
from seqloom.training.weights import Weights
from seqloom.training.world import World


@dataclass
class Part:
    """A micro-batch. An engine runs it and fills in `sums` and `after`."""

    slots: Ints
    """Its rows' places in the planned batch."""
    batch: Batch
    before: State
    sums: Sums = field(default_factory=dict)
    after: State = field(default_factory=dict)

    def record(self, sums: Sums, after: State) -> None:
        self.sums |= {name: value.detach() for name, value in sums.items()}
        self.after |= {layer: value.detach() for layer, value in after.items()}


class Carried:
    """The recurrent state of each stream. A stream stays with one replica; other rows are zero."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.state: State = {}

    def split(self, dataset: Dataset, rows: Ints, epoch: int, count: int) -> list[Part]:
        """This replica's rows in up to `count` parts. Each example starts from a zero state."""
        mine = np.arange(self.world.replica, len(rows), self.world.replicas)
        mine = mine[rows[mine, LENGTH] > 0]
        mine = mine[np.argsort(-rows[mine, LENGTH], kind="stable")]  # so that parts come out even
        parts = []
        for slots in (mine[first::count] for first in range(min(count, len(mine)))):
            fresh = rows[slots, START, None] == 0
            before = {
                layer: take(state, slots).masked_fill_(to_device(fresh, state.device), 0)
                for layer, state in self.state.items()
            }
            parts.append(Part(slots, dataset.collate(rows[slots], epoch), before))
        return parts

    def keep(self, parts: Sequence[Part], plan: Plan, streams: int) -> None:
        for part in parts if plan.window else ():
            for layer, after in part.after.items():
                if layer not in self.state:
                    self.state[layer] = after.new_zeros(streams, after.shape[1])
                self.state[layer].index_copy_(0, to_device(part.slots, after.device), after)

    def gathered(self) -> Weights:
        """On the main rank, the state of all ranks."""
        whole: Weights = {}
        for theirs in self.world.gather({str(layer): s.cpu() for layer, s in self.state.items()}):
            whole |= {name: whole.get(name, 0) + state for name, state in theirs.items()}
        return whole

    def restore(self, whole: Weights, homes: Mapping[int, torch.Tensor]) -> None:
        """Take this rank's share. `homes` gives the device and type of each of its layers."""
        for layer, home in homes.items():
            if (state := whole.get(str(layer))) is not None:
                others = torch.arange(len(state)) % self.world.replicas != self.world.replica
                self.state[layer] = state.masked_fill(others[:, None], 0).to(home)
