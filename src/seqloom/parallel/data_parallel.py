"""A whole model on every rank, with gradients summed by `DistributedDataParallel`."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from seqloom.parallel.engine import Engine, Key, LossFunction, Objective, Resources
from seqloom.parallel.micro_batches import MicroBatch
from seqloom.parallel.placement import Placement
from seqloom.runs.weights import Weights


class DataParallel(Engine):
    """Each rank runs its own rows. All start with the weights, and go on with the buffers, of the
    main rank."""

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction,
        resources: Resources,
        placement: Placement | None = None,
    ) -> None:
        super().__init__(model, loss, resources, placement)
        # Looking for unused weights also keeps the wrapper from regrouping the gradients after
        # its first pass, which would make the first update after a resume sum in another order.
        self._wrapped = DistributedDataParallel(
            _ObjectiveModule(model), find_unused_parameters=True, gradient_as_bucket_view=True
        )

    def backward(
        self, objective: Objective, micro_batches: Sequence[MicroBatch], key: Key
    ) -> list[Weights]:
        self._wrapped.zero_grad()
        groups = self._groups(micro_batches) or [[]]
        for index, group in enumerate(groups):
            is_last = index == len(groups) - 1
            with nullcontext() if is_last else self._wrapped.no_sync(), self._seeded(key, index):
                # The wrapper takes the mean over the ranks, where the sum is wanted.
                (self._wrapped(objective, group) * self.world.size).backward()
        return [self._accumulated_gradients()]

    def begin_evaluation(self) -> None:
        """Each rank's last micro-batch has moved its batch statistics; all take the main rank's."""
        super().begin_evaluation()
        for buffer in self.model.buffers():
            received = buffer.detach().contiguous()
            dist.broadcast(received, 0)
            buffer.detach().copy_(received)


class _ObjectiveModule(nn.Module):
    """The module that the wrapper sees."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.placeholder = nn.Parameter(next(model.parameters()).new_zeros(1))
        """A rank with no rows differentiates this, so that it takes part in the reduction."""

    def forward(self, objective: Objective, micro_batches: Sequence[MicroBatch]) -> Tensor:
        if not micro_batches:
            return self.placeholder.sum()
        return torch.stack([objective(micro_batch) for micro_batch in micro_batches]).sum()
