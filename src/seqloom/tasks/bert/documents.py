"""A corpus's documents as ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloom.data.arrays import Indices, Ints, Offsets
from seqloom.data.cache import cached, digest
from seqloom.data.corpora import ExampleIndex, TextCorpora, find_files
from seqloom.data.documents import detect_layout, read_sentences
from seqloom.data.layout import cut_long
from seqloom.data.sequences import Sequences, chunks, count_ids, open_writer, with_progress
from seqloom.data.text import single_spaced
from seqloom.errors import InputError
from seqloom.tasks.bert.settings import DocumentDataSettings
from seqloom.tasks.bert.wordpiece import WordPieces

Sentence = tuple[bool, str]
"""Whether it begins a document, and its text."""


class Shard:
    """A file of documents, with its layout."""

    def __init__(self, path: str, data: DocumentDataSettings) -> None:
        self.name = path
        self.data = data
        self.sources = {path: digest(path)}
        self.layout = detect_layout(path, data.encoding) if data.layout == "auto" else data.layout
        self.origin = ["sentences", self.sources[path], self.layout, data.encoding, data.field]

    def read(self) -> Iterator[tuple[int, Sentence]]:
        sentences = read_sentences(self.name, self.data.encoding, self.layout, self.data.field)
        return ((number, (begins, text)) for number, begins, text in sentences)


class Shards(TextCorpora[Sentence]):
    """The sentences of one corpus or several."""

    parts: list[Shard]  # type: ignore[assignment]

    def __init__(self, paths: Sequence[str], data: DocumentDataSettings) -> None:
        super().__init__(
            paths,
            lambda path: [Shard(x, data) for x in find_files(path)],
            lambda sentence: single_spaced(sentence[1]),
        )

    def encode(self, tokenizer: WordPieces, items: Indices | None = None) -> "Documents":
        """Turn those sentences, or all, into ids. Any that has none is dropped."""
        is_wanted = self.mask(self.index.items if items is None else items)

        def build(folder: Path) -> None:
            numbered = enumerate(with_progress(self.examples(), f"Reading {self.label}"))
            begins_document = True
            with (
                open_writer(folder / "ids") as id_writer,
                open_writer(folder / "items", "int64") as item_writer,
                open_writer(folder / "firsts", "int64") as first_writer,
            ):
                for chunk in chunks(numbered, characters=lambda entry: len(entry[1][1])):
                    texts = [text if is_wanted[item] else "" for item, (_, text) in chunk]
                    sentences: dict[int, list[int]] = {}
                    firsts = []
                    for (item, (begins, _)), ids in zip(
                        chunk, tokenizer.encode(texts), strict=True
                    ):
                        begins_document = begins_document or begins
                        if not ids:
                            continue
                        if begins_document:
                            firsts.append(len(id_writer.lengths) + len(sentences))
                            begins_document = False
                        sentences[item] = ids
                    id_writer.extend(list(sentences.values()))
                    item_writer.extend([list(sentences)])
                    first_writer.extend([firsts])

        folder = cached(["documents", self.origin(items), tokenizer.identity], build)
        sentences = Sequences(folder / "ids")
        if not len(sentences):
            raise InputError(f"{self.name} holds no text")
        documents = np.append(Sequences(folder / "firsts").values, len(sentences))
        examples = self.index.select(Sequences(folder / "items").values)
        return Documents(self, sentences.values, sentences.offsets, documents, examples)


@dataclass(frozen=True)
class Documents:
    """Ids that are divided into sentences, and sentences that are divided into documents."""

    shards: Shards
    ids: NDArray[Any]
    sentences: Offsets
    """Where each sentence starts among the ids."""
    documents: Offsets
    """Where each document starts among the sentences."""
    examples: ExampleIndex
    """The sentences as they were read, before any was cut or left out."""

    def between(self, first: int, end: int) -> "Documents":
        """Keep only that range of the sentences."""
        return replace(self, documents=np.unique(self.documents.clip(first, end)))

    def shortened(self, longest: int) -> "Documents":
        """Cut longer sentences into halves of that, as truncation would waste most of them."""
        sentences = cut_long(self.sentences, longest, longest // 2)
        documents = np.searchsorted(sentences, self.sentences[self.documents])
        return replace(self, sentences=sentences, documents=documents)

    def counts(self, size: int) -> Ints:
        """Count how often each id occurs."""
        start, end = self.sentences[self.documents[[0, -1]]]
        return count_ids(self.ids[start:end], size)
