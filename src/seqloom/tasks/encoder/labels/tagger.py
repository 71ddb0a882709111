"""A trained tagger in use."""

import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any, TypedDict

import numpy as np
import regex

from seqloom.data.sequences import chunks
from seqloom.formats.conll import entities, mark_entities
from seqloom.formats.spans import cut_words, word_bounds
from seqloom.formats.text import normalise_text
from seqloom.tasks.encoder.labels.loaded import LoadedLabeller, listed, strings_in
from seqloom.tasks.encoder.labels.words import encode_words, windows_of

_NO_ENTITY = regex.compile(r"[\p{P}\s]*+|['\u2019]s")

Answer = tuple[list[str], "array[float]"]
"""The labels of a line's words, and their probabilities."""


class Entity(TypedDict):
    start: int
    end: int
    label: str
    text: str
    probability: float
    """The lowest among its words."""


class Tagged(TypedDict):
    words: list[str]
    labels: list[str]
    probabilities: list[float]
    """Of each word's label."""
    entities: list[Entity]


class Tagger(LoadedLabeller):
    """Gives a label to each word."""

    def tag(self, lines: Iterable[str | list[str]]) -> list[list[str]]:
        """Return the label of each word. A line is a list of words, or is split at white space."""
        return [labels for labels, _ in self._labels(list(map(_words_in, _checked(lines))))]

    def tag_with_probabilities(self, lines: Iterable[str | list[str]]) -> list[Tagged]:
        """Return each line's words, their labels, the probability of each, and its entities.

        An entity is `line[start:end]`, where a list of words counts as joined by spaces.
        """
        given = _checked(lines)
        answers = self._labels(list(map(_words_in, given)))
        found = self._entities(given, answers)
        return [
            Tagged(words=[*_words_in(line)], labels=labels, probabilities=[*chances], entities=own)
            for line, (labels, chances), own in zip(given, answers, found, strict=True)
        ]

    def _entities(self, lines: list[str | list[str]], answers: list[Answer]) -> list[list[Entity]]:
        """Label a line again if it has other words once its punctuation is cut off."""
        if not mark_entities(self._assets.labels):
            return [[] for _ in lines]
        others = {
            number: cut_words(line)
            for number, line in enumerate(lines)
            if isinstance(line, str) and not _is_cut(line)
        }
        again = dict(zip(others, self._labels([*others.values()]), strict=True))
        return [_entities_in(x, *again.get(n, answers[n])) for n, x in enumerate(lines)]

    def _labels(self, lines: list[Iterator[str]]) -> list[Answer]:
        """Find each line's labels and their probabilities. One line may have millions of words."""
        tokenizer = self._assets.tokenizer
        sentences = (map(normalise_text, words) for words in lines)
        windows = (
            (number, sequence, places)
            for number, encoded in enumerate(encode_words(sentences, tokenizer))
            for sequence, places in windows_of(*encoded, tokenizer, self._settings.longest)
        )

        answers: list[Answer] = [([], array("d")) for _ in lines]
        for chunk in chunks(windows):
            sequences = [sequence for _, sequence, _ in chunk]
            found = self._predict(sequences, lambda rows: (rows.argmax(1), rows.max(1)))
            for (number, _, places), (labels, probabilities) in zip(chunk, found, strict=True):
                answers[number][0].extend(self._assets.labels[x] for x in labels[places])
                answers[number][1].extend(probabilities[places].tolist())
        return answers


def _checked(lines: Iterable[Any]) -> list[str | list[str]]:
    numbered = enumerate(listed(lines, "lines"), 1)
    return [line if isinstance(line, str) else strings_in(line, n) for n, line in numbered]


def _words_in(line: str | list[str]) -> Iterator[str]:
    yield from (x[0] for x in re.finditer(r"\S+", line)) if isinstance(line, str) else line


def _is_cut(line: str) -> bool:
    return all(one == other for one, other in zip_longest(_words_in(line), cut_words(line)))


def _entities_in(line: str | list[str], tags: list[str], chances: "array[float]") -> list[Entity]:
    """Punctuation or `'s` alone is no entity, whatever a model that has never seen it may say."""
    if isinstance(line, str):
        starts, ends = word_bounds(line).T
    else:
        lengths = np.array([len(word) for word in line])
        ends = (lengths + 1).cumsum() - 1
        starts, line = ends - lengths, " ".join(line)
    found = []
    for first, last, label in entities(tags):
        start, end = int(starts[first]), int(ends[last])
        if not _NO_ENTITY.fullmatch(text := line[start:end]):
            chance = min(chances[first : last + 1])
            found.append(Entity(start=start, end=end, label=label, text=text, probability=chance))
    return found
