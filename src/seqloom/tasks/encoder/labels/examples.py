"""Labelled examples as text, and what is learned from them before training."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import Field

from seqloom.data.cache import cached
from seqloom.data.corpora import FilePart, Part, Reading, TextCorpora
from seqloom.data.layout import Floats, Indices, Ints
from seqloom.data.records import Record
from seqloom.data.sequences import Sequences, chunks, open_writer
from seqloom.errors import InputError, quoted
from seqloom.files import read_json, write_json
from seqloom.formats.folders import tables_in
from seqloom.formats.kinds import Kind, kind_of
from seqloom.formats.tables.labels import (
    LabelKind,
    labels_in,
    may_have_thousands,
    number_in,
    plain_label,
)
from seqloom.formats.tables.records import class_names
from seqloom.formats.tables.texts import read_labelled
from seqloom.formats.text import single_spaced
from seqloom.settings.schema import Positive
from seqloom.tasks.encoder.assets import EncoderAssets, read_encoder_assets
from seqloom.tasks.encoder.labels.settings import TextDataSettings

LABEL_LIMIT = 10_000


class Example(NamedTuple):
    texts: list[str]
    """A text, a pair of texts, or the words of a sentence."""
    labels: list[str]
    """The one label, or one for each word, which is empty if the word has none."""

    def characters(self) -> int:
        return sum(map(len, self.texts))


class LabelledCorpora(TextCorpora[Example]):
    """Copies are examples with the same text, whatever their labels."""

    def __init__(
        self,
        paths: Sequence[str],
        find_parts: Callable[[str], Sequence[Part[Example]]],
        as_read: Reading | None = None,
    ) -> None:
        super().__init__(
            paths, find_parts, lambda x: "\t".join(map(single_spaced, x.texts)), as_read
        )

    @cached_property
    def names(self) -> list[str]:
        """The labels, or a table's cells of them, as spelled and in order of appearance."""
        return read_json(self._survey / "survey.json")["names"]

    @cached_property
    def has_pairs(self) -> bool:
        return read_json(self._survey / "survey.json")["has_pairs"]

    @cached_property
    def labels(self) -> Sequences:
        """Each example's labels, by their places in `names`."""
        return Sequences(self._survey / "labels")

    def meanings(self, kind: LabelKind, labels: Sequence[str]) -> list[list[str]]:
        """List the labels in each of the `names`, spelled as those of a model are."""
        if kind == "number":
            return [[] for _ in self.names]
        found = [labels_in(name) if kind == "several" else [name] for name in self.names]
        spelled = iter(self._among([*chain(*found)], labels))
        return [list(dict.fromkeys(islice(spelled, len(own)))) for own in found]

    def _among(self, own: Sequence[str], labels: Sequence[str]) -> list[str]:
        """A model may have a Parquet class by its number."""
        parquet = (x.name for x in self.parts if kind_of(x.name) == Kind.PARQUET)
        classes = (names for file in parquet for names in class_names(file).values())
        numbers = {name: str(number) for names in classes for number, name in enumerate(names)}
        by_number = {
            name: number
            for name, number in numbers.items()
            if number in labels and name not in labels
        }
        return [by_number.get(x, x) for x in respelled(own, labels)]

    def count_labels(self, items: Indices | None = None) -> Ints:
        """Count each of the `names` in those examples, or in all."""
        values = self.labels.values if items is None else self.labels_of(items)
        return np.bincount(values, minlength=len(self.names))

    def labels_of(self, items: Indices) -> Ints:
        return self.labels.values[self.mask(items).repeat(self.labels.lengths)]

    def rarest_labels(self) -> Ints:
        """Number each example by its rarest label, which is the stratum that it is held out of."""
        ranks = self.count_labels().argsort(kind="stable").argsort()
        return np.minimum.reduceat(ranks[self.labels.values], self.labels.offsets[:-1])

    def first_with(self, label: str) -> str:
        """Say where a label first appears."""
        place = np.argmax(self.labels.values == self.names.index(label))
        return self.index.name(int(np.searchsorted(self.labels.offsets, place, side="right")) - 1)

    def refuse_too_many(self, labels: Sized, examples: Sequence[str]) -> None:
        if len(labels) > LABEL_LIMIT:
            raise InputError(
                f"{self.name} has more than {LABEL_LIMIT:,} different labels ({quoted(examples)}); "
                "if that is the wrong column, name the right ones with data.columns"
            )

    def numbers(self) -> Floats:
        """Read each of the `names` as a number."""
        if name := may_have_thousands(self.names):
            raise InputError(
                f"{self.first_with(name)}: the comma of {name!r} may mark decimals or thousands; "
                "save the numbers with a decimal point, and with no mark for thousands"
            )
        numbers = list(map(number_in, self.names))
        if None in numbers:
            name = self.names[numbers.index(None)]
            raise InputError(
                f"{self.first_with(name)}: {quoted([name])} is not a number, as the other labels "
                "are; mend it, or list it in data.unlabelled"
            )
        return np.array(numbers)

    @cached_property
    def _survey(self) -> Path:
        def build(folder: Path) -> None:
            numbers: dict[str, int] = {}
            labels: set[str] = set()
            has_pairs = False
            with open_writer(folder / "labels") as writer:
                for chunk in chunks(self.examples(), characters=Example.characters):
                    writer.extend(
                        [
                            [numbers.setdefault(x, len(numbers)) for x in own if x]
                            for _, own in chunk
                        ]
                    )
                    has_pairs |= any(len(texts) > len(labels) for texts, labels in chunk)
                    cells = {x for _, own in chunk for x in own if number_in(x) is None}
                    labels.update(label for cell in cells for label in labels_in(cell))
                    self.refuse_too_many(labels, list(islice(numbers, 6)))
            write_json(folder / "survey.json", {"names": list(numbers), "has_pairs": has_pairs})

        return cached(["labels", self.origin()], build)


@dataclass(frozen=True)
class Outputs(Record):
    """What a model's outputs stand for."""

    file_name = "labels.json"

    labels: Annotated[list[str], Field(min_length=1)]
    majority: str
    """The commonest class in training, if that is known."""
    has_pairs: bool | None
    """A published model may take either."""
    kind: LabelKind = "class"
    offsets: list[float] | None = None
    """What each output starts from: a number's mean, or the log-odds of one of several labels."""
    scale: Positive = 1
    """The unit of the outputs, which for a number is its standard deviation."""

    def __post_init__(self) -> None:
        if self.offsets and len(self.offsets) != len(self.labels):
            raise ValueError("it needs an offset for each label")


@dataclass(frozen=True)
class LabelAssets(EncoderAssets):
    outputs: Outputs

    @property
    def labels(self) -> list[str]:
        return self.outputs.labels

    @property
    def has_pairs(self) -> bool | None:
        return self.outputs.has_pairs

    @classmethod
    def load(cls, folder: Path) -> Self:
        tokenizer, origin = read_encoder_assets(folder)
        return cls(tokenizer, Outputs.load(folder), origin=origin)

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.outputs.save(folder)


def count_meanings(meanings: Sequence[Sequence[str]], counts: Ints) -> Counter[str]:
    """Count the labels, given how often each cell occurs."""
    labels: Counter[str] = Counter()
    for own, count in zip(meanings, counts.tolist(), strict=True):
        labels.update(dict.fromkeys(own, count))
    return +labels


def respelled(names: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Give each name that is not among the labels the spelling of one that it is alike."""
    exact = set(labels)
    alike = {plain_label(label): label for label in labels}
    return [name if name in exact else alike.get(plain_label(name), name) for name in names]


def find_tables(path: str, data: TextDataSettings) -> list[FilePart[Example]]:
    rules = data.encoding, data.columns, data.unlabelled
    return [FilePart(file, _read_labelled_table, *rules) for file in tables_in(path)]


def _read_labelled_table(path: str, *rules: Any) -> Iterator[tuple[int, Example]]:
    return ((line, Example(x[:-1], x[-1:])) for line, x in read_labelled(path, *rules))
