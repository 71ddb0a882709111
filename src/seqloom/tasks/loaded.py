"""What `seqloom.load` returns, whatever the task."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Generic

from seqloom.data.cache import using_cache
from seqloom.data.dataset import Dataset
from seqloom.data.findings import warn_of
from seqloom.errors import InputError, require_within
from seqloom.files import PathLike
from seqloom.nn.products import Arithmetic
from seqloom.parallel.engine import Engine, Resources
from seqloom.parallel.lanes import Lanes
from seqloom.settings.data import as_paths
from seqloom.settings.recipe import DecodeSettings
from seqloom.tasks.builder import A, Bundle, M, S
from seqloom.tasks.inference import decoding_arithmetic, inference
from seqloom.training.evaluation import sum_over
from seqloom.training.task import Metrics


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
            if batch_size is not None:
                require_within("the batch size", batch_size, 1, 10**6)
                dataset.batch = dataset.batch.model_copy(update={"eval_size": batch_size})
            task = self._bundle.task()
            with inference(self._model) as lanes:
                sums = sum_over(Engine(self._model, task.loss, Resources(lanes)), dataset)
                return task.metrics(sums) | task.decode(dataset, lanes, final=True).metrics

    def _decoding(self, settings: DecodeSettings) -> AbstractContextManager[Lanes]:
        """Enter this to search or sample. The weights are packed once for all calls."""
        self._arithmetic = self._arithmetic or decoding_arithmetic(self._model, settings)
        return inference(self._model, self._arithmetic)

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
