"""The settings that `fit` takes, and the recipe that it starts from."""

from typing import Annotated, Literal

from seqloom.settings.data import BatchSettings
from seqloom.settings.schema import WHEN_FINE_TUNING, Flat
from seqloom.settings.trainer import TrainerSettings, TrainSettings
from seqloom.tasks import FIT

RECIPE: Flat = {
    "task": FIT,
    "train.epochs": 10,
    "train.clip_norm": 1.0,
    "train.validate_every": 2000,
    "batch.size": 32,
    "batch.eval_size": 32,
    "optimizer.name": "muon",
    "optimizer.lr": 0.02,
    "optimizer.weight_decay": 0.1,
    "schedule.name": "warmup-decay",
}
"""A run stores this and goes on with its own copy, so it may improve from release to release."""


class FitTrainSettings(TrainSettings):
    divisor: Literal["tokens", "examples"] = "tokens"
    """What the summed loss is divided by: the `tokens` that the loss counts, or the examples."""
    metric: Annotated[str, WHEN_FINE_TUNING] = "loss"
    """What picks the best model, and what patience and the schedule watch: any key of the loss
    but `tokens`."""
    metric_goal: Annotated[Literal["auto", "min", "max"], WHEN_FINE_TUNING] = "auto"
    """Whether less or more of `train.metric` is better. `auto` goes by its name."""


class FitSettings(TrainerSettings):
    train: FitTrainSettings
    batch: BatchSettings

    # Products in bfloat16 are taken by seqloom's own layers, which a user's model need not have.
    defaults = {"train.precision": "float32", "schedule.decay": 0.6}
