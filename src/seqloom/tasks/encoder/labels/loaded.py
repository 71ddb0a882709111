"""What a trained classifier and a trained tagger share."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from itertools import pairwise
from typing import Any, TypeVar

from numpy.typing import NDArray

from seqloom.data.dataset import Dataset
from seqloom.data.layout import Ids
from seqloom.errors import InputError, log, quoted
from seqloom.files import PathLike
from seqloom.tasks.builder import Bundle
from seqloom.tasks.encoder.labels.corpus import LabelledText
from seqloom.tasks.encoder.labels.examples import LabelAssets
from seqloom.tasks.encoder.labels.findings import find_unseen_labels
from seqloom.tasks.encoder.labels.model import Labeller
from seqloom.tasks.encoder.labels.settings import LabelSettings
from seqloom.tasks.encoder.loaded import LoadedEncoder, run_encoder
from seqloom.tasks.encoder.model import SequenceBatch

R = TypeVar("R")


class LoadedLabeller(LoadedEncoder[LabelSettings, LabelAssets, Labeller]):
    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self._task: Any = bundle.task()

    def _read(self, data: PathLike | Sequence[PathLike] | None) -> Dataset:
        dataset = super()._read(data)
        assert isinstance(dataset, LabelledText)
        text = dataset.text
        labels, own = self._assets.labels, dataset.count_labels()
        if own and own.keys().isdisjoint(labels):
            raise InputError(
                f"{text.name} has none of the model's labels ({quoted(labels)}), but "
                f"{quoted(text.names)}; if that is the wrong column, name the right ones with "
                "data.columns"
            )
        for finding in find_unseen_labels(dataset, "evaluation"):
            log.warning("%s", finding["message"])
        return dataset

    def _predict(self, sequences: Sequence[Ids], read: Callable[[NDArray[Any]], R]) -> list[R]:
        """Make each marked sequence's result from its probabilities, as (places, labels).

        A tagger has a row for each position, and a classifier has one in all.
        """
        model = self._model

        def read_batch(batch: SequenceBatch) -> list[R]:
            offsets: Any = batch.layout.offsets
            if model.head.pools:
                output, offsets = model.output_at(batch, offsets[:-1]), range(len(offsets))
            else:
                output = model(batch)
            rows = self._task.probabilities(model.head.logits(output)).numpy(force=True)
            return [read(rows[first:end]) for first, end in pairwise(offsets)]

        return run_encoder(self._bundle, sequences, read_batch, self._answering())


def listed(items: Iterable[Any], what: str) -> list[Any]:
    """A dictionary or a data frame would give its keys."""
    if isinstance(items, str | Mapping) or hasattr(items, "columns"):
        given = "string" if isinstance(items, str) else type(items).__name__
        raise InputError(f"expected a list of {what}, not one {given}")
    return list(items)


def strings_in(item: Any, number: int) -> list[str]:
    is_sequence = isinstance(item, Iterable) and not isinstance(item, Mapping | Set)
    parts: list[Any] = list(item) if is_sequence else [None]
    if not all(isinstance(part, str) for part in parts):
        raise InputError(
            f"line {number}: expected a string or a sequence of strings, not {reprlib.repr(item)}"
        )
    return parts
