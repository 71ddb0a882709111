"""A part of the model on each rank, run by `torch.distributed.pipelining`.

That library fixes the shapes that a stage sends when it is built. So hidden states travel flat, in
a buffer that names their true shapes, and one schedule is kept for each size of buffer. All ranks
of a replica collate the same micro-batches, so they pick the same size, and the states fit it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from seqloom.data.dataset import Batch
from seqloom.nn.stages import Hidden, State, output_of, run_stages
from seqloom.parallel.engine import Engine, Key, Objective, Resources
from seqloom.parallel.micro_batches import MicroBatch, Sums
from seqloom.parallel.placement import Criterion, divide_layers, stages_of, weight_of_layer
from seqloom.runs.weights import Weights, weights_of

_MICRO_BATCHES_A_STAGE = 2


class Pipeline(Engine):
    """Runs this rank's stages. It holds only their weights; the others are emptied."""

    def __init__(
        self, model: nn.Module, criterion: Criterion, resources: Resources, device: torch.device
    ) -> None:
        super().__init__(model, self._run_local_stages, resources, device=device)
        world = self.world
        self._criterion = criterion
        self._micro_batch_count *= _MICRO_BATCHES_A_STAGE * world.stages
        self._is_first = world.stage == 0
        self._is_last = world.stage == world.stages - 1

        stages = stages_of(model, "parallel.stages")
        self._stages = divide_layers(stages.layers, world.stages, "parallel.stages")[world.stage]
        if self._is_first:
            self._stages.insert(0, stages.first)
        if self._is_last:
            self._stages.append(stages.last)
        self._module = _StageModule([stage.modules for stage in self._stages]).to(device)
        self._width = stages.width
        self._header_size = 2 * (len(stages.layers) + 2)  # room for the shape of each matrix
        self._hidden: Hidden = ()
        """What this rank has received and, once its stages have run, what it is to send."""

        local = _identities(self._module)
        tied = _identities(stages.first.modules) & _identities(stages.last.modules)
        self.parameters = {name: w for name, w in self.parameters.items() if id(w) in local}
        self._tied = [name for name, weight in self.parameters.items() if id(weight) in tied]
        self._remote = {name: w for name, w in weights_of(model).items() if id(w) not in local}
        self._release_remote()

        grid = torch.arange(world.size).view(world.replicas, world.stages)
        self._replica_group, _ = dist.new_subgroups_by_enumeration(grid.tolist())
        self._stage_group, _ = dist.new_subgroups_by_enumeration(grid.T.tolist())
        self._tied_group = dist.new_group(grid[:, [0, -1]].flatten().tolist())
        self._schedules: dict[tuple[int, bool], Any] = {}

    def weights(self) -> Weights:
        return {name: w for name, w in super().weights().items() if name not in self._remote}

    def backward(
        self, objective: Objective, micro_batches: Sequence[MicroBatch], key: Key
    ) -> list[Weights]:
        self._clear_gradients()
        self._run_schedule(micro_batches, objective, key)
        gradients = {
            name: torch.zeros_like(weight) if weight.grad is None else weight.grad
            for name, weight in self.parameters.items()
        }
        if self.world.replicas > 1:
            untied = [gradient for name, gradient in gradients.items() if name not in self._tied]
            _all_reduce(untied, self._stage_group)
        _all_reduce([gradients[name] for name in self._tied], self._tied_group)
        return [gradients]

    def infer(self, micro_batches: Sequence[MicroBatch]) -> None:
        self._run_schedule(micro_batches, None, ())

    def sum_over_model(self, values: Weights) -> Tensor:
        if not self._is_first:  # the first stage counts the tied weights
            values = values | {name: values[name] * 0 for name in self._tied}
        total = super().sum_over_model(values)
        dist.all_reduce(total, group=self._replica_group)
        return total

    def weight_of_layer(self, state_key: int) -> Tensor | None:
        return weight_of_layer(self._stages, state_key)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        weights = self.world.gather_stages(self.weights())
        if self.world.is_main:
            for name, tensor in self._remote.items():
                tensor.data = weights[name].to(self.device)
            self.model.to(self.device)  # for the other stages' buffers that are never stored
        yield
        self._release_remote()

    def _release_remote(self) -> None:
        for tensor in self._remote.values():
            tensor.data = tensor.new_empty(0)

    def _run_local_stages(self, batch: Batch, state: State) -> tuple[Sums, State]:
        """Stand in for the loss in `forward`. Only the last rank has sums."""
        self._hidden, state = run_stages(self._stages, batch, self._hidden, state)
        sums = self._criterion(output_of(self._hidden), batch) if self._is_last else {}
        return sums, state

    def _run_schedule(
        self, micro_batches: Sequence[MicroBatch], objective: Objective | None, key: Key
    ) -> None:
        if not micro_batches:
            return
        positions = max(micro_batch.batch.positions for micro_batch in micro_batches)
        size = _round_up(self._header_size + positions * self._width)
        training = objective is not None
        if (size, training) not in self._schedules:
            self._schedules[size, training] = self._make_schedule(size, training)
        self._module.run = partial(self._run_micro_batch, micro_batches, objective, key, size)
        # The library splits these among the micro-batches. Only `index` carries anything.
        unused = torch.zeros(self._micro_batch_count, device=self.device)
        inputs = [unused] if self._is_first else []
        self._schedules[size, training].step(
            *inputs,
            target=unused if training and self._is_last else None,
            return_outputs=False,
            index=torch.arange(self._micro_batch_count),
        )
        self._hidden = ()

    def _make_schedule(self, size: int, training: bool) -> Any:
        buffer = self._zeros(size).requires_grad_(training)
        example_input = torch.zeros(1, device=self.device) if self._is_first else buffer
        example_output = self._zeros(1).requires_grad_(training) if self._is_last else buffer
        stage = PipelineStage(
            self._module,
            self.world.stage,
            self.world.stages,
            self.device,
            example_input,
            example_output,
            group=self._replica_group,
        )
        if training:
            return Schedule1F1B(
                stage, self._micro_batch_count, lambda loss, _: loss.sum(), scale_grads=False
            )
        return ScheduleGPipe(stage, self._micro_batch_count)

    def _run_micro_batch(
        self,
        micro_batches: Sequence[MicroBatch],
        objective: Objective | None,
        key: Key,
        size: int,
        received: Tensor,
        index: int,
    ) -> Tensor:
        """Return the buffer for the next rank or, on the last rank, the objective."""
        if index >= len(micro_batches):  # too few rows, but the schedule needs a gradient
            anchor = next(iter(self.parameters.values())).sum() + received.sum()
            return self._zeros(1 if self._is_last else size) + anchor * 0
        self._hidden = () if self._is_first else self._unpack(received)
        with self._seeded(key, index):
            if self._is_last and objective:
                return objective(micro_batches[index])[None]
            self.forward(micro_batches[index])
        return self._zeros(1) if self._is_last else self._pack(self._hidden, size)

    def _pack(self, hidden: Hidden, size: int) -> Tensor:
        shapes = [extent for matrix in hidden for extent in matrix.shape]
        header = self._zeros(0).new_tensor(shapes + [0] * (self._header_size - len(shapes)))
        values = [matrix.flatten().to(header) for matrix in hidden]
        spare = size - self._header_size - sum(map(len, values))
        return torch.cat([header, *values, self._zeros(spare)])

    def _unpack(self, buffer: Tensor) -> Hidden:
        header = buffer[: self._header_size].long().view(-1, 2).tolist()
        shapes = [(rows, columns) for rows, columns in header if rows]
        sizes = [rows * columns for rows, columns in shapes]
        values = buffer[self._header_size : self._header_size + sum(sizes)].split(sizes)
        return tuple(flat.view(shape) for flat, shape in zip(values, shapes, strict=True))

    def _zeros(self, count: int) -> Tensor:
        return next(self._module.parameters()).new_zeros(count)


class _StageModule(nn.ModuleList):
    """This rank's modules as the library sees them. The engine says what they are to run."""

    run: Callable[[Tensor, int], Tensor]

    def forward(self, received: Tensor, index: Tensor) -> Tensor:
        return self.run(received, int(index))


def _identities(module: nn.Module) -> set[int]:
    return set(map(id, weights_of(module).values()))


def _round_up(size: int) -> int:
    """Round up to a power of the square root of two, so that few sizes occur."""
    return math.ceil(2 ** (math.ceil(2 * math.log2(size)) / 2))


def _all_reduce(tensors: list[Tensor], group: Any) -> None:
    """Sum each tensor over the group's ranks, in place, with one message for them all."""
    if not tensors:
        return
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat, group=group)
    totals = flat.split([tensor.numel() for tensor in tensors])
    for tensor, total in zip(tensors, totals, strict=True):
        tensor.copy_(total.view_as(tensor))
