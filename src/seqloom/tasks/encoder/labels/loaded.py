"""A trained classifier or tagger: using it, and exporting it to transformers."""

import re
import reprlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.dataset import Dataset
from seqloom.data.sequences import chunks
from seqloom.errors import InputError, log, quoted
from seqloom.files import PathLike
from seqloom.formats.text import normalise_text
from seqloom.kernels.devices import take
from seqloom.runs.weights import weights_of
from seqloom.tasks.builder import Bundle
from seqloom.tasks.encoder.embedding import LoadedEncoder, run_encoder
from seqloom.tasks.encoder.labels.corpus import LabelledText
from seqloom.tasks.encoder.labels.examples import LabelAssets
from seqloom.tasks.encoder.labels.findings import find_unseen_labels
from seqloom.tasks.encoder.labels.settings import LabelSettings
from seqloom.tasks.encoder.labels.task import Labeller
from seqloom.tasks.encoder.labels.words import encode_words, windows_of
from seqloom.tasks.encoder.model import SequenceBatch
from seqloom.tasks.encoder.to_transformers import write_encoder
from seqloom.tasks.loaded import normalise_lines

R = TypeVar("R")


class Classified(TypedDict):
    label: str
    probabilities: dict[str, float]
    """Of every label, the likeliest first."""


class Tagged(TypedDict):
    words: list[str]
    labels: list[str]
    probabilities: list[float]
    """Of each word's label."""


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


class Classifier(LoadedLabeller):
    """Gives a label to a text, or to a pair of texts."""

    def classify(self, texts: Iterable[str | tuple[str, str]], *, first_line: int = 1) -> list[str]:
        """Return each text's label. A pair is a tuple, or a line with a tab between the two."""
        return self._answers(texts, first_line, lambda row: self._assets.labels[row.argmax()])

    def classify_with_probabilities(
        self, texts: Iterable[str | tuple[str, str]], *, first_line: int = 1
    ) -> list[Classified]:
        """Return each text's label, and the probability of every label."""
        labels = self._assets.labels

        def answer(row: NDArray[Any]) -> Classified:
            ranked = {labels[x]: float(row[x]) for x in np.argsort(-row, kind="stable")}
            return Classified(label=next(iter(ranked)), probabilities=ranked)

        return self._answers(texts, first_line, answer)

    def _answers(
        self, texts: Iterable[Any], first_line: int, answer: Callable[[NDArray[Any]], R]
    ) -> list[R]:
        """Make each text's answer from its probabilities, which are kept only for a batch."""
        texts = _listed(texts, "texts")
        are_pairs = {isinstance(x, str) and x.strip().count("\t") == 1 for x in texts if x}
        if first_line == 1 and are_pairs == {True} and not self._assets.has_pairs:
            raise InputError(
                "line 1: expected one text, but every line has two, with a tab between; the model "
                "is not trained on pairs"
            )
        parts = [self._parts_of(text, number) for number, text in enumerate(texts, first_line)]

        def read(output: Tensor, batch: SequenceBatch) -> list[R]:
            return list(map(answer, _softmax(self._model, take(output, batch.layout.offsets[:-1]))))

        sequences = self._marked(parts, self._settings.longest, first_line)
        return run_encoder(self._bundle, sequences, read)

    def _parts_of(self, text: Any, number: int) -> list[str]:
        """To a model that has seen no pairs, a stray tab is white space."""
        has_pairs = self._assets.has_pairs
        if not isinstance(text, str):
            parts = _strings_in(text, number)
        elif not has_pairs or not text.strip():
            return normalise_lines([text])
        else:
            first, tab, rest = text.partition("\t")
            parts = [first, *rest.rstrip().split("\t")] if tab else [first]
        if len(parts) != 1 + has_pairs:
            wanted = "a pair of texts, with one tab between" if has_pairs else "one text"
            raise InputError(f"line {number}: expected {wanted}, but found {len(parts)}")
        first, *second = normalise_lines(parts)
        return [first, *filter(str.strip, second)]


class Tagger(LoadedLabeller):
    """Gives a label to each word."""

    def tag(self, lines: Iterable[str | list[str]]) -> list[list[str]]:
        """Return the label of each word. A line is a list of words, or is split at white space."""
        return [labels for labels, _ in self._labels(_listed(lines, "lines"))]

    def tag_with_probabilities(self, lines: Iterable[str | list[str]]) -> list[Tagged]:
        """Return each line's words, their labels, and the probability of each of those."""
        lines = _listed(lines, "lines")
        return [
            Tagged(words=list(_words_in(line, 0)), labels=labels, probabilities=chances.tolist())
            for line, (labels, chances) in zip(lines, self._labels(lines), strict=True)
        ]

    def _labels(self, lines: list[Any]) -> list[tuple[list[str], "array[float]"]]:
        """Find each line's labels and their probabilities. One line may have millions of words."""
        tokenizer = self._assets.tokenizer
        sentences = (map(normalise_text, _words_in(x, n)) for n, x in enumerate(lines, 1))
        windows = (
            (number, sequence, places)
            for number, encoded in enumerate(encode_words(sentences, tokenizer))
            for sequence, places in windows_of(*encoded, tokenizer, self._settings.longest)
        )

        def read(output: Tensor, batch: SequenceBatch) -> Iterable[tuple[NDArray[Any], ...]]:
            rows = _softmax(self._model, output)
            return [(x.argmax(1), x.max(1)) for x in np.split(rows, batch.layout.offsets[1:-1])]

        answers: list[tuple[list[str], array[float]]] = [([], array("d")) for _ in lines]
        for chunk in chunks(windows):
            found = run_encoder(self._bundle, [sequence for _, sequence, _ in chunk], read)
            for (number, _, places), (labels, probabilities) in zip(chunk, found, strict=True):
                answers[number][0].extend(self._assets.labels[x] for x in labels[places])
                answers[number][1].extend(probabilities[places].tolist())
        return answers


def _listed(items: Iterable[Any], what: str) -> list[Any]:
    """A dictionary or a data frame would give its keys."""
    if isinstance(items, str | Mapping) or hasattr(items, "columns"):
        given = "string" if isinstance(items, str) else type(items).__name__
        raise InputError(f"expected a list of {what}, not one {given}")
    return list(items)


def _strings_in(item: Any, number: int) -> list[str]:
    is_sequence = isinstance(item, Iterable) and not isinstance(item, Mapping | Set)
    parts: list[Any] = list(item) if is_sequence else [None]
    if not all(isinstance(part, str) for part in parts):
        raise InputError(
            f"line {number}: expected a string or a sequence of strings, not {reprlib.repr(item)}"
        )
    return parts


def _words_in(line: Any, number: int) -> Iterator[str]:
    if isinstance(line, str):
        return (word[0] for word in re.finditer(r"\S+", line))
    return iter(_strings_in(line, number))


def _softmax(model: Labeller, output: Tensor) -> NDArray[Any]:
    """Map the encoder's output at some places to the probabilities, as (places, labels)."""
    return model.head.output(model.head(output)).softmax(1).numpy(force=True)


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
