"""From a task's settings to its assets, data sets, model and task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from seqloom.data.corpora import ExampleIndex, TextCorpora
from seqloom.data.dataset import Dataset, Splits
from seqloom.data.findings import (
    Finding,
    find_duplicates,
    find_overlap,
    find_too_little,
    find_unknown_symbols,
)
from seqloom.data.holding_out import HeldOut, HoldingOut, Split, hold_out
from seqloom.data.layout import Indices
from seqloom.data.tokenizers import Tokenizer
from seqloom.errors import InputError, first_few, log, refuse
from seqloom.nn.layers import initialise
from seqloom.parallel.machine import memory_of
from seqloom.pretrained.adapters import merged, rank_of
from seqloom.runs.data import compare_data
from seqloom.runs.folder import files_of_model
from seqloom.runs.model_folder import write_model
from seqloom.runs.outcome import Baseline
from seqloom.runs.weights import Weights, assign, inherit, weights_of
from seqloom.settings.data import as_paths
from seqloom.settings.recipe import RecipeSettings
from seqloom.settings.schema import Flat
from seqloom.tasks.samples import Samples
from seqloom.tasks.sizing import CorpusSize, Sizes
from seqloom.training.task import Task


class Assets(Protocol):
    """What a task learns from its data before training, such as a vocabulary. It never changes."""

    def save(self, folder: Path) -> None: ...


S = TypeVar("S", bound=RecipeSettings)
A = TypeVar("A", bound=Assets)
M = TypeVar("M", bound=nn.Module)
T = TypeVar("T", bound=Tokenizer)
C = TypeVar("C", bound=TextCorpora)


@dataclass(frozen=True)
class Bundle(Generic[S, A, M]):
    """A model with its settings and assets: all that a model folder holds."""

    builder: "Builder[S, A, M]"
    assets: A
    model: M
    folder: Path | None = None
    """The run folder or the model folder that it was opened from."""
    described_data: Callable[[], dict[str, Any]] | None = None
    """Reads what its run recorded of the data, if it was opened from a run."""

    @property
    def files(self) -> list[Path]:
        """The files that it was read from, which no output may replace."""
        return files_of_model(self.folder) if self.folder else []

    @property
    def settings(self) -> S:
        return self.builder.settings

    def task(self) -> Task:
        return self.builder.make_task(self.model, self.assets)

    def read_validation(self) -> Dataset:
        """Read the validation data: that of `data.valid`, or just what the run held out."""
        if valid := self.settings.data.valid:
            return self.builder.read(self.assets, as_paths(valid))
        _, held_out = self.builder.read_training(self.assets)
        assert held_out is not None
        if self.described_data:
            compare_data(self.described_data()["valid"], held_out, "name other data with --data")
        return held_out

    def shareable(self) -> Self:
        return replace(self, assets=self.builder.shareable(self.assets))

    def save(self, folder: Path, chosen: Flat | None = None) -> None:
        write_model(folder, chosen or {}, self.builder.finished(self.model), self.settings)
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

    baselines: ClassVar[Sequence[Baseline]]
    """A finished run is held to the first of these that it has the figures for."""

    enough_data: ClassVar[tuple[int, str]] = 50_000, "tokens"
    """Less than this is too little to train on from nothing."""

    sizes: ClassVar[Sizes | None] = None
    """What `model.size` chooses from. A task that has them also has `measure_corpus`."""

    is_on_hub: ClassVar[bool] = False
    """Whether a model of this task can be named on Hugging Face."""

    starts_from: ClassVar[Sequence[str]] = ()
    """The tasks, beside its own, whose models `train.init_from` may name."""

    holding_out: ClassVar[HoldingOut]

    def __init__(self, settings: S) -> None:
        self.settings = settings
        self.recall_held_out: Callable[[], HeldOut] | None = None
        """A stored run sets this, so that it never chooses anew."""

    @property
    @abstractmethod
    def training_examples(self) -> ExampleIndex:
        """All the examples of `data.train`, before any is held out."""

    @abstractmethod
    def learn_assets(self) -> A:
        """Learn the assets from the training data, and never from what is held out of it."""

    @abstractmethod
    def load_assets(self, folder: Path) -> A:
        """Read what the assets' `save` wrote."""

    def resume_assets(self, assets: A) -> A:
        """Return the assets with which a run goes on, and which its final model will have."""
        return assets

    def shareable(self, assets: A) -> A:
        """Leave out of a stored model's assets what must not go into a copy for sharing."""
        return assets

    @abstractmethod
    def adapt_assets(self, assets: A) -> A:
        """Return the assets with which another model is fine-tuned on this training data."""

    def assets_from(self, source: Bundle) -> A:
        """Do the same, for a task that needs the source's model for that."""
        return self.adapt_assets(source.assets)

    @abstractmethod
    def read(self, assets: A, paths: Sequence[str]) -> Dataset:
        """Read data for evaluation, where nothing is left out."""

    @abstractmethod
    def read_training(self, assets: A) -> tuple[Dataset, Dataset | None]:
        """Read the training data and, without `data.valid`, hold out a part of it."""

    @abstractmethod
    def make_model(self, assets: A) -> M:
        """Make the model with new weights, drawn from PyTorch's generator."""

    @abstractmethod
    def make_task(self, model: M, assets: A) -> Task: ...

    @abstractmethod
    def samples(self, bundle: Bundle[S, A, M], dataset: Any) -> Samples:
        """Show, for the report, what a model makes of some validation data."""

    @classmethod
    def implied_by(cls, source: Bundle, chosen: Flat) -> Flat:
        """Choose the settings that suit the model that a run starts from, and what is `chosen`."""
        return {}

    def measure_corpus(self) -> CorpusSize:
        """Say how much there is to train on, without learning the assets."""
        raise NotImplementedError

    def choose_size(self, corpus: CorpusSize, ranks: int) -> Flat:
        """Choose among the sizes, for a run on that corpus and that many ranks."""
        assert self.sizes is not None
        return self.sizes.choose(corpus, self.settings, ranks)

    def resized(self, settings: S) -> Self:
        """Take settings that differ only in the size, and keep what has been read of the data."""
        builder = copy(self)
        builder.settings = settings
        return builder

    def inherit(self, bundle: Bundle[S, A, M], source: Bundle) -> None:
        """Give a new model the weights of the one that it is fine-tuned from."""
        inherit(weights_of(bundle.model), weights_of(source.model))

    def finished(self, model: M) -> Weights:
        """Return the weights that a model folder has."""
        return merged(weights_of(model))

    def restore(self, model: M, weights: Weights, origin: object) -> None:
        """Give a new model stored weights. Adapters that it lacks are merged."""
        live = weights_of(model)
        assign(live, weights if rank_of(live) else merged(weights), origin)

    def add_adapters(self, model: M) -> None:
        """Freeze parts of a model to fine-tune, and add what learns beside them."""

    def can_do_task(self, source: Bundle, assets: A) -> bool:
        """Tell whether a model that has just inherited from the source is worth scoring."""
        return source.settings.task == self.settings.task

    def suggest_start(self) -> str:
        """Name a published model that suits the training data and the budget, if there is any."""
        return ""

    @property
    def training_copies(self) -> int:
        """Training holds the weights, their gradients and two moments. Where `train.tune` says
        what is trained, `add_adapters` counts those."""
        return 4 if getattr(self.settings.train, "tune", "auto") == "auto" else 1

    @property
    def training_paths(self) -> list[str]:
        if self.settings.data.train is None:
            raise InputError("data.train is not set; name your training data with data.train=PATH")
        return as_paths(self.settings.data.train)

    def choose_held_out(self, examples: ExampleIndex) -> Split:
        return hold_out(examples, self.holding_out)

    @cached_property
    def split(self) -> Split | None:
        """The examples to train on and those held out, unless there is `data.valid`."""
        if self.settings.data.valid:
            return None
        if self.recall_held_out:
            return self.recall_held_out().split(self.training_examples)
        return self.choose_held_out(self.training_examples)

    @property
    def training_items(self) -> Indices:
        return self.split.training if self.split else self.training_examples.items

    def save_for_run(self, assets: A, folder: Path) -> None:
        """Write the assets and, since a model folder must not have that, what is held out."""
        assets.save(folder)
        if self.split:
            HeldOut.of(self.split, self.training_examples).save(folder)

    def read_splits(self, assets: A) -> Splits:
        """Read all the data of a run. The problems of every split are reported together."""
        data = self.settings.data
        datasets: dict[str, Any] = {}
        problems = []
        for name, paths in (
            ("train", self.training_paths),
            ("valid", data.valid),
            ("test", data.test),
        ):
            try:
                if name == "train":
                    datasets["train"], datasets["valid"] = self.read_training(assets)
                    self._weigh(datasets["train"])
                elif paths:
                    datasets[name] = self.read(assets, as_paths(paths))
            except InputError as error:
                problems.append(str(error))
        refuse(problems)
        return Splits(**datasets)

    def findings(self, splits: Splits) -> list[Finding]:
        """List what the user should know about the data before training on it."""
        found = [*find_overlap(splits), *find_duplicates(splits), *find_unknown_symbols(splits)]
        if not self.settings.train.init_from:
            found += find_too_little(splits.train, *self.enough_data, self.suggest_start)
        return found + self.find_misread(splits.named().values())

    def find_misread(self, datasets: Iterable[Dataset]) -> list[Finding]:
        """Report files that could be read, but seem to be of another form than the task takes."""
        return []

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
        with torch.device("meta"), WithoutFilling():
            return sum(weight.numel() for weight in self.make_model(assets).parameters())

    def _weigh(self, train: Dataset) -> None:
        if not (weights := self.settings.data.weights):
            return
        present = set(train.corpora(0).tolist())
        refuse(
            f"{path} has no example left to train on, so it cannot have its share of data.weights"
            for corpus, path in enumerate(self.training_paths)
            if weights[corpus] and corpus not in present
        )
        train.weights = weights


class TextBuilder(Builder[S, A, M], Generic[S, A, M, C]):
    """A builder whose examples are read from text files."""

    bytes_per_token: ClassVar[float]
    """What a task that has `sizes` expects, before it has a vocabulary."""

    @abstractmethod
    def open(self, paths: Sequence[str]) -> C: ...

    @cached_property
    def training_text(self) -> C:
        return self.open(self.training_paths)

    @property
    def training_examples(self) -> ExampleIndex:
        return self.training_text.index

    @property
    def training_origin(self) -> list[Any]:
        """All that decides the text that is trained on, as a key for the cache."""
        return self.training_text.origin(self.training_items)

    def measure_corpus(self) -> CorpusSize:
        sizes = self.training_text.bytes_of(self.training_items)
        return CorpusSize.of_text(sizes, self.bytes_per_token)


def extend_tokenizer(tokenizer: T, lines: Iterable[str], size: int) -> T:
    """Give a model's tokenizer what it lacks for a new text, and say so."""
    extended = tokenizer.extended(lines, size)
    if new := extended.symbols[len(tokenizer) :]:
        log.warning(
            "the vocabulary of train.init_from grows from %s to %s entries, for what it could not "
            "write (%s); the old entries keep their ids and weights",
            f"{len(tokenizer):,}",
            f"{len(extended):,}",
            first_few(new),
        )
    return extended


class WithoutFilling(TorchFunctionMode):
    """Skips drawing initial values, for weights that are only counted or will be overwritten."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **(kwargs or {}))
