"""Running a model on micro-batches, in one process. The other engines build on this one."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from seqloom.data.dataset import Batch, Dataset
from seqloom.data.layout import Indices, Rows
from seqloom.data.plans import LENGTH
from seqloom.kernels.cpu.dropout import seeded
from seqloom.kernels.devices import is_gpu
from seqloom.kernels.gpu.graphs import Graphs
from seqloom.kernels.torch_internals import foreach
from seqloom.nn.stages import State
from seqloom.parallel.lanes import Lanes
from seqloom.parallel.machine import TrainingPrecision
from seqloom.parallel.micro_batches import MicroBatch, StreamState, Sums, as_floats, deal_rows
from seqloom.parallel.placement import Placement
from seqloom.parallel.world import World, sum_dicts
from seqloom.runs.weights import Weights, weights_of

LossFunction = Callable[[Batch, State], tuple[Sums, State]]
"""Runs the model on a batch from a state, and returns the sums and the final state."""

Objective = Callable[[MicroBatch], Tensor]
"""Runs a micro-batch through `Engine.forward`, and returns the number to differentiate."""

Key = tuple[int, ...]
"""The numbers that an update's randomness derives from."""


@dataclass(frozen=True)
class Resources:
    """What an engine runs on, and how."""

    lanes: Lanes
    world: World = World()  # noqa: RUF009 - it is frozen
    accumulate: int = 1
    precision: str = "float32"
    may_record: bool = False
    """Whether the model's passes may be replayed from CUDA graphs."""
    fixed: Collection[str] = ()
    """The weights that keep the values of the run's start, and so need no saving."""


class Engine:
    """Runs the forward and backward passes of a whole model, on one lane or several.

    The model is already on its device or, with a placement, on its devices. A subclass that has yet
    to move it names the `device`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction,
        resources: Resources,
        placement: Placement | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.model = model
        self.lanes = resources.lanes
        self.world = resources.world
        self.device = device or next(model.parameters()).device
        self._fixed = resources.fixed
        fixed = [model.get_parameter(name) for name in resources.fixed]
        self.precision = TrainingPrecision(resources.precision, self.device, fixed)
        self.parameters: Weights = {
            name: weight for name, weight in model.named_parameters() if weight.requires_grad
        }
        """The weights that this rank trains."""
        self._loss = placement.loss if placement else loss
        self._placement = placement
        may_record = resources.may_record and is_gpu(self.device) and not placement
        self._in_graphs = Graphs().in_use if may_record else nullcontext
        self._group_size = placement.micro_batches_at_once if placement else 1
        self._micro_batch_count = resources.accumulate * self._group_size  # of each lane

    def weights(self) -> Weights:
        """Return all the parameters and buffers that this rank holds."""
        return weights_of(self.model)

    def changing_weights(self) -> Weights:
        return {name: x for name, x in self.weights().items() if name not in self._fixed}

    def split(
        self, dataset: Dataset, rows: Rows, epoch: int, streams: StreamState
    ) -> list[MicroBatch]:
        """Collate this replica's share of a planned batch, as micro-batches."""
        return [
            MicroBatch(
                slots, dataset.collate(rows[slots], epoch), streams.initial_state(rows, slots)
            )
            for slots in self._shards(dataset, rows)
        ]

    def can_split_further(self, dataset: Dataset, rows: Rows) -> bool:
        """Tell whether more micro-batches would each have fewer of these rows."""
        return any(len(slots) >= 2 * dataset.fewest_rows for slots in self._shards(dataset, rows))

    def forward(self, micro_batch: MicroBatch) -> Sums:
        """Run the model and its loss on a micro-batch, and record the results in it."""
        with self.precision.autocast():
            sums, final_state = self._loss(micro_batch.batch, micro_batch.initial_state)
        micro_batch.record(sums, final_state)
        return sums

    def backward(
        self, objective: Objective, micro_batches: Sequence[MicroBatch], key: Key
    ) -> list[Weights]:
        """Differentiate the sum of the objective over the micro-batches of all ranks.

        The gradient is the sum of the sets returned, of which there is one for each lane. A weight
        that nothing used has no entry.
        """
        if self.lanes.count > 1:
            return self._backward_in_lanes(objective, micro_batches, key)
        self._clear_gradients()
        for index, group in enumerate(self._groups(micro_batches)):
            # Handing the backward pass to a device's thread costs time, and pays only with several.
            threads = torch.autograd.set_multithreading_enabled(bool(self._placement))
            with threads, self._seeded(key, index), self._in_graphs():
                torch.stack([objective(micro_batch) for micro_batch in group]).sum().backward()
        return [self._accumulated_gradients()]

    def infer(self, micro_batches: Sequence[MicroBatch]) -> None:
        """Run only the forward pass of each micro-batch."""
        self.lanes.map(self.forward, micro_batches)

    def begin_evaluation(self) -> None:
        self.model.eval()

    def counts(self, micro_batches: Sequence[MicroBatch]) -> dict[str, float]:
        """Add up this rank's share of the counts. The stages of a replica see the same rows."""
        if self.world.stage > 0:
            return {}
        return sum_dicts(micro_batch.batch.counts for micro_batch in micro_batches)

    def sums(self, micro_batches: Sequence[MicroBatch]) -> dict[str, float]:
        """Add up this rank's share of the sums. This waits for the device."""
        return sum_dicts(as_floats(micro_batch.sums) for micro_batch in micro_batches)

    def sum_over_model(self, values: Weights) -> Tensor:
        """Given a number for each of this rank's parameters, sum them over the whole model."""
        ordered = [values[name].to(self.device) for name in self.parameters if name in values]
        return torch.stack(ordered).sum()

    def weight_of_layer(self, state_key: int) -> Tensor | None:
        """Return a tensor with the device and type of a recurrent layer, if this rank runs it."""
        if self._placement:
            return self._placement.weight_of_layer(state_key)
        return next(self.model.parameters())

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """While this is entered, the main rank holds the whole model on one device."""
        if self._placement:
            self.model.to(self.device)
        yield
        if self._placement:
            self._placement.apply()

    def _shards(self, dataset: Dataset, rows: Rows) -> list[Indices]:
        lanes = min(max(int(rows[:, LENGTH].sum()) // dataset.fewest_in_lane, 1), self.lanes.count)
        return deal_rows(rows, self.world, lanes * self._micro_batch_count, dataset.fewest_rows)

    def _backward_in_lanes(
        self, objective: Objective, micro_batches: Sequence[MicroBatch], key: Key
    ) -> list[Weights]:
        """Each lane keeps gradients of its own, since `.grad` is shared by all."""
        weights = list(self.parameters.values())

        def run(lane: int) -> Weights:
            total: list[Tensor] = []
            for index in range(lane, len(micro_batches), self.lanes.count):
                with self._seeded(key, index):
                    loss = objective(micro_batches[index])
                gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
                if total:
                    foreach.add_(total, gradients)
                else:
                    total = [gradient.contiguous() for gradient in gradients]
            return dict(zip(self.parameters, total, strict=True))

        return self.lanes.map(run, range(min(self.lanes.count, len(micro_batches))))

    def _groups(self, micro_batches: Sequence[MicroBatch]) -> list[Sequence[MicroBatch]]:
        """Group the micro-batches that share a backward pass."""
        size = self._group_size
        return [micro_batches[first : first + size] for first in range(0, len(micro_batches), size)]

    def _clear_gradients(self) -> None:
        for weight in self.parameters.values():
            weight.grad = None

    def _accumulated_gradients(self) -> Weights:
        return {
            name: weight.grad.to_dense()
            for name, weight in self.parameters.items()
            if weight.grad is not None
        }

    @contextmanager
    def _seeded(self, key: Key, micro_batch: int) -> Iterator[None]:
        key = (*key, self.world.rank, micro_batch)
        if is_gpu(self.device):  # `torch.manual_seed` takes half a millisecond
            torch.default_generator.manual_seed(hash(key))
            torch.cuda.manual_seed_all(hash(key))
        elif self.device.type != "cpu":
            torch.manual_seed(hash(key))
        with seeded(*key):
            yield
