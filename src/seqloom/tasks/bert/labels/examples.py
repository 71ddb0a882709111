"""Labelled examples as text, before any tokenizer is learned."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seqloom.data.arrays import Indices, Ints
from seqloom.data.cache import cached
from seqloom.data.corpora import Part, TextCorpora
from seqloom.data.sequences import Sequences, chunks, open_writer
from seqloom.data.text import single_spaced
from seqloom.errors import InputError, first_few
from seqloom.files import read_json, write_json

LABEL_LIMIT = 10_000


class Example(NamedTuple):
    texts: list[str]
    """A text, a pair of texts, or the words of a sentence."""
    labels: list[str]
    """The one label, or one for each word."""

    def characters(self) -> int:
        return sum(map(len, self.texts))


class LabelledCorpora(TextCorpora[Example]):
    """Copies are examples with the same text, whatever their labels."""

    def __init__(
        self, paths: Sequence[str], find_parts: Callable[[str], Sequence[Part[Example]]]
    ) -> None:
        super().__init__(paths, find_parts, lambda x: "\t".join(map(single_spaced, x.texts)))

    @cached_property
    def names(self) -> list[str]:
        """The labels, in the order in which they first appear."""
        return read_json(self._survey / "survey.json")["names"]

    @cached_property
    def has_pairs(self) -> bool:
        return read_json(self._survey / "survey.json")["has_pairs"]

    @cached_property
    def labels(self) -> Sequences:
        """Each example's labels, by their places in `names`."""
        return Sequences(self._survey / "labels")

    def count_labels(self, items: Indices | None = None) -> Ints:
        """Count each of the `names` in those examples, or in all."""
        values = self.labels.values
        if items is not None:
            values = values[self.mask(items).repeat(self.labels.lengths)]
        return np.bincount(values, minlength=len(self.names))

    def rarest_labels(self) -> Ints:
        """Number each example by its rarest label, which is the stratum that it is held out of."""
        ranks = self.count_labels().argsort(kind="stable").argsort()
        return np.minimum.reduceat(ranks[self.labels.values], self.labels.offsets[:-1])

    def first_with(self, label: str) -> str:
        """Say where a label first appears."""
        place = np.argmax(self.labels.values == self.names.index(label))
        return self.index.name(int(np.searchsorted(self.labels.offsets, place, side="right")) - 1)

    @cached_property
    def _survey(self) -> Path:
        def build(folder: Path) -> None:
            numbers: dict[str, int] = {}
            has_pairs = False
            with open_writer(folder / "labels") as writer:
                for chunk in chunks(self.examples(), characters=Example.characters):
                    writer.extend(
                        [[numbers.setdefault(x, len(numbers)) for x in own] for _, own in chunk]
                    )
                    has_pairs |= any(len(texts) > len(labels) for texts, labels in chunk)
                    if len(numbers) > LABEL_LIMIT:
                        raise InputError(
                            f"{self.name} has more than {LABEL_LIMIT:,} different labels "
                            f"({quoted(list(numbers))}); if that is the wrong column, name the "
                            "right ones with data.columns"
                        )
            write_json(folder / "survey.json", {"names": list(numbers), "has_pairs": has_pairs})

        return cached(["labels", self.origin()], build)


def quoted(labels: Sequence[str]) -> str:
    """List the first few labels, for a message."""
    return first_few([repr(label[:40]) for label in labels[:6]])
