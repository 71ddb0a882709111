"""A stage of the model on each rank, run by `torch.distributed.pipelining`.

That library fixes the shapes that a stage sends when it is built. So every flow travels flat, in a
buffer that names its true shapes, and one schedule is kept for each size of buffer. All ranks
of a replica collate the same parts, so they pick the same size, and a flow always fits it.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from seqloom.models.stack import Flow
from seqloom.training.engine import Engine, Factors, Key
from seqloom.training.parts import Part
from seqloom.training.placement import divide_layers
from seqloom.training.weights import Weights, weights_of

_PARTS_A_STAGE = 2


class Pipeline(Engine):
    def __init__(self, *args: Any, device: torch.device) -> None:
        super().__init__(*args)
        model, world = self.model, self.world
        self.layers = divide_layers(model, world.stages, "parallel.stages")[world.stage]
        self.part_count *= _PARTS_A_STAGE * world.stages
        self.is_first, self.is_last = world.stage == 0, world.stage == world.stages - 1
        modules = [model.entry] * self.is_first + [model.head] * self.is_last
        modules += [model.layers[index] for index in self.layers]
        self._stage = _Stage(self, modules).to(device)

        everything, own = weights_of(model), set(map(id, weights_of(self._stage).values()))
        tied = set(map(id, model.entry.parameters())) & set(map(id, model.head.parameters()))
        self.weights = {name: tensor for name, tensor in everything.items() if id(tensor) in own}
        self._tied = [name for name, tensor in self.parameters.items() if id(tensor) in tied]
        self._absent = {n: tensor for n, tensor in everything.items() if n not in self.weights}
        self._release()

        grid = torch.arange(world.size).view(world.replicas, world.stages)
        self._chain, _ = dist.new_subgroups_by_enumeration(grid.tolist())
        self._peers, _ = dist.new_subgroups_by_enumeration(grid.T.tolist())
        self._ends = dist.new_group(grid[:, [0, -1]].flatten().tolist())
        self._schedules: dict[tuple[int, bool], Any] = {}

    def gradients(self, parts: Sequence[Part], factors: Factors, key: Key) -> list[Weights]:
        self.model.zero_grad()
        self._step(parts, factors, key)
        gradients = self.accumulated()
        if self.world.replicas > 1:
            _sum_over(self._peers, [g for name, g in gradients.items() if name not in self._tied])
        _sum_over(self._ends, [gradients[name] for name in self._tied])
        return [gradients]

    def run(self, parts: Sequence[Part]) -> None:
        self._step(parts, None, ())

    def squared_norm(self, squares: Weights) -> Tensor:
        counted_elsewhere = () if self.is_first else self._tied
        total = super().squared_norm(squares | {n: squares[n] * 0 for n in counted_elsewhere})
        dist.all_reduce(total, group=self._chain)
        return total

    @contextmanager
    def assembled(self) -> Iterator[None]:
        whole = self.world.whole(self.weights)
        for name, tensor in self._absent.items() if whole else ():
            tensor.data = whole[name].to(self.device)
        yield
        self._release()

    def _release(self) -> None:
        for tensor in self._absent.values():
            tensor.data = tensor.new_empty(0)

    def _step(self, parts: Sequence[Part], factors: Factors | None, key: Key) -> None:
        if not parts:
            return
        positions = max(part.batch.positions for part in parts)
        needed = self._stage.header + positions * self.model.flow_width
        size, training = math.ceil(2 ** (math.ceil(2 * math.log2(needed)) / 2)), factors is not None
        if (size, training) not in self._schedules:
            self._schedules[size, training] = self._schedule(size, training)
        self._stage.work = parts, factors, key, size
        unused = torch.zeros(self.part_count, device=self.device)
        self._schedules[size, training].step(
            *([unused] if self.is_first else []),
            target=unused if training and self.is_last else None,
            return_outputs=False,
            index=torch.arange(self.part_count),
        )

    def _schedule(self, size: int, training: bool) -> Any:
        buffer, single = (self._stage.zeros(n).requires_grad_(training) for n in (size, 1))
        ends = (
            torch.zeros(1, device=self.device) if self.is_first else buffer,
            single if self.is_last else buffer,
        )
        stage = PipelineStage(
            self._stage, self.world.stage, self.world.stages, self.device, *ends, group=self._chain
        )
        if training:
            return Schedule1F1B(
                stage, self.part_count, lambda objective, _: objective.sum(), scale_grads=False
            )
        return ScheduleGPipe(stage, self.part_count)


class _Stage(nn.Module):
    work: tuple[Sequence[Part], Factors | None, Key, int]

    def __init__(self, engine: Pipeline, modules: list[nn.Module]) -> None:
        super().__init__()
        self.engine, self.own = engine, nn.ModuleList(modules)
        self.header = 2 * (len(engine.model.layers) + 2)  # room for the shapes of the longest flow

    def forward(self, received: Tensor, index: Tensor) -> Tensor:
        engine, model, (parts, factors, key, size) = self.engine, self.engine.model, self.work
        if int(index) >= len(parts):  # fewer rows than parts: the schedule still needs a gradient
            anchor = next(iter(engine.parameters.values())).sum() + received.sum()
            return self.zeros(1 if engine.is_last else size) + anchor * 0
        part = parts[int(index)]
        with engine.random(key, int(index)), engine.autocast():
            flow = model.entry(part.batch) if engine.is_first else self._unpacked(received)
            flow, after = model.through(engine.layers, part.batch, flow, part.before)
            sums = model.head(part.batch, flow) if engine.is_last else {}
        part.record(sums, after)
        if engine.is_last:
            return engine.objective(sums, factors)[None] if factors else self.zeros(1)
        shapes = [extent for x in flow for extent in x.shape]
        header = self.zeros(0).new_tensor(shapes + [0] * (self.header - len(shapes)))
        spare = size - self.header - sum(x.numel() for x in flow)
        return torch.cat([header, *(x.flatten().to(header) for x in flow), self.zeros(spare)])

    def zeros(self, count: int) -> Tensor:
        return next(self.parameters()).new_zeros(count)

    def _unpacked(self, buffer: Tensor) -> Flow:
        shapes = [shape for shape in buffer[: self.header].long().view(-1, 2).tolist() if shape[0]]
        sizes = [rows * columns for rows, columns in shapes]
        flat = buffer[self.header : self.header + sum(sizes)].split(sizes)
        return tuple(x.view(shape) for x, shape in zip(flat, shapes, strict=True))


def _sum_over(group: Any, tensors: list[Tensor]) -> None:
    """In one reduction."""
    if tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat, group=group)
        for tensor, total in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))
