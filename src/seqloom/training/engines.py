"""Choosing how a model is run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from seqloom.errors import InputError
from seqloom.models.stack import Stack
from seqloom.training.data_parallel import DataParallel
from seqloom.training.engine import Engine
from seqloom.training.lanes import Lanes
from seqloom.training.machine import find_device
from seqloom.training.placement import Spread
from seqloom.training.settings import TrainerSettings
from seqloom.training.world import World


@contextmanager
def running(model: Stack, settings: TrainerSettings, world: World) -> Iterator[Engine]:
    """Put the model on its devices, and yield the engine that the settings ask for."""
    train, parallel = settings.train, settings.parallel
    devices = [find_device(name, "parallel.devices") for name in parallel.devices]
    devices = devices or [find_device(train.device)]
    if world.size % parallel.stages:
        raise InputError(
            f"parallel.stages={parallel.stages} needs a multiple of that many ranks, and there are "
            f"{world.size}; start it with torchrun --nproc-per-node {parallel.stages} -m seqloom"
        )
    world, device = replace(world, stages=parallel.stages), devices[0]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with Lanes(device.type == "cpu" and world.size == len(devices) == 1, train.threads) as lanes:
        common = model, lanes, world, train.accumulate, train.precision
        if parallel.stages > 1:
            from seqloom.training.pipeline import Pipeline  # slow to import

            yield Pipeline(*common, device=device)
            return
        spread = Spread(model, devices) if len(devices) > 1 else None
        if not spread:
            model.to(device)
        yield (DataParallel if world.size > 1 else Engine)(*common, spread)
