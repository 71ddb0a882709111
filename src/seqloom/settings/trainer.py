"""The trainer's settings, which every task has."""

from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from seqloom.settings.schema import (
    ANY_TIME,
    LOCAL,
    ON_RESUME,
    WHEN_FINE_TUNING,
    Amount,
    Count,
    Flat,
    Positive,
    Rate,
    Section,
    Share,
    Whole,
    when,
)

_RIVALS = (
    {"train.steps", "train.epochs", "train.minutes"},
    {"batch.size", "batch.tokens"},
    {"batch.window", "batch.buckets"},
    {"schedule.from_epoch", "schedule.from_share"},
)
"""Each set has several ways to say one thing."""

_DEFAULT_RATES = {"sgd": 1.0, "speech-sgd": 1.0, "muon": 0.005}
_DEFAULT_MOMENTA = {"speech-sgd": 0.9, "muon": 0.95}


def _path_or_name(value: Any) -> Any:
    """Make a path absolute, and leave anything else, which may name a model on a hub."""
    if value and isinstance(value, str | PathLike) and Path(value).exists():
        return str(Path(value).absolute())
    return value or None


class TrainSettings(Section):
    changes = WHEN_FINE_TUNING | ON_RESUME

    steps: Count | None = None
    """The budget in updates. One budget replaces the others, and the schedule is fitted to it."""
    epochs: Count | None = None
    """The budget in passes over the data."""
    minutes: Positive | None = None
    """The budget in wall time from the first update, with validation and without compiling."""
    seed: Annotated[int, Field(ge=0, lt=2**63), WHEN_FINE_TUNING] = 0
    """Decides the initial weights, the batches and the dropout."""
    accumulate: Annotated[int, Field(ge=1, le=100_000)] = 1
    """Micro-batches that each rank splits its share of a batch into, to save memory."""
    divisor: Literal["tokens", "examples", "window"] = "tokens"
    """What the summed loss is divided by: the batch's real tokens, its examples, or streams x
    `batch.window`."""
    clip_norm: Amount = 1.0
    """Above 0, the largest norm of all gradients together."""
    clip_value: Amount = 0
    """Above 0, the largest magnitude of each element of a gradient."""
    weight_penalty: Amount = 0
    """This times the sum of squares of the weight matrices joins the loss, before clipping."""
    validate_epochs: Count = 1
    """Validation follows each time that this many epochs have ended, and the end of the run."""
    validate_every: Whole = 2000
    """Above 0, validation also comes this many updates after the last one."""
    metric: Annotated[str, WHEN_FINE_TUNING] = "loss"
    """What picks the best model, and what patience and the schedule watch."""
    patience: Whole = 0
    """Validations without improvement before stopping early; 0 is never."""
    final: Literal["best", "last", "running-average", "checkpoint-average"] = "best"
    """The weights of the final model. `checkpoint-average` is the mean of the last
    `checkpoint.snapshots` validations' weights. Giving `train.metric` or `train.patience` replaces
    a default's or a recipe's `last` with `best`."""
    average_epochs: Annotated[Positive, when("train.final", "running-average")] = 5
    """The last epochs, over whose updates the running average is taken."""
    init_from: Annotated[str | None, BeforeValidator(_path_or_name), WHEN_FINE_TUNING, LOCAL] = None
    """A model to fine-tune. Its shape and vocabulary replace the recipe's."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:1`, `mps`, or `auto` for CUDA if it is there, and otherwise the CPU."""
    precision: Annotated[Literal["auto", "float32", "float64", "bfloat16", "float16"], ANY_TIME] = (
        "auto"
    )
    """`auto` takes products in bfloat16 where the hardware has it, and is otherwise `float32`. The
    16-bit types are PyTorch's autocast, with float32 weights; `float16` scales the loss."""
    threads: Annotated[int, Field(ge=0, le=1024)] = 0
    """CPU threads for each rank; 0 takes its share of the cores that the process may use."""
    log_every: Count = 50
    """Updates between lines of `metrics.jsonl`."""
    tensorboard: bool = False
    """Also write TensorBoard event files, under `tensorboard/` in the run folder."""
    report: bool = True
    """Write `report.html` at the end."""

    @property
    def budget(self) -> tuple[str, float]:
        """The unit of the budget, and its size."""
        (budget,) = self._budgets()
        return budget

    def _budgets(self) -> list[tuple[str, float]]:
        sizes = {"steps": self.steps, "epochs": self.epochs, "minutes": self.minutes}
        return [(unit, size) for unit, size in sizes.items() if size]

    @model_validator(mode="after")
    def _has_one_budget(self) -> Self:
        if len(self._budgets()) != 1:
            raise ValueError("give exactly one of train.steps, train.epochs and train.minutes")
        return self


class OptimizerSettings(Section):
    changes = WHEN_FINE_TUNING | ON_RESUME

    name: Annotated[
        Literal["sgd", "speech-sgd", "adam", "adamw", "bert-adam", "muon"], WHEN_FINE_TUNING
    ] = "muon"
    """The update rule. Changing it drops the other `optimizer` keys of lower sources."""
    lr: Positive = _DEFAULT_RATES["muon"]
    """The learning rate that the schedule scales. With another update rule than the task's, it is
    by default 1 for the two SGDs and 0.001 for the Adams."""
    momentum: Annotated[Rate, when("optimizer.name", "sgd", "speech-sgd", "muon")] = 0.95
    """By default 0 for `sgd` and 0.9 for `speech-sgd`."""
    betas: Annotated[
        tuple[Rate, Rate], when("optimizer.name", "adam", "adamw", "bert-adam", "muon")
    ] = (0.9, 0.999)
    """The decay of Adam's two moments. Muon leaves embeddings and vectors to AdamW."""
    eps: Annotated[Positive, when("optimizer.name", "adam", "adamw", "bert-adam", "muon")] = 1e-8
    """Added to Adam's divisor."""
    weight_decay: Amount = 0
    """For matrices only. Added to the gradient by the SGDs and `adam`; decoupled in the others."""
    on_sums: Annotated[bool, when("optimizer.name", "sgd", "speech-sgd", "adam")] = False
    """`weight_decay` and `train.clip_value` refer to the gradient summed over the batch, before it
    is divided. By default so for `speech-sgd`."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_by_name(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        name = str(values.get("name", "muon")).lower()
        defaults = {
            "lr": _DEFAULT_RATES.get(name, 0.001),
            "momentum": _DEFAULT_MOMENTA.get(name, 0),
            "on_sums": name == "speech-sgd",
        }
        return defaults | values


class ScheduleSettings(Section):
    changes = WHEN_FINE_TUNING | ON_RESUME

    name: Annotated[
        Literal[
            "constant", "warmup-decay", "linear", "inverse-sqrt", "epoch-decay", "plateau", "revert"
        ],
        WHEN_FINE_TUNING,
    ] = "warmup-decay"
    """How the learning rate changes. Changing it drops the other `schedule` keys of lower
    sources."""
    warmup: Annotated[Share, when("schedule.name", "warmup-decay", "linear")] = 0.05
    """The share of the budget over which the rate rises from 0."""
    decay: Annotated[Share, when("schedule.name", "warmup-decay")] = 0.7
    """The share of the budget, at its end, over which the rate falls to 0."""
    warmup_steps: Annotated[Count, when("schedule.name", "inverse-sqrt")] = 4000
    """The update at which the rate peaks, at `optimizer.lr`."""
    divide_by: Annotated[
        float, Field(gt=1), when("schedule.name", "epoch-decay", "plateau", "revert")
    ] = 2
    """What each cut divides the rate by."""
    from_epoch: Annotated[Count | None, when("schedule.name", "epoch-decay")] = None
    """The first epoch, counted from 1, that is followed by a cut. Replaces
    `schedule.from_share`."""
    from_share: Annotated[Share | None, when("schedule.name", "epoch-decay")] = None
    """The same as a share of all the epochs in the budget, rounded down."""
    compare: Annotated[Literal["best", "previous"], when("schedule.name", "plateau")] = "best"
    """The validation that each one must beat, to avoid a cut."""
    margin: Annotated[Amount, when("schedule.name", "plateau")] = 0
    """By how much it must, in the units of `train.metric`."""
    lowest_lr: Annotated[Positive, when("schedule.name", "revert")] = 1e-6
    """At or below this rate, a worse result is accepted."""
    attempts: Annotated[Count, when("schedule.name", "revert")] = 20
    """Reverts in all, after which the next rejection ends training."""


class CheckpointSettings(Section):
    changes = WHEN_FINE_TUNING | ON_RESUME

    every: Count = 500
    """Updates between checkpoints. One is also written at the end, and on a signal to stop."""
    keep: Count = 3
    """How many checkpoints stay."""
    snapshots: Whole = 5
    """How many of the last validations' weights stay, for averaging."""


class ParallelSettings(Section):
    changes = WHEN_FINE_TUNING | ON_RESUME

    stages: Count = 1
    """Pipeline stages, each on a rank of its own. Further ranks are data-parallel."""
    devices: list[str] = Field(default=[])
    """The devices of one process that the layers are spread over."""


class TrainerSettings(Section):
    """The sections that the trainer reads."""

    task: str
    """The kind of model and data."""
    train: TrainSettings
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()

    @classmethod
    def defaults_beside(cls, chosen: Flat) -> Flat:
        """To name a metric, even the default one, is to ask for the best weights by it."""
        is_watched = "train.metric" in chosen
        return cls.defaults | {"train.final": "best"} if is_watched else cls.defaults

    @classmethod
    def replaced_by(cls, changed: Flat, lower: Flat) -> set[str]:
        replaced = {key for rivals in _RIVALS if any(map(changed.get, rivals)) for key in rivals}
        for section in "optimizer", "schedule":
            if f"{section}.name" in changed:
                replaced |= {key for key in lower if key.startswith(f"{section}.")}
        if isinstance(changed.get("batch.buckets"), list):
            replaced |= {"batch.scheme", "batch.growth"}
        has_streams = changed.get("batch.window", "batch.window" not in replaced)
        if not has_streams and lower.get("train.divisor") == "window":
            replaced.add("train.divisor")
        if (
            changed.keys() & {"train.metric", "train.patience"}
            and lower.get("train.final") == "last"
        ):
            replaced.add("train.final")
        return replaced

    @model_validator(mode="after")
    def _has_snapshots_to_average(self) -> Self:
        if self.train.final == "checkpoint-average" and not self.checkpoint.snapshots:
            raise ValueError("train.final=checkpoint-average needs checkpoint.snapshots above 0")
        return self
