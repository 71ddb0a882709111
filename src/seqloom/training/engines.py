"""Choosing how a model is run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from seqloom.errors import InputError
from seqloom.models.stack import Stack
from seqloom.training.engine import Engine
from seqloom.training.lanes import Lanes
from seqloom.training.machine import find_device
from seqloom.training.settings import TrainerSettings
from seqloom.training.world import World


@contextmanager
def running(model: Stack, settings: TrainerSettings, world: World) -> Iterator[Engine]:
    """Put the model on its devices, and yield the engine that the settings ask for."""
    train, parallel = settings.train, settings.parallel
    device = find_device(train.device)
    with Lanes(device.type == "cpu" and world.size == 1, train.threads) as lanes:
        yield Engine(model.to(device), lanes, world, train.accumulate, train.precision)
