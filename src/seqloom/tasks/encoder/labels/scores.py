"""Precision, recall and F1: of labels, and of the entities that BIO tags mark."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from seqloom.formats.conll import entities

Labels = Sequence[Sequence[str]]
"""The labels of each example."""


class Tally(NamedTuple):
    true: int
    predicted: int
    right: int

    @property
    def precision(self) -> float:
        return self.right / max(self.predicted, 1)

    @property
    def recall(self) -> float:
        return self.right / max(self.true, 1)

    @property
    def f1(self) -> float:
        return 2 * self.right / max(self.true + self.predicted, 1)


def confusions(true: Labels, predicted: Labels) -> Counter[tuple[str, str]]:
    """Count how often each true label got each prediction."""
    examples = zip(true, predicted, strict=True)
    return Counter(pair for labels in examples for pair in zip(*labels, strict=True))


def by_label(true: Labels, predicted: Labels) -> dict[str, Tally]:
    right = Counter({x: count for (x, y), count in confusions(true, predicted).items() if x == y})
    return _tallies(Counter(chain(*true)), Counter(chain(*predicted)), right)


def by_entity_type(true: Labels, predicted: Labels) -> dict[str, Tally]:
    """An entity is right only with its type and both its ends."""
    ours, theirs = (
        {(number, *entity) for number, tags in enumerate(side) for entity in entities(tags)}
        for side in (true, predicted)
    )
    return _tallies(*(Counter(x[-1] for x in found) for found in (ours, theirs, ours & theirs)))


def total(tallies: Iterable[Tally]) -> Tally:
    return Tally(*map(sum, zip(Tally(0, 0, 0), *tallies, strict=True)))


def _tallies(true: Counter[str], predicted: Counter[str], right: Counter[str]) -> dict[str, Tally]:
    return {x: Tally(true[x], predicted[x], right[x]) for x in sorted(true + predicted)}


def by_each_of_several(true: Labels, predicted: Labels) -> dict[str, Tally]:
    right = (set(x) & set(y) for x, y in zip(true, predicted, strict=True))
    return _tallies(*(Counter(chain(*side)) for side in (true, predicted, right)))
