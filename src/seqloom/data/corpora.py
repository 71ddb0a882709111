"""Several corpora as one run of examples. Each corpus is a file, or the *parts* of a folder."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from seqloom.data.cache import cached_with_notes
from seqloom.data.layout import Indices, Ints
from seqloom.data.sequences import Sequences, open_writer, with_progress
from seqloom.errors import InputError, first_few
from seqloom.files import digest
from seqloom.formats.text import suffix_of

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

Keys = NDArray[np.int64]
"""A digest of each example's content. A blank one has `BLANK`."""

BLANK = 0

_KEY, _INPUT, _LINE, _BYTES = _COLUMNS = range(4)  # what the index holds for each example


def key_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True) or 1


def digest_of_numbers(numbers: Keys | Indices) -> str:
    return hashlib.sha256(numbers.astype("<i8").tobytes()).hexdigest()


@dataclass(frozen=True)
class ExampleIndex:
    """What is known of some examples before any tokenizer or statistics are learned."""

    keys: Keys
    inputs: Keys
    """A digest of what the model reads of each. Examples that share one are copies to it."""
    corpora: Ints
    """The corpus that each is from, by its place in the setting."""
    items: Indices
    """The number of each among all the examples that were read."""
    name_item: Callable[[int], str]
    """Says where the example with such a number is, for messages."""

    @classmethod
    def of(
        cls, keys: Keys, counts: Sequence[int], name_item: Callable[[int], str]
    ) -> "ExampleIndex":
        """Index all the examples of corpora that have that many each."""
        corpora = np.repeat(np.arange(len(counts)), counts)
        return cls(keys, keys, corpora, np.arange(len(keys)), name_item)

    def name(self, place: int) -> str:
        return self.name_item(int(self.items[place]))

    def select(self, places: Indices | None) -> "ExampleIndex":
        """Keep only some of the examples, or with None all of them."""
        if places is None:
            return self
        columns = self.keys, self.inputs, self.corpora, self.items
        keys, inputs, corpora, items = (column[places] for column in columns)
        return ExampleIndex(keys, inputs, corpora, items, self.name_item)


class Reading(Protocol):
    """Reduces a text to what the model can tell of it. Its `repr` is a key for the cache."""

    def __call__(self, text: str) -> str: ...


class Part(Protocol[T_co]):
    """A file of examples, or several files that are read together."""

    name: str

    @property
    def sources(self) -> dict[str, str]:
        """Its files, each with the digest of its content."""

    @property
    def origin(self) -> Any:
        """All that decides its examples, as a key for the cache."""

    def read(self) -> Iterator[tuple[int, T_co]]:
        """Yield each example after its line number."""


class FilePart(Generic[T]):
    """A file whose examples `read(path, *rules)` yields. Nothing else may decide them."""

    def __init__(
        self, path: str, read: Callable[..., Iterator[tuple[int, T]]], *rules: Any
    ) -> None:
        self.name = path
        self.sources = {path: digest(path)}
        self.origin = [read.__name__, self.sources[path], suffix_of(path), rules]
        self.read = partial(read, path, *rules)


class TextCorpora(Generic[T]):
    """Reads the examples of every part of some corpora, in order."""

    def __init__(
        self,
        paths: Sequence[str],
        find_parts: Callable[[str], Sequence[Part[T]]],
        text_of: Callable[[T], str],
        as_read: Reading | None = None,
    ) -> None:
        """`text_of` gives an example's single-spaced text."""
        self._as_read = as_read
        self.paths = paths
        self.name = first_few(paths)
        self._text_of = text_of
        self._parts_by_corpus = [find_parts(path) for path in paths]
        self.parts = [part for parts in self._parts_by_corpus for part in parts]
        self.sources = {file: x for part in self.parts for file, x in part.sources.items()}
        self.label = Path(paths[0]).name + (" and more" if len(paths) > 1 else "")
        """What a progress bar calls it."""

    def origin(self, items: Indices | None = None) -> list[Any]:
        """Return all that decides those examples, or all of them, as a key for the cache."""
        selection = None if items is None else digest_of_numbers(items)
        return [[part.origin for part in self.parts], selection]

    def examples(self, items: Indices | None = None) -> Iterator[T]:
        """Read the examples with those numbers, or all of them."""
        examples = (example for part in self.parts for _, example in part.read())
        return examples if items is None else compress(examples, self.mask(items))

    def mask(self, items: Indices) -> NDArray[np.bool_]:
        mask = np.zeros(len(self.index.items), bool)
        mask[items] = True
        return mask

    @cached_property
    def index(self) -> ExampleIndex:
        part_counts = iter(self._rows.lengths.tolist())
        counts = [sum(next(part_counts) for _ in parts) for parts in self._parts_by_corpus]
        keys, inputs, *_ = self._rows.values.reshape(-1, len(_COLUMNS)).T
        index = replace(ExampleIndex.of(keys, counts, self._name_item), inputs=inputs)
        for corpus, path in enumerate(self.paths):
            if (keys[index.corpora == corpus] == BLANK).all():
                raise InputError(f"{path} holds no text")
        return index

    def name_lines(self, items: Indices) -> str:
        """Say where the first few of those examples are."""
        if len(self.parts) > 1:
            return first_few([self._name_item(item) for item in items[:6]])
        lines = self.lines_of(items[:6]).tolist()
        return f"{'lines' if len(lines) > 1 else 'line'} {first_few(lines)}"

    def parts_of(self, items: Indices) -> Indices:
        """Return the number of the part that each of those examples is from."""
        return np.searchsorted(self._rows.offsets, items, side="right") - 1

    def lines_of(self, items: Indices) -> Ints:
        """Return the line of its part that each of those examples is from."""
        return self._rows.values[items, _LINE]

    def bytes_of(self, items: Indices | None = None) -> Ints:
        """Return the UTF-8 bytes of the single-spaced text of those examples, or of all."""
        return self._rows.values[self.index.select(items).items, _BYTES]

    def _name_item(self, item: int) -> str:
        (part,) = self.parts_of(np.array([item]))
        return f"{self.parts[part].name}, line {self._rows.values[item, _LINE]}"

    @cached_property
    def _rows(self) -> Sequences:
        """For each part, a row of the index for each of its examples."""

        def rows(part: Part[T]) -> Iterator[tuple[int, ...]]:
            for number, example in with_progress(part.read(), f"Indexing {Path(part.name).name}"):
                text = self._text_of(example)
                content = text.encode()
                key = key_of(content) if text else BLANK
                read = self._as_read(text) if self._as_read else ""
                yield key, key_of(read.encode()) if read else key, number, len(content)

        def build(folder: Path) -> None:
            with open_writer(folder / "index", "int64") as writer:
                for part in self.parts:
                    writer.append(np.fromiter(rows(part), np.dtype((np.int64, len(_COLUMNS)))))

        key = ["index", self.origin(), list(self.sources), repr(self._as_read)]
        return Sequences(cached_with_notes(key, build) / "index")
