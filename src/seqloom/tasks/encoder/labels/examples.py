"""Labelled examples as text, and what is learned from them before training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import Field

from seqloom.data.cache import cached
from seqloom.data.corpora import FilePart, Part, Reading, TextCorpora
from seqloom.data.layout import Indices, Ints
from seqloom.data.records import Record
from seqloom.data.sequences import Sequences, chunks, open_writer
from seqloom.errors import InputError, quoted
from seqloom.files import read_json, write_json
from seqloom.formats.folders import find_files
from seqloom.formats.kinds import SUFFIXES, TABLES, Kind, kind_of
from seqloom.formats.tables.records import class_names
from seqloom.formats.tables.texts import plain_label, read_labelled
from seqloom.formats.text import single_spaced
from seqloom.tasks.encoder.labels.settings import TextDataSettings
from seqloom.tasks.encoder.wordpiece import WordPieces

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
        """The labels as they are spelled, in the order in which they first appear."""
        return read_json(self._survey / "survey.json")["names"]

    @cached_property
    def has_pairs(self) -> bool:
        return read_json(self._survey / "survey.json")["has_pairs"]

    @cached_property
    def labels(self) -> Sequences:
        """Each example's labels, by their places in `names`."""
        return Sequences(self._survey / "labels")

    def names_among(self, labels: Sequence[str]) -> list[str]:
        """Spell the `names` as a model's labels do. One may have a Parquet class by its number."""
        parquet = (x.name for x in self.parts if kind_of(x.name) == Kind.PARQUET)
        classes = (names for file in parquet for names in class_names(file).values())
        numbers = {name: str(number) for names in classes for number, name in enumerate(names)}
        by_number = {
            name: number
            for name, number in numbers.items()
            if number in labels and name not in labels
        }
        return [by_number.get(x, x) for x in respelled(self.names, labels)]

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
                        [
                            [numbers.setdefault(x, len(numbers)) for x in own if x]
                            for _, own in chunk
                        ]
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


@dataclass(frozen=True)
class _StoredLabels(Record):
    file_name = "labels.json"

    labels: Annotated[list[str], Field(min_length=1)]
    majority: str
    has_pairs: bool


@dataclass(frozen=True)
class LabelAssets:
    tokenizer: WordPieces
    labels: list[str]
    majority: str
    """The commonest label in training."""
    has_pairs: bool

    @classmethod
    def load(cls, folder: Path) -> Self:
        tokenizer = WordPieces.read(folder / "tokenizer.json")
        return cls(tokenizer, **vars(_StoredLabels.load(folder)))

    def save(self, folder: Path) -> None:
        self.tokenizer.save(folder)
        _StoredLabels(self.labels, self.majority, self.has_pairs).save(folder)


def respelled(names: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Give each name that is not among the labels the spelling of one that it is alike."""
    exact = set(labels)
    alike = {plain_label(label): label for label in labels}
    return [name if name in exact else alike.get(plain_label(name), name) for name in names]


def find_tables(path: str, data: TextDataSettings) -> list[FilePart[Example]]:
    """Of a folder, take only the files whose names say that they are tables."""
    files = find_files(path)
    if Path(path).is_dir():
        tables = [file for file in files if kind_of(file) in TABLES]
        files = tables or [file for file in files if kind_of(file) == Kind.JSON]
    if not files:
        raise InputError(f"{path} has no table ({' '.join(SUFFIXES[kind] for kind in TABLES)})")
    rules = data.encoding, data.columns, data.unlabelled
    return [FilePart(file, _read_labelled_table, *rules) for file in files]


def _read_labelled_table(path: str, *rules: Any) -> Iterator[tuple[int, Example]]:
    return ((line, Example(x[:-1], x[-1:])) for line, x in read_labelled(path, *rules))
