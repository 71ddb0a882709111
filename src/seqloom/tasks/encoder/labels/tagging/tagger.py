"""A trained tagger in use."""

import re
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

from seqloom.data.sequences import chunks
from seqloom.formats.text import normalise_text
from seqloom.tasks.encoder.labels.loaded import LoadedLabeller, listed, strings_in
from seqloom.tasks.encoder.labels.tagging.words import encode_words, windows_of


class Tagged(TypedDict):
    words: list[str]
    labels: list[str]
    probabilities: list[float]
    """Of each word's label."""


class Tagger(LoadedLabeller):
    """Gives a label to each word."""

    def tag(self, lines: Iterable[str | list[str]]) -> list[list[str]]:
        """Return the label of each word. A line is a list of words, or is split at white space."""
        return [labels for labels, _ in self._labels(listed(lines, "lines"))]

    def tag_with_probabilities(self, lines: Iterable[str | list[str]]) -> list[Tagged]:
        """Return each line's words, their labels, and the probability of each of those."""
        lines = listed(lines, "lines")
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

        answers: list[tuple[list[str], array[float]]] = [([], array("d")) for _ in lines]
        for chunk in chunks(windows):
            sequences = [sequence for _, sequence, _ in chunk]
            found = self._predict(sequences, lambda rows: (rows.argmax(1), rows.max(1)))
            for (number, _, places), (labels, probabilities) in zip(chunk, found, strict=True):
                answers[number][0].extend(self._assets.labels[x] for x in labels[places])
                answers[number][1].extend(probabilities[places].tolist())
        return answers


def _words_in(line: Any, number: int) -> Iterator[str]:
    if isinstance(line, str):
        return (word[0] for word in re.finditer(r"\S+", line))
    return iter(strings_in(line, number))
