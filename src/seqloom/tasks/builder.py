"""From a task's settings to its assets, data sets, model and task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from seqloom.data.dataset import Dataset, Splits
from seqloom.errors import InputError, refuse
from seqloom.nn.layers import initialise
from seqloom.parallel.machine import memory_of
from seqloom.runs.model_folder import write_model
from seqloom.settings.recipe import RecipeSettings
from seqloom.tasks.showcase import Showcase
from seqloom.training.task import Task


class Assets(Protocol):
    """What a task learns from its data before training, such as a vocabulary. It never changes."""

    def save(self, folder: Path) -> None: ...


S = TypeVar("S", bound=RecipeSettings)
A = TypeVar("A", bound=Assets)
M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class Bundle(Generic[S, A, M]):
    """A model with its settings and assets: all that a model folder holds."""

    builder: "Builder[S, A, M]"
    assets: A
    model: M

    @property
    def settings(self) -> S:
        return self.builder.settings

    def task(self) -> Task:
        return self.builder.make_task(self.model, self.assets)

    def save(self, folder: Path) -> None:
        write_model(folder, self.model, self.settings)
        self.assets.save(folder)


class Builder(ABC, Generic[S, A, M]):
    """Makes the parts of one task. Each method is given all that it needs beside the settings, so
    they can be called in any order."""

    settings_class: ClassVar[type[RecipeSettings]]

    loaded_class: ClassVar[type[Any]]
    """What `seqloom.load` wraps a bundle in."""

    exports: ClassVar[Mapping[str, str]] = {}
    """For each runtime, the module whose `write(bundle, folder)` exports a model to it."""

    headlines: ClassVar[Mapping[str, str]] = {}
    """Metrics with their names in words. The report draws the first that a run has logged."""

    def __init__(self, settings: S) -> None:
        self.settings = settings

    @abstractmethod
    def learn_assets(self) -> A:
        """Learn the assets from the training data."""

    @abstractmethod
    def load_assets(self, folder: Path) -> A:
        """Read what the assets' `save` wrote."""

    def adapt_assets(self, assets: A) -> A:
        """Return the assets with which another model is fine-tuned on this training data."""
        return assets

    @abstractmethod
    def read(self, assets: A, path: str) -> Dataset:
        """Read data for evaluation, where nothing is left out."""

    @abstractmethod
    def read_training(self, assets: A, hold_out: bool) -> tuple[Dataset, Dataset | None]:
        """Read the training data and, if asked, hold out a part of it for validation."""

    @abstractmethod
    def make_model(self, assets: A) -> M:
        """Make the model with new weights, drawn from PyTorch's generator."""

    @abstractmethod
    def make_task(self, model: M, assets: A) -> Task: ...

    @abstractmethod
    def showcase(self, bundle: Bundle[S, A, M], dataset: Any) -> Showcase:
        """Show, for the report, what a model makes of some validation data."""

    @property
    def training_path(self) -> str:
        if self.settings.data.train is None:
            raise InputError("data.train is not set; name your training data with data.train=PATH")
        return self.settings.data.train

    def read_splits(self, assets: A) -> Splits:
        """Read all the data of a run. The problems of every split are reported together."""
        data = self.settings.data
        datasets: dict[str, Any] = {}
        problems = []
        for name, path in ("train", self.training_path), ("valid", data.valid), ("test", data.test):
            try:
                if name == "train":
                    datasets["train"], datasets["valid"] = self.read_training(
                        assets, not data.valid
                    )
                elif path:
                    datasets[name] = self.read(assets, path)
            except InputError as error:
                problems.append(str(error))
        refuse(problems)
        return Splits(**datasets)

    def read_validation(self, assets: A) -> Dataset:
        """Read a run's validation data, whether it was named or held out."""
        if self.settings.data.valid:
            return self.read(assets, self.settings.data.valid)
        _, held_out = self.read_training(assets, hold_out=True)
        assert held_out is not None
        return held_out

    def build(self, assets: A, copies: int = 1) -> Bundle[S, A, M]:
        """Make the model from the seed, on the CPU, if that many copies of its weights fit."""
        settings = self.settings
        dtype = torch.float64 if settings.train.precision == "float64" else torch.float32
        parameters = self.count_parameters(assets)
        needed = parameters * dtype.itemsize * copies
        available = memory_of(torch.device("cpu"))
        if needed > available:
            raise InputError(
                f"the model has {parameters:,} parameters and needs {needed / 2**30:,.1f} GiB, "
                f"but there are {available / 2**30:,.1f} GiB of memory; "
                "lower model.width, model.layers or vocab.size"
            )
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(settings.train.seed)
            model = self.make_model(assets).to(dtype)
            initialise(model, settings.model.init, settings.model.init_scale)
        return Bundle(self, assets, model)

    def count_parameters(self, assets: A) -> int:
        """Count the model's parameters without making them."""
        with torch.device("meta"), _WithoutFilling():
            return sum(weight.numel() for weight in self.make_model(assets).parameters())


class _WithoutFilling(TorchFunctionMode):
    """Skips drawing initial values, which for tensors without storage loads much of PyTorch."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **(kwargs or {}))
