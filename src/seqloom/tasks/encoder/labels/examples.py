"""Labelled examples as text, and what is learned from them before training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field

from seqloom.data.cache import cached
from seqloom.data.corpora import FilePart, Part, Reading, TextCorpora
from seqloom.data.layout import Indices, Ints
from seqloom.data.records import Record
from seqloom.data.sequences import Sequences, chunks, open_writer
from seqloom.errors import InputError, quoted, refuse
from seqloom.files import read_json, write_json
from seqloom.formats.conll import ConllFile
from seqloom.formats.folders import find_files
from seqloom.formats.kinds import SUFFIXES, TABLES, Kind, kind_of
from seqloom.formats.tables import Columns, read_table
from seqloom.formats.tables.header import Chosen
from seqloom.formats.text import single_spaced
from seqloom.tasks.encoder.labels.settings import TextDataSettings, WordDataSettings
from seqloom.tasks.encoder.wordpiece import WordPieces

LABEL_LIMIT = 10_000

_FIRST = ("text", "sentence1", "sentence 1", "text1", "text 1", "text a", "premise", "question1")
_ALONE = ("sentence", "utterance", "review", "message", "tweet", "comment", "content", "question")
_SECOND = (
    "text pair",
    "sentence2",
    "sentence 2",
    "text2",
    "text 2",
    "text b",
    "hypothesis",
    "question2",
)
_LABEL = ("label", "labels", "gold label", "class", "category", "intent", "sentiment", "target")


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


def find_tables(path: str, data: TextDataSettings) -> list[FilePart[Example]]:
    """Of a folder, take only the files whose names say that they are tables."""
    files = find_files(path)
    if Path(path).is_dir():
        files = [file for file in files if kind_of(file) in TABLES]
    if not files:
        raise InputError(f"{path} has no table ({' '.join(SUFFIXES[kind] for kind in TABLES)})")
    return [FilePart(file, _read_labelled_table, data.encoding, data.columns) for file in files]


def find_conll_files(path: str, data: WordDataSettings) -> list[FilePart[Example]]:
    """Of a folder that has files with CoNLL's suffixes, as a treebank does, take only those."""
    files = find_files(path)
    named_so = [file for file in files if kind_of(file) == Kind.CONLL and Path(path).is_dir()]
    return [FilePart(file, _read_conll, data.encoding, data.columns) for file in named_so or files]


def _read_conll(path: str, encoding: str, chosen: Chosen) -> Iterator[tuple[int, Example]]:
    return ((line, Example(*x)) for line, x in ConllFile(path, encoding, chosen).read())


def _read_labelled_table(path: str, encoding: str, chosen: Chosen) -> Iterator[tuple[int, Example]]:
    names_pair = len(chosen or ()) > 2
    if names_pair:
        columns = Columns({"text": _FIRST, "second text": _SECOND, "label": _LABEL})
    else:
        columns = Columns({"text": _FIRST + _ALONE, "label": _LABEL}, [] if chosen else [_SECOND])
    problems = []
    for line, cells in read_table(path, encoding, columns, chosen):
        label = cells.pop(2 if names_pair else 1)
        if not label:
            problems.append(f"{path}, line {line}: the text has no label")
        yield line, Example([cells[0], *filter(None, cells[1:])], [label])
    refuse(problems)
