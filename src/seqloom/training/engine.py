"""Running a model on the parts of a batch, in one process. Other engines build on this one."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from seqloom.data.arrays import Ints
from seqloom.data.dataset import Dataset
from seqloom.data.plans import Plan
from seqloom.models.stack import Stack, Sums
from seqloom.nn.dropout import seeded
from seqloom.training.lanes import Lanes
from seqloom.training.parts import Carried, Part
from seqloom.training.placement import Spread
from seqloom.training.tallies import added, numbers
from seqloom.training.weights import Weights, weights_of
from seqloom.training.world import World

Factors = dict[str, float]
"""What each of the model's summed losses is multiplied by, to make the objective."""

Key = tuple[int, ...]
"""The numbers that an update's randomness derives from."""


class Engine:
    def __init__(
        self,
        model: Stack,
        lanes: Lanes,
        world: World,
        accumulate: int = 1,
        precision: str = "float32",
        spread: Spread | None = None,
    ) -> None:
        self.model, self.lanes, self.world = model, lanes, world
        self._spread, self._together = spread, spread.together if spread else 1
        self.part_count = accumulate * lanes.count * self._together
        self.lowered = getattr(torch, precision) if precision.endswith("16") else None
        self.weights: Weights = weights_of(model)
        """The tensors that this rank holds."""
        self.layers = list(range(len(model.layers)))
        """The layers that this rank runs."""

    @property
    def parameters(self) -> Weights:
        return {name: tensor for name, tensor in self.weights.items() if tensor.requires_grad}

    @property
    def device(self) -> torch.device:
        return next(iter(self.weights.values())).device

    def gradients(self, parts: Sequence[Part], factors: Factors, key: Key) -> list[Weights]:
        """Run the parts. The gradient over all ranks is the sum of the sets returned."""
        parameters, groups = self.parameters, self.groups(parts)

        def run(lane: int) -> Weights:
            summed: list[Tensor] = []
            for index in range(lane, len(groups), self.lanes.count):
                with self.random(key, index):
                    objective = self.objective_of(groups[index], factors)
                found = torch.autograd.grad(
                    objective, list(parameters.values()), materialize_grads=True
                )
                if summed:
                    torch._foreach_add_(summed, found)
                else:
                    summed = [gradient.contiguous() for gradient in found]
            return dict(zip(parameters, summed, strict=True))

        return self.lanes.map(run, range(min(self.lanes.count, len(groups))))

    def run(self, parts: Sequence[Part]) -> None:
        """Run the parts without gradients."""
        self.lanes.map(self.forward, parts)

    def forward(self, part: Part) -> Sums:
        with self.autocast():
            sums, after = (self._spread or self.model)(part.batch, part.before)
        part.record(sums, after)
        return sums

    def groups(self, parts: Sequence[Part]) -> list[Sequence[Part]]:
        """The parts that share a backward pass."""
        size = self._together
        return [parts[first : first + size] for first in range(0, len(parts), size)]

    def objective_of(self, parts: Sequence[Part], factors: Factors) -> Tensor:
        return self.objective(added(map(self.forward, parts)), factors)

    def accumulated(self) -> Weights:
        """The gradients that `backward` has left on the parameters."""
        return {
            n: torch.zeros_like(w) if w.grad is None else w.grad for n, w in self.parameters.items()
        }

    def squared_norm(self, squares: Weights) -> Tensor:
        """The sum over the whole model, given a number for each of this rank's parameters."""
        return torch.stack([squares[name].to(self.device) for name in self.parameters]).sum()

    @contextmanager
    def assembled(self) -> Iterator[None]:
        """While this is entered, the main rank holds the whole model on one device."""
        if self._spread:
            self.model.to(self.device)
        yield
        if self._spread:
            self._spread.place()

    @torch.no_grad()
    def evaluate(self, dataset: Dataset, plan: Plan | None = None) -> dict[str, float]:
        """The sums and counts over all of a data set, each example once."""
        self.model.eval()
        plan, carried, totals = plan or dataset.plan(), Carried(self.world), dict[str, float]()
        for rows in plan:
            parts = self.split(dataset, rows, 0, carried)
            self.run(parts)
            carried.keep(parts, plan, len(rows))
            totals = added([totals, self.counts(parts), numbers(part.sums for part in parts)])
        return self.world.total(totals)

    def split(self, dataset: Dataset, rows: Ints, epoch: int, carried: Carried) -> list[Part]:
        return carried.split(dataset, rows, epoch, self.part_count)

    def counts(self, parts: Sequence[Part]) -> dict[str, float]:
        """This rank's share of the counts. The stages of a replica see the same parts."""
        return added(part.batch.counts for part in parts if self.world.stage == 0)

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, self.lowered, enabled=self.lowered is not None)

    @contextmanager
    def random(self, key: Key, part: int) -> Iterator[None]:
        key = (*key, self.world.rank, part)
        if self.device.type != "cpu":
            torch.manual_seed(hash(key))
        with seeded(*key):
            yield

    @staticmethod
    def objective(sums: Sums, factors: Factors) -> Tensor:
        return torch.stack([sums[name] * factor for name, factor in factors.items()]).sum()
