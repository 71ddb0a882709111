"""A trained classifier or tagger: using it, and exporting it to transformers."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.dataset import Dataset
from seqloom.data.sequences import chunks
from seqloom.errors import InputError, log, quoted
from seqloom.files import PathLike
from seqloom.kernels.devices import take
from seqloom.runs.weights import weights_of
from seqloom.tasks.builder import Bundle
from seqloom.tasks.encoder.embedding import LoadedEncoder, run_encoder
from seqloom.tasks.encoder.labels.corpus import LabelledText, windows_of
from seqloom.tasks.encoder.labels.examples import LabelAssets
from seqloom.tasks.encoder.labels.findings import find_unseen_labels
from seqloom.tasks.encoder.labels.settings import LabelSettings
from seqloom.tasks.encoder.labels.task import Labeller
from seqloom.tasks.encoder.model import SequenceBatch
from seqloom.tasks.encoder.to_transformers import write_encoder
from seqloom.tasks.loaded import normalise_lines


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
        if set(text.names).isdisjoint(labels := self._assets.labels):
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
        return [self._assets.labels[row.argmax()] for row in self._probabilities(texts, first_line)]

    def classify_with_probabilities(
        self, texts: Iterable[str | tuple[str, str]], *, first_line: int = 1
    ) -> list[Classified]:
        """Return each text's label, and the probability of every label."""
        labels = self._assets.labels
        answers = []
        for row in self._probabilities(texts, first_line):
            ranked = {labels[x]: float(row[x]) for x in np.argsort(-row, kind="stable")}
            answers.append(Classified(label=next(iter(ranked)), probabilities=ranked))
        return answers

    def _probabilities(
        self, texts: Iterable[str | tuple[str, str]], first_line: int
    ) -> list[NDArray[Any]]:
        if isinstance(texts, str):
            raise InputError("expected a list of texts, not one string")
        parts = [self._parts_of(text, number) for number, text in enumerate(texts, first_line)]

        def read(output: Tensor, batch: SequenceBatch) -> NDArray[Any]:
            return _softmax(self._model, take(output, batch.layout.offsets[:-1]))

        sequences = self._marked(parts, self._settings.longest, first_line)
        return run_encoder(self._bundle, sequences, read)

    def _parts_of(self, text: str | tuple[str, str], number: int) -> list[str]:
        """To a model that has seen no pairs, a tab is white space."""
        has_pairs = self._assets.has_pairs
        if isinstance(text, str):
            parts = text.rstrip().split("\t") if has_pairs else [text]
        else:
            parts = list(text)
        if not 1 <= len(parts) <= 1 + has_pairs:
            wanted = "a text or a pair, with one tab between" if has_pairs else "one text"
            raise InputError(f"line {number}: expected {wanted}, but found {len(parts)} texts")
        first, *second = normalise_lines(parts)
        return [first, *filter(str.strip, second)]


class Tagger(LoadedLabeller):
    """Gives a label to each word."""

    def tag(self, lines: Iterable[str | list[str]]) -> list[list[str]]:
        """Return the label of each word. A line is a list of words, or is split at white space."""
        return [answer["labels"] for answer in self.tag_with_probabilities(lines)]

    def tag_with_probabilities(self, lines: Iterable[str | list[str]]) -> list[Tagged]:
        """Return each line's words, their labels, and the probability of each of those."""
        if isinstance(lines, str):
            raise InputError("expected a list of lines, not one string")
        sentences = [line.split() if isinstance(line, str) else list(line) for line in lines]
        tokenizer = self._assets.tokenizer
        encoded = tokenizer.encode_groups(list(map(normalise_lines, sentences)))
        windows = (
            (number, sequence, places)
            for number, words in enumerate(encoded)
            for sequence, places in windows_of(words, tokenizer, self._settings.longest)
        )

        def read(output: Tensor, batch: SequenceBatch) -> Iterable[tuple[NDArray[Any], ...]]:
            rows = _softmax(self._model, output)
            return ((x.argmax(1), x.max(1)) for x in np.split(rows, batch.layout.offsets[1:-1]))

        answers = [Tagged(words=words, labels=[], probabilities=[]) for words in sentences]
        for chunk in chunks(windows):  # one long line may have a great many
            found = run_encoder(self._bundle, [sequence for _, sequence, _ in chunk], read)
            for (number, _, places), (labels, probabilities) in zip(chunk, found, strict=True):
                answers[number]["labels"] += [self._assets.labels[x] for x in labels[places]]
                answers[number]["probabilities"] += probabilities[places].tolist()
        return answers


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
