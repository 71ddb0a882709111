"""A corpus's documents as ids, and what BERT learns from them before training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from seqloom.data.cache import cached
from seqloom.data.corpora import ExampleIndex, FilePart, TextCorpora
from seqloom.data.layout import Indices, Ints, Offsets, cut_long
from seqloom.data.sequences import Sequences, chunks, count_ids, open_writer, with_progress
from seqloom.errors import InputError, first_few, log
from seqloom.formats.documents import detect_layout, read_sentences
from seqloom.formats.folders import find_files
from seqloom.formats.text import single_spaced
from seqloom.runs.weights import read_weights, to_bytes
from seqloom.tasks.encoder.settings import DocumentDataSettings
from seqloom.tasks.encoder.wordpiece import WordPieces

Sentence = tuple[bool, str]
"""Whether it begins a document, and its text."""

_UNIGRAM = "unigram.safetensors"


class Shard(FilePart[Sentence]):
    """A file of documents, with its layout."""

    def __init__(self, path: str, data: DocumentDataSettings) -> None:
        self.layout = detect_layout(path, data.encoding) if data.layout == "auto" else data.layout
        super().__init__(path, read_sentences, data.encoding, self.layout, data.field)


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

    def shortened(self, longest: int) -> "Documents":
        """Cut longer sentences into halves of that, as truncation would waste most of them."""
        sentences = cut_long(self.sentences, longest, longest // 2)
        documents = np.searchsorted(sentences, self.sentences[self.documents])
        return replace(self, sentences=sentences, documents=documents)

    def counts(self, size: int) -> Ints:
        """Count how often each id occurs."""
        return count_ids(self.ids, size)


@dataclass
class Imported:
    """Where a model of Hugging Face is from, and what it lacks."""

    name: str
    folder: Path
    untrained: list[str]
    """The weights of its pre-training heads that it came without, until that has been said."""


@dataclass(frozen=True)
class BertAssets:
    tokenizer: WordPieces
    surprisals: NDArray[np.float64] | None = None
    """Each token's loss under the training text's frequencies. An imported model has none."""
    imported: Imported | None = None

    def warn_of_untrained_heads(self) -> None:
        """Call this before the heads are used. To embed or to classify, nobody needs them."""
        if self.imported and self.imported.untrained:
            log.warning(
                "%s lacks some pre-training heads, which start untrained: %s",
                self.imported.name,
                first_few(self.imported.untrained),
            )
            self.imported.untrained = []

    @classmethod
    def counted_on(cls, text: Documents, tokenizer: WordPieces) -> Self:
        counts = text.counts(len(tokenizer)) + 0.5
        counts[tokenizer.special_ids] = 0.5  # they are never targets, so they get no real share
        return cls(tokenizer, np.log(counts.sum() / counts))

    @classmethod
    def load(cls, folder: Path) -> Self:
        tokenizer = WordPieces.read(folder / "tokenizer.json")
        if not (folder / _UNIGRAM).exists():
            return cls(tokenizer)
        return cls(tokenizer, read_weights(folder / _UNIGRAM)["surprisals"].numpy().copy())

    def save(self, folder: Path) -> None:
        self.tokenizer.save(folder)
        if self.surprisals is not None:
            tensors = {"surprisals": torch.from_numpy(self.surprisals)}
            (folder / _UNIGRAM).write_bytes(to_bytes(tensors))
