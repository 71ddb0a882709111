"""A corpus's documents as ids."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloom.data.arrays import Ints, Offsets
from seqloom.data.cache import cached, digest
from seqloom.data.documents import detect_layout, find_shards, read_sentences
from seqloom.data.layout import cut_long
from seqloom.data.sequences import Sequences, chunks, count_ids, open_writer, with_progress
from seqloom.errors import InputError
from seqloom.tasks.bert.settings import DocumentDataSettings
from seqloom.tasks.bert.wordpiece import WordPieces


class Shards:
    """The files that a path stands for, and the layout of each."""

    def __init__(self, path: str, data: DocumentDataSettings) -> None:
        self.path = path
        self.data = data
        self.sources = {file: digest(file) for file in find_shards(path)}
        self.layouts = [
            detect_layout(file, data.encoding) if data.layout == "auto" else data.layout
            for file in self.sources
        ]
        self.origin = [list(self.sources.values()), self.layouts, data.encoding, data.field]
        """All that decides its sentences, as a key for the cache."""

    def sentences(self) -> Iterator[tuple[bool, str]]:
        """Read each sentence, after whether it begins a document."""
        for file, layout in zip(self.sources, self.layouts, strict=True):
            yield from read_sentences(file, self.data.encoding, layout, self.data.field)

    def encode(self, tokenizer: WordPieces) -> "Documents":
        """Turn the sentences into ids, or recall them from the cache. Empty ones are dropped."""

        def build(folder: Path) -> None:
            begins_document = False
            with (
                open_writer(folder / "ids") as id_writer,
                open_writer(folder / "firsts", "int64") as first_writer,
            ):
                for chunk in chunks(
                    with_progress(self.sentences(), f"Reading {Path(self.path).name}")
                ):
                    begins, texts = zip(*chunk, strict=True)
                    sentences: list[list[int]] = []
                    firsts = []
                    for begin, ids in zip(begins, tokenizer.encode(texts), strict=True):
                        begins_document = begins_document or begin
                        if not ids:
                            continue
                        if begins_document:
                            firsts.append(len(id_writer.lengths) + len(sentences))
                            begins_document = False
                        sentences.append(ids)
                    id_writer.extend(sentences)
                    first_writer.extend([firsts])

        folder = cached(["documents", self.origin, tokenizer.identity], build)
        sentences = Sequences(folder / "ids")
        if not len(sentences):
            raise InputError(f"{self.path} holds no text")
        documents = np.append(Sequences(folder / "firsts").values, len(sentences))
        return Documents(self, sentences.values, sentences.offsets, documents)


@dataclass(frozen=True)
class Documents:
    """Ids that are divided into sentences, and sentences that are divided into documents."""

    shards: Shards
    ids: NDArray[Any]
    sentences: Offsets
    """Where each sentence starts among the ids."""
    documents: Offsets
    """Where each document starts among the sentences."""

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
