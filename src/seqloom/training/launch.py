"""Choosing the devices, the lanes and the engine that the settings ask for."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from seqloom.errors import InputError
from seqloom.parallel.data_parallel import DataParallel
from seqloom.parallel.engine import Engine, Resources
from seqloom.parallel.lanes import Lanes
from seqloom.parallel.machine import find_device, local_ranks
from seqloom.parallel.placement import Placement
from seqloom.parallel.world import World
from seqloom.settings.trainer import ParallelSettings, TrainSettings
from seqloom.training.task import Task

_MOST_TUNED_IN_LANES = 30_000_000
"""Each lane packs all the weights and writes all their gradients. With more, that takes longer than
its share of a small batch, as in fine-tuning."""


def training_devices(train: TrainSettings, parallel: ParallelSettings) -> list[torch.device]:
    """Find the devices that hold this rank's layers, from the first to the last."""
    devices = [find_device(name, "parallel.devices") for name in parallel.devices]
    return devices or [find_device(train.device)]


@contextmanager
def open_engine(
    task: Task,
    world: World,
    train: TrainSettings,
    parallel: ParallelSettings,
    fixed: Collection[str] = (),
) -> Iterator[Engine]:
    """Put the task's model on its devices, and yield the engine that runs it there."""
    if local_ranks() > 1 and any(name.lower() != "cpu" for name in parallel.devices):
        raise InputError(
            "parallel.devices is for one rank on a machine, and all of its ranks would take the "
            "same devices; spread the layers with parallel.stages"
        )
    devices = training_devices(train, parallel)
    if world.size % parallel.stages:
        raise InputError(
            f"parallel.stages={parallel.stages} needs a multiple of that many ranks, and there are "
            f"{world.size}; start it with torchrun --nproc-per-node {parallel.stages} -m seqloom"
        )
    world = replace(world, stages=parallel.stages)
    if devices[0].type == "cuda":
        torch.cuda.set_device(devices[0])
    is_one_cpu = world.size == 1 and devices == [torch.device("cpu")]
    trained = sum(x.numel() for x in task.model.parameters() if x.requires_grad)
    is_large = train.init_from and trained > _MOST_TUNED_IN_LANES and not task.fills_lanes
    with Lanes(divide=is_one_cpu and task.is_pure and not is_large, threads=train.threads) as lanes:
        resources = Resources(lanes, world, train.accumulate, train.precision, task.is_pure, fixed)
        yield _engine(task, resources, devices)


def _engine(task: Task, resources: Resources, devices: list[torch.device]) -> Engine:
    if resources.world.stages > 1:
        from seqloom.parallel.pipeline import Pipeline  # slow to import

        return Pipeline(task.model, task.criterion, resources, devices[0])
    placement = None
    if len(devices) > 1:
        placement = Placement(task.model, task.criterion, devices)
    else:
        task.model.to(devices[0])
    kind = DataParallel if resources.world.size > 1 else Engine
    return kind(task.model, task.loss, resources, placement)
