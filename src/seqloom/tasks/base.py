"""What every task does the same way."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from seqloom.data.dataset import Dataset
from seqloom.errors import InputError, refuse, require_within
from seqloom.files import FORMAT, PathLike, write_json
from seqloom.models.stack import Stack, initialise
from seqloom.tasks.settings import Settings
from seqloom.training.engine import Engine
from seqloom.training.job import Metrics, Splits
from seqloom.training.lanes import Lanes
from seqloom.training.machine import memory_of
from seqloom.training.weights import to_bytes, weights_of
from seqloom.training.world import World

S = TypeVar("S", bound=Settings)
M = TypeVar("M", bound=Stack)

DATA_KEYS = ("data.train", "data.valid", "data.test", "data.allow_commands")
PRIVATE_KEYS = (*DATA_KEYS, "train.init_from", "vocab.file")
"""Settings that point outside a model folder, and so are never stored in one or read from one."""


@dataclass(frozen=True)
class Picture:
    """A matrix for the report to draw."""

    title: str
    values: Any
    columns: list[str] | str
    """A label for each column, or one for the axis."""
    rows: list[str] | str
    cells: list[list[str]] | None = None
    """Text to write in each cell."""


@dataclass(frozen=True)
class Showcase:
    """What a model does, for people to look at."""

    headings: tuple[str, ...]
    samples: Sequence[tuple[str, ...]]
    picture: Picture | None = None


class Task(ABC, Generic[S, M]):
    """A model with its settings and its *assets*: what it learned from the data before training,
    such as a vocabulary. The verbs of a subclass are what `seqloom.load` offers."""

    settings_class: ClassVar[type[Settings]]
    rising: ClassVar[tuple[str, ...]] = ()
    """The metrics of which more is better."""

    model: M

    def __init__(self, settings: S) -> None:
        self.settings = settings

    @abstractmethod
    def learn_assets(self) -> None:
        """From the training data."""

    @abstractmethod
    def load_assets(self, folder: Path) -> None: ...

    @abstractmethod
    def save_assets(self, folder: Path) -> None: ...

    @abstractmethod
    def make_model(self) -> M: ...

    @abstractmethod
    def read(self, path: str) -> Dataset:
        """For evaluation: nothing is left out."""

    @abstractmethod
    def read_training(self, path: str, hold_out: bool) -> tuple[Dataset, Dataset | None]:
        """For training, and if asked a held-out part for validation."""

    @abstractmethod
    def showcase(self, dataset: Any) -> Showcase: ...

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        return {"loss": sums["loss"] / max(sums["tokens"], 1), "tokens": int(sums["tokens"])}

    def decode_all(self, dataset: Any, lanes: Lanes, final: bool) -> tuple[Metrics, list[str]]:
        return {}, []

    def cost(self, metrics: Metrics) -> float:
        name = self.settings.train.metric
        if not math.isfinite(float(metrics["loss"])):
            return math.nan
        return float(metrics[name]) * (-1 if name in self.rising else 1)

    @property
    def training_path(self) -> str:
        if self.settings.data.train is None:
            raise InputError("data.train is not set; name your training data with data.train=PATH")
        return self.settings.data.train

    def splits(self) -> Splits:
        """The problems of all three are reported together."""
        data, problems, found = self.settings.data, [], dict[str, Any]()
        for name, path in ("train", self.training_path), ("valid", data.valid), ("test", data.test):
            try:
                if path and name == "train":
                    found["train"], found["valid"] = self.read_training(path, not data.valid)
                elif path:
                    found[name] = self.read(path)
            except InputError as error:
                problems.append(str(error))
        refuse(problems)
        return Splits(found["train"], found["valid"], found.get("test"))

    def build(self, copies: int = 1) -> Self:
        """Make the model, from the seed, on the CPU, if that many copies of its weights fit."""
        settings = self.settings
        dtype = torch.float64 if settings.train.precision == "float64" else torch.float32
        size, memory = self.size(), memory_of(torch.device("cpu"))
        if (needed := size * dtype.itemsize * copies) > memory:
            raise InputError(
                f"the model has {size:,} parameters and needs {needed / 2**30:,.1f} GiB, "
                f"but there are {memory / 2**30:,.1f} GiB of memory; "
                "lower model.width, model.layers or vocab.size"
            )
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(settings.train.seed)
            self.model = self.make_model().to(dtype)
            initialise(self.model, settings.model.init, settings.model.init_scale)
        return self

    def size(self) -> int:
        """The number of parameters, found without making them."""
        with torch.device("meta"), _WithoutFilling():
            return sum(weight.numel() for weight in self.make_model().parameters())

    def save(self, folder: Path) -> None:
        settings = {k: v for k, v in self.settings.flat().items() if k not in PRIVATE_KEYS}
        write_json(folder / "model.json", {"format": FORMAT, "settings": settings})
        (folder / "model.safetensors").write_bytes(to_bytes(weights_of(self.model)))
        self.save_assets(folder)

    def evaluate(self, data: PathLike | None = None, batch_size: int | None = None) -> Metrics:
        """The metrics on `data`; for a run, by default on its test or else validation data."""
        dataset = self.read(str(data)) if data else self.own_data()
        if batch_size is not None:
            require_within("the batch size", batch_size, 1, 10**6)
            dataset.batch = dataset.batch.model_copy(update={"eval_size": batch_size})
        with self.inference() as lanes:
            sums = Engine(self.model, lanes, World()).evaluate(dataset)
            return self.metrics(sums) | self.decode_all(dataset, lanes, final=True)[0]

    def own_data(self, prefer_test: bool = True) -> Dataset:
        data = self.settings.data
        if data.train is None:
            raise InputError("a model folder names no data; say what to evaluate on, with --data")
        if path := (prefer_test and data.test) or data.valid:
            return self.read(path)
        held_out = self.read_training(data.train, hold_out=True)[1]
        assert held_out is not None
        return held_out

    @contextmanager
    def inference(self) -> Iterator[Lanes]:
        self.model.eval()
        with torch.no_grad(), Lanes(next(self.model.parameters()).is_cpu) as lanes:
            yield lanes


class _WithoutFilling(TorchFunctionMode):
    """Skips drawing initial values, which for tensors without storage loads much of PyTorch."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **(kwargs or {}))


def exp(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf
