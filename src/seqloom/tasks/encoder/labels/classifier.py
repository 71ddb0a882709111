"""A trained classifier in use."""

from collections.abc import Callable, Iterable
from typing import Any, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray

from seqloom.errors import InputError
from seqloom.tasks.encoder.labels.loaded import LoadedLabeller, listed, strings_in
from seqloom.tasks.loaded import normalise_lines

R = TypeVar("R")


class Classified(TypedDict):
    label: str
    probabilities: dict[str, float]
    """Of every label, the likeliest first."""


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
        texts = listed(texts, "texts")
        are_pairs = {isinstance(x, str) and x.strip().count("\t") == 1 for x in texts if x}
        if first_line == 1 and are_pairs == {True} and not self._assets.has_pairs:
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
