"""A whole model on every rank, with gradients summed by `DistributedDataParallel`."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from seqloom.training.engine import Engine, Factors, Key
from seqloom.training.parts import Part
from seqloom.training.weights import Weights


class _Objective(nn.Module):
    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.model, self.engine = engine.model, engine

    def forward(self, parts: Sequence[Part], factors: Factors) -> Tensor:
        if parts:
            return self.engine.objective_of(parts, factors)
        # A rank with no rows must still take part in the reduction.
        weights = self.engine.parameters.values()
        return torch.stack([weight.sum().to(self.engine.device) for weight in weights]).sum() * 0


class DataParallel(Engine):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._wrapped = DistributedDataParallel(_Objective(self), gradient_as_bucket_view=True)
        # The wrapper regroups the gradients after its first pass, which changes the order of their
        # sums. With that pass spent here, the first update after a resume is like any other.
        self.gradients([], {}, ())

    def gradients(self, parts: Sequence[Part], factors: Factors, key: Key) -> list[Weights]:
        self.model.zero_grad()
        groups = self.groups(parts) or [[]]
        for index, group in enumerate(groups):
            last = index == len(groups) - 1
            with nullcontext() if last else self._wrapped.no_sync(), self.random(key, index):
                # The wrapper divides by the ranks, but the factors already count them all.
                (self._wrapped(group, factors) * self.world.size).backward()
        return [self.accumulated()]
