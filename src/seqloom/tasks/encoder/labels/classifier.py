"""A trained classifier in use."""

from collections.abc import Callable, Iterable
from typing import Any, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray

from seqloom.errors import InputError
from seqloom.tasks.encoder.labels.loaded import LoadedLabeller, listed, strings_in
from seqloom.tasks.loaded import normalise_lines

R = TypeVar("R")


class Classified(TypedDict, total=False):
    """It has `label` or `labels`, with `probabilities`, or else `value`."""

    label: str
    labels: list[str]
    probabilities: dict[str, float]
    """Of every label, the likeliest first."""
    value: float


class Classifier(LoadedLabeller):
    """Gives a text, or a pair of texts, a label, several labels or a number."""

    def classify(self, texts: Iterable[str | tuple[str, str]], *, first_line: int = 1) -> list[Any]:
        """Return each text's answer. A pair is a tuple, or a line with a tab between the two."""
        return self._answers(texts, first_line, self._answer)

    def classify_with_probabilities(
        self, texts: Iterable[str | tuple[str, str]], *, first_line: int = 1
    ) -> list[Classified]:
        """Return each text's answer, and the probability of every label."""
        labels, kind = self._assets.labels, self._assets.outputs.kind

        def described(row: NDArray[Any]) -> Classified:
            if kind == "number":
                return Classified(value=self._answer(row))
            ranked = {labels[x]: float(row[x]) for x in np.argsort(-row, kind="stable")}
            if kind == "several":
                return Classified(labels=self._answer(row), probabilities=ranked)
            return Classified(label=self._answer(row), probabilities=ranked)

        return self._answers(texts, first_line, described)

    def _answer(self, row: NDArray[Any]) -> Any:
        kind = self._assets.outputs.kind
        if kind == "class":
            return self._assets.labels[row.argmax()]
        return self._task.chosen(row) if kind == "several" else float(row[0])

    def _answers(
        self, texts: Iterable[Any], first_line: int, answer: Callable[[NDArray[Any]], R]
    ) -> list[R]:
        """Make each text's answer from its probabilities, which are kept only for a batch."""
        texts = listed(texts, "texts")
        are_pairs = {isinstance(x, str) and x.strip().count("\t") == 1 for x in texts if x}
        if first_line == 1 and are_pairs == {True} and self._assets.has_pairs is False:
            raise InputError(
                "line 1: expected one text, but every line has two, with a tab between; the model "
                "is not trained on pairs"
            )
        parts = [self._parts_of(text, number) for number, text in enumerate(texts, first_line)]

        sequences = self._marked(parts, self._settings.longest, first_line)
        return self._predict(sequences, lambda rows: answer(rows[0]))

    def _parts_of(self, text: Any, number: int) -> list[str]:
        """To a model that has seen no pairs, a stray tab is white space."""
        has_pairs = self._assets.has_pairs
        if not isinstance(text, str):
            parts = strings_in(text, number)
        elif has_pairs is False or not text.strip():
            return normalise_lines([text])
        else:
            first, tab, rest = text.partition("\t")
            parts = [first, *rest.rstrip().split("\t")] if tab else [first]
        if len(parts) not in ((1, 2) if has_pairs is None else (1 + has_pairs,)):
            wanted = (
                "a pair of texts, with one tab between" if has_pairs is not False else "one text"
            )
            raise InputError(f"line {number}: expected {wanted}, but found {len(parts)}")
        first, *second = normalise_lines(parts)
        return [first, *filter(str.strip, second)]
