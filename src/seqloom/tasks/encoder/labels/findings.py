"""What is worth a warning about the labels of a run's data."""

from collections.abc import Iterator
from itertools import compress

import numpy as np

from seqloom.data.corpora import BLANK
from seqloom.data.findings import Finding
from seqloom.errors import quoted
from seqloom.formats.conll import is_entity_tag, mark_entities
from seqloom.tasks.encoder.labels.corpus import LabelledText

_USUAL_COUNT = 5
_STRAY_SHARE = 0.1


def find_unseen_labels(dataset: LabelledText, name: str) -> Iterator[Finding]:
    """Report the labels of validation or test data that the model cannot give."""
    known = set(dataset.assets.labels)
    if unseen := {x: count for x, count in dataset.count_labels().items() if x not in known}:
        cells = zip(dataset.text.names, dataset.meanings, strict=True)
        first = next(cell for cell, labels in cells if next(iter(unseen)) in labels)
        yield Finding(
            kind="unseen-labels",
            message=f"the {name} data has labels that training lacks ({quoted(list(unseen))}), "
            f"{sum(unseen.values()):,} times in all, and each counts as an error. The first is in "
            f"{dataset.text.first_with(first)}. Give training examples of them",
        )


def find_stray_tags(dataset: LabelledText) -> Iterator[Finding]:
    """Report the few labels that keep all the others from being read as entities."""
    text = dataset.text
    is_tag = np.array([is_entity_tag(name) for name in text.names])
    counts = text.count_labels()
    are_few = 0 < counts[~is_tag].sum() <= _STRAY_SHARE * counts.sum()
    if are_few and mark_entities(list(compress(text.names, is_tag))):
        strays = list(compress(text.names, ~is_tag))
        yield Finding(
            kind="stray-labels",
            message=f"the training labels are BIO tags, apart from {quoted(strays)}. The first is "
            f"in {text.first_with(strays[0])}. Mend those, or entities cannot be scored",
        )


def find_conflicts(dataset: LabelledText, name: str) -> Iterator[Finding]:
    """Report the texts that have two labels. Each example must have one class."""
    examples = dataset.text.index
    names, numbers = np.unique(
        np.array([x for (x,) in dataset.meanings], object), return_inverse=True
    )
    labels = numbers[dataset.text.labels.values]
    _, firsts, texts = np.unique(examples.keys, return_index=True, return_inverse=True)
    differing = np.flatnonzero(labels != labels[firsts[texts]])
    if len(differing):
        later = int(differing[0])
        earlier = int(firsts[texts[later]])
        one, other = (quoted([names[labels[x]]]) for x in (earlier, later))
        yield Finding(
            kind="conflicting-labels",
            message=f"in the {name} data, {len(set(texts[differing])):,} of the texts have more "
            f"than one label. The first has {one} in {examples.name(earlier)}, and {other} in "
            f"{examples.name(later)}. Keep the right one, or join them in one row",
        )


def find_empty_texts(dataset: LabelledText, name: str) -> Iterator[Finding]:
    examples = dataset.text.index
    if len(empty := np.flatnonzero(examples.keys == BLANK)):
        yield Finding(
            kind="empty-texts",
            message=f"in the {name} data, {len(empty):,} of the rows have a label but no text, and "
            f"count as examples all the same. The first is {examples.name(empty[0])}. Remove them",
        )


def find_misread_columns(dataset: LabelledText) -> Iterator[Finding]:
    """Report labels that seem to be texts, and a first row that seems to be a header."""
    text = dataset.text
    counts = text.count_labels()
    if len(counts) > len(np.unique(text.index.keys)) and len(counts) > counts.sum() / 2:
        yield Finding(
            kind="columns",
            message=f"{text.name} has more different labels ({quoted(text.names)}) than texts, so "
            "its columns seem to be the other way round. If so, set data.columns=2,1",
        )
    elif (
        counts[0] == 1
        and dataset.meanings.count(dataset.meanings[0]) == 1
        and np.median(counts) >= _USUAL_COUNT
    ):
        yield Finding(
            kind="columns",
            message=f"the label {quoted(text.names[:1])} is only in {text.index.name(0)}. If that "
            "is a header, name its columns with data.columns",
        )
