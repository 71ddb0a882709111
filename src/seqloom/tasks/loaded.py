"""What `seqloom.load` returns, and running a trained model over examples that are at hand."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Generic, NotRequired, TypedDict, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from seqloom.data.cache import using_cache
from seqloom.data.dataset import Dataset
from seqloom.data.findings import find_trained_on, warn_of
from seqloom.data.layout import Indices, Layout
from seqloom.data.plans import POSITIONS, similar_lengths
from seqloom.errors import InputError, log, require_within, saying_things_once
from seqloom.files import PathLike
from seqloom.formats.text import normalise_text
from seqloom.kernels.cpu.kernel import compiles
from seqloom.kernels.cpu.products import Arithmetic, Precision
from seqloom.parallel.engine import Engine, Resources
from seqloom.parallel.lanes import Lanes
from seqloom.settings.data import as_paths
from seqloom.settings.recipe import DecodeSettings
from seqloom.tasks.builder import A, Bundle, M, S
from seqloom.training.task import Metrics
from seqloom.training.validation import summed_metrics

R = TypeVar("R")

_MOST_LANES = 8  # they hold no gradients here, but still share the interpreter


class Score(TypedDict):
    """A line's log-probability in nats, with what it takes to compare that with another's."""

    log_probability: float
    tokens: int
    """The line's end is one of them."""
    unknown: int
    bits_per_byte: NotRequired[float]


def score_of(log_probability: float, ids: list[int], unknown_id: int) -> Score:
    unknown = ids.count(unknown_id)
    return Score(log_probability=log_probability, tokens=len(ids) + 1, unknown=unknown)


@contextmanager
def inference(
    model: nn.Module, arithmetic: Arithmetic | None = None, divide: bool = True
) -> Iterator[Lanes]:
    """Turn off dropout and gradients, and yield the lanes to run the model in."""
    if model.training:  # going through its modules takes a tenth of a short text's time
        model.eval()
    lanes = Lanes(divide=divide and next(model.parameters()).is_cpu, most=_MOST_LANES)
    with torch.no_grad(), lanes, (arithmetic or Arithmetic()).in_use():
        yield lanes


def decoding_arithmetic(model: nn.Module, settings: DecodeSettings) -> Arithmetic:
    """Make the arithmetic to search or sample in. It serves until the weights next change."""
    weight = next(model.parameters())
    if settings.precision != "float32" and not compiles(weight):
        log.warning(
            "decode.precision=%s is for float32 models on the CPU; this one runs in %s on %s",
            settings.precision,
            str(weight.dtype).removeprefix("torch."),
            weight.device,
        )
    return Arithmetic(Precision[settings.precision.upper()], frozen=True)


def map_batched(
    run: Callable[[Indices], Iterable[R]],
    lengths: Sized,
    size: int,
    lanes: Lanes,
    positions: int = POSITIONS,
) -> list[R]:
    """Return each example's result, in order, working in batches of similar length.

    `run` is given the numbers of a batch's examples, and returns their results.
    """
    one_lanes_share = -(-len(lengths) // lanes.count)
    return lanes.map_batches(run, similar_lengths(lengths, min(size, one_lanes_share), positions))


def normalise_lines(lines: Iterable[str]) -> list[str]:
    """Make the lines that a program gives like those that are read from a file."""
    if isinstance(lines, str):
        raise InputError("expected a list of lines, not one string")
    return [normalise_text(line.rstrip("\r\n")) for line in lines]


def truncate(encoded: list[list[int]], limit: int, first_line: int) -> list[list[int]]:
    """Cut each line's ids to the limit."""
    return [truncate_line(ids, limit, number) for number, ids in enumerate(encoded, first_line)]


def truncate_line(ids: list[int], limit: int, number: int) -> list[int]:
    """Cut the ids of the line with that number to the limit, with a warning if it loses some."""
    if len(ids) > limit:
        log.warning("line %d has %d tokens; cut to %d", number, len(ids), limit)
    return ids[:limit]


def sequence_log_probabilities(losses: Tensor, layout: Layout) -> list[float]:
    """Turn the loss at each position into the log-probability of each sequence."""
    return (-np.bincount(layout.rows, losses.cpu().numpy())).tolist()


class LoadedModel(Generic[S, A, M]):
    """A trained model, ready for use. Each task's own class adds its verbs."""

    def __init__(self, bundle: Bundle[S, A, M]) -> None:
        self._bundle = bundle
        self._settings = bundle.settings
        self._assets = bundle.assets
        self._model = bundle.model
        self._arithmetic: Arithmetic | None = None

    def __repr__(self) -> str:
        return f"<seqloom.{type(self).__name__}: a {self._settings.task} model>"

    def evaluate(
        self, data: PathLike | Sequence[PathLike] | None = None, batch_size: int | None = None
    ) -> Metrics:
        """Take the metrics on `data`. A run's default is its test data, or else its validation."""
        with using_cache():
            dataset = self._read(data)
            self._warn_of_overlap(dataset)
            if batch_size is not None:
                require_within("the batch size", batch_size, 1, 10**6)
                dataset.batch = dataset.batch.model_copy(update={"eval_size": batch_size})
            task = self._bundle.task()
            with inference(self._model) as lanes:
                engine = Engine(self._model, task.loss, Resources(lanes))
                return (
                    summed_metrics(task, engine, dataset)
                    | task.decode(dataset, lanes, final=True).metrics
                )

    def _warn_of_overlap(self, dataset: Dataset) -> None:
        builder = self._bundle.builder
        with suppress(InputError):  # a model folder names no data, and a run's may be gone
            with saying_things_once(silent=True):
                training = builder.training_examples.select(builder.training_items)
            warn_of(find_trained_on(dataset.examples, training, "examples"))

    def _decoding(
        self, settings: DecodeSettings, divide: bool = True
    ) -> AbstractContextManager[Lanes]:
        """Enter this to search, sample or score. The weights are packed once for all calls."""
        return inference(self._model, self._arithmetic_for(settings), divide)

    def _arithmetic_for(self, settings: DecodeSettings) -> Arithmetic:
        self._arithmetic = self._arithmetic or decoding_arithmetic(self._model, settings)
        return self._arithmetic

    def _read(self, data: PathLike | Sequence[PathLike] | None) -> Dataset:
        if data:  # new data is read by today's rules, whichever the run's own was read by
            builder = type(self._bundle.builder)(self._settings)
            dataset = builder.read(self._assets, as_paths(data))
            warn_of(builder.find_misread([dataset]))
            return dataset
        if self._settings.data.train is None:
            raise InputError("a model folder names no data; say what to evaluate on, with --data")
        if test := self._settings.data.test:
            return self._bundle.builder.read(self._assets, as_paths(test))
        return self._bundle.read_validation()
