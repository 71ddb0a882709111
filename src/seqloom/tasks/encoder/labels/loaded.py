"""A trained classifier or tagger: using it, and exporting it to transformers."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.dataset import Dataset
from seqloom.data.layout import Ids
from seqloom.errors import InputError, log, quoted
from seqloom.files import PathLike
from seqloom.kernels.devices import take
from seqloom.runs.weights import weights_of
from seqloom.tasks.builder import Bundle
from seqloom.tasks.encoder.embedding import LoadedEncoder, run_encoder
from seqloom.tasks.encoder.labels.corpus import LabelledText
from seqloom.tasks.encoder.labels.examples import LabelAssets
from seqloom.tasks.encoder.labels.findings import find_unseen_labels
from seqloom.tasks.encoder.labels.settings import LabelSettings
from seqloom.tasks.encoder.labels.task import Labeller
from seqloom.tasks.encoder.model import SequenceBatch
from seqloom.tasks.encoder.to_transformers import write_encoder

R = TypeVar("R")


class LoadedLabeller(LoadedEncoder[LabelSettings, LabelAssets, Labeller]):
    def _read(self, data: PathLike | Sequence[PathLike] | None) -> Dataset:
        dataset = super()._read(data)
        assert isinstance(dataset, LabelledText)
        text = dataset.text
        if set(dataset.names).isdisjoint(labels := self._assets.labels):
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
        head = self._model.head

        def read_batch(output: Tensor, batch: SequenceBatch) -> list[R]:
            starts = batch.layout.offsets[:-1]
            if head.pooler is not None:
                output, starts = take(output, starts), np.arange(len(starts))
            rows = head.output(head(output)).softmax(1).numpy(force=True)
            return list(map(read, np.split(rows, starts[1:])))

        return run_encoder(self._bundle, sequences, read_batch)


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


def write(bundle: Bundle, folder: Path) -> None:
    """Export the model to transformers, with `model.head_rate` folded into its output layer."""
    head = bundle.model.head
    labels = bundle.assets.labels
    weights = weights_of(bundle.model) | {"head.output.weight": head.output.weight * head.rate}
    kind = "Token" if head.pooler is None else "Sequence"
    config = {
        "architectures": [f"BertFor{kind}Classification"],
        "problem_type": "single_label_classification",
        "id2label": dict(enumerate(labels)),
        "label2id": {label: number for number, label in enumerate(labels)},
    }
    write_encoder(bundle, folder, weights, config, bundle.settings.longest)
