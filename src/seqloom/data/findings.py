"""What is worth a warning about a run's data, found before it trains. A finding refuses nothing."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypedDict

import numpy as np

from seqloom.data.corpora import BLANK, ExampleIndex
from seqloom.data.dataset import Dataset, Splits
from seqloom.errors import log
from seqloom.formats.json_records import holds_json
from seqloom.formats.kinds import describe_columns
from seqloom.formats.text import read_lines

MUCH_UNKNOWN = 0.1
"""The share of unknown tokens that is worth a warning. Penn Treebank spells 6% as `<unk>`."""

_OVERLAP_SHARE = 0.05
_MOST_FILES = 5
_DUPLICATE_SHARE = 0.05
_SAMPLE_LINES = 300
_SAMPLE_WIDTH = 10_000
_FEWEST_LINES = 3


class Finding(TypedDict):
    kind: str
    message: str


def warn_of(findings: Iterable[Finding]) -> None:
    for finding in findings:
        log.warning("%s: %s", finding["kind"], finding["message"])


def find_overlap(splits: Splits) -> Iterator[Finding]:
    for name, dataset in splits.in_words().items():
        if dataset is not splits.train:
            yield from find_trained_on(dataset.examples, splits.train.examples, f"{name} examples")


def find_trained_on(examples: ExampleIndex, training: ExampleIndex, name: str) -> Iterator[Finding]:
    """Report examples to be scored, of which too many have a copy in the training data."""
    inputs = examples.inputs
    is_worded = inputs != BLANK
    repeated = np.flatnonzero(is_worded & np.isin(inputs, training.inputs))
    total = int(is_worded.sum())
    # Headings and the like recur in any text, so each example counts once here.
    if len(np.unique(inputs[repeated])) > _OVERLAP_SHARE * len(np.unique(inputs[is_worded])):
        original = int(np.argmax(training.inputs == inputs[repeated[0]]))
        yield Finding(
            kind="overlap",
            message=f"{len(repeated):,} of the {total:,} {name} ({len(repeated) / total:.0%}) are "
            "also in the training data, so scores on them will flatter the model. The first is "
            f"{examples.name(repeated[0])}, which repeats {training.name(original)}. Remove them "
            "from one side",
        )


def find_duplicates(splits: Splits) -> Iterator[Finding]:
    """Report a split in which too many examples repeat an earlier one."""
    for name, dataset in splits.in_words().items():
        examples = dataset.examples
        worded = examples.keys[examples.keys != BLANK]
        keys, counts = np.unique(worded, return_counts=True)
        if (repeats := len(worded) - len(keys)) > _DUPLICATE_SHARE * len(worded):
            commonest = int(np.argmax(examples.keys == keys[counts.argmax()]))
            yield Finding(
                kind="duplicates",
                message=f"{repeats:,} of the {len(worded):,} {name} examples "
                f"({repeats / len(worded):.0%}) repeat an earlier one, and so count more than the "
                f"others. The commonest is {examples.name(commonest)}, {counts.max():,} times. "
                "Remove the copies, unless they are meant",
            )


def find_unknown_symbols(splits: Splits) -> Iterator[Finding]:
    """Report a validation or test set that the vocabulary cannot write."""
    for name, dataset in splits.in_words().items():
        share = 0 if dataset is splits.train else dataset.facts().get("unknown_share", 0)
        if share > MUCH_UNKNOWN:
            yield Finding(
                kind="unknown-symbols",
                message=f"{share:.0%} of the tokens of the {name} data "
                f"({next(iter(dataset.sources))}) are not in the vocabulary, so scores on it mean "
                "little. See that it has the language, case and encoding of the training data; if "
                "it has, raise vocab.size, or choose subwords (for a language model, text-lm)",
            )


def find_too_little(
    train: Dataset, enough: int, unit: str, suggest_start: Callable[[], str]
) -> Iterator[Finding]:
    lengths = train.example_lengths()
    if lengths.sum() < enough:
        start = f"={name}" if (name := suggest_start()) else ""
        yield Finding(
            kind="too-little-data",
            message=f"the training data has {lengths.sum():,} {unit} in {len(lengths):,} examples, "
            f"and a model that starts from nothing learns little from under {enough:,}. Add more "
            f"to data.train, or start from a trained model with train.init_from{start}",
        )


def find_tables_among(datasets: Iterable[Dataset], encoding: str) -> list[Finding]:
    """Report the first few files of a model of text that are not prose."""
    files = dict.fromkeys(file for dataset in datasets for file in dataset.sources)
    found = (finding for file in files for finding in find_not_prose(file, encoding))
    return list(islice(found, _MOST_FILES))


def find_not_prose(path: str, encoding: str) -> Iterator[Finding]:
    """Report a file that a model of text would read as prose, but that seems to be a table."""
    if holds_json(path, encoding):
        return
    numbered = enumerate(read_lines(path, encoding), 1)
    sample = {
        number: line.strip()[:_SAMPLE_WIDTH]
        for number, line in islice(numbered, _SAMPLE_LINES)
        if line.strip() and not line.startswith("#")  # CoNLL-U has comments
    }
    if len(sample) >= _FEWEST_LINES and (form := describe_columns(list(sample.values()), path)):
        number, line = next(iter(sample.items()))
        yield Finding(
            kind="not-prose",
            message=f"{path} seems to be {form}, such as line {number}: {line[:80]!r}. All of it, "
            "labels too, is read as text. Save the text alone, or as JSON Lines",
        )
