"""A corpus's documents as ids, and what BERT learns from them before training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from seqloom.data.cache import cached
from seqloom.data.corpora import ExampleIndex, FilePart, Reading, TextCorpora
from seqloom.data.layout import Indices, Ints, Offsets, cut_long, offsets_of
from seqloom.data.sequences import Sequences, chunks, count_ids, open_writer, with_progress
from seqloom.errors import InputError, first_few, log
from seqloom.formats.documents import detect_layout, read_sentences
from seqloom.formats.folders import find_files
from seqloom.formats.text import single_spaced
from seqloom.runs.weights import assign, read_weights, to_bytes
from seqloom.tasks.encoder.assets import EncoderAssets, read_encoder_assets
from seqloom.tasks.encoder.settings import DocumentDataSettings
from seqloom.tasks.encoder.wordpiece import WordPieces

Sentence = tuple[bool, str]
"""Whether it begins a document, and its text."""

_UNIGRAM = "unigram.safetensors"


class DocumentFile(FilePart[Sentence]):
    """A file of documents, with its layout."""

    def __init__(self, path: str, data: DocumentDataSettings) -> None:
        self.layout = detect_layout(path, data.encoding) if data.layout == "auto" else data.layout
        super().__init__(path, read_sentences, data.encoding, self.layout, data.field)


class DocumentCorpora(TextCorpora[Sentence]):
    """The sentences of one corpus or several."""

    parts: list[DocumentFile]  # type: ignore[assignment]

    def __init__(
        self, paths: Sequence[str], data: DocumentDataSettings, as_read: Reading | None = None
    ) -> None:
        super().__init__(
            paths,
            lambda path: [DocumentFile(x, data) for x in find_files(path)],
            lambda sentence: single_spaced(sentence[1]),
            as_read,
        )

    def encode(self, tokenizer: WordPieces, items: Indices | None = None) -> "Documents":
        """Turn those sentences, or all, into ids. Any that has none is dropped."""
        is_wanted = self.mask(self.index.select(items).items)

        def build(folder: Path) -> None:
            numbered = enumerate(with_progress(self.examples(), f"Reading {self.label}"))
            with open_writer(folder / "ids") as ids, open_writer(folder / "begins") as flags:
                for chunk in chunks(numbered, characters=lambda entry: len(entry[1][1])):
                    texts = [text if is_wanted[item] else "" for item, (_, text) in chunk]
                    ids.extend(tokenizer.encode(texts))
                    flags.extend([[begins for _, (begins, _) in chunk]])

        folder = cached(["sentences", self.origin(items), tokenizer.identity], build)
        encoded = Sequences(folder / "ids")
        kept = np.flatnonzero(encoded.lengths)
        if not len(kept):
            raise InputError(f"{self.name} holds no text")
        owners = Sequences(folder / "begins").values.cumsum()[kept]
        documents = offsets_of(np.unique_counts(owners).counts)
        sentences = offsets_of(encoded.lengths[kept])
        return Documents(self, encoded.values, sentences, documents, self.index.select(kept))


@dataclass(frozen=True)
class Documents:
    """Ids that are divided into sentences, and sentences that are divided into documents."""

    corpora: DocumentCorpora
    ids: NDArray[Any]
    sentences: Offsets
    """Where each sentence starts among the ids."""
    documents: Offsets
    """Where each document starts among the sentences."""
    examples: ExampleIndex
    """The sentences as they were read, before any was cut or left out."""

    def cut_to(self, longest: int) -> "Documents":
        """Cut longer sentences into halves of that, as truncation would waste most of them."""
        sentences = cut_long(self.sentences, longest, longest // 2)
        documents = np.searchsorted(sentences, self.sentences[self.documents])
        return replace(self, sentences=sentences, documents=documents)

    def counts(self, size: int) -> Ints:
        """Count how often each id occurs."""
        return count_ids(self.ids, size)


@dataclass(frozen=True)
class BertAssets(EncoderAssets):
    surprisals: NDArray[np.float64] | None = None
    """Each token's loss under the training text's frequencies. An imported model has none."""

    def warn_of_untrained_heads(self) -> None:
        """Call this before the heads are used. To embed or to classify, nobody needs them."""
        if self.imported and self.imported.untrained and not self.imported.has_warned:
            log.warning(
                "%s lacks some pre-training heads, which start untrained: %s",
                self.imported.name,
                first_few(self.imported.untrained),
            )
            self.imported.has_warned = True

    @classmethod
    def load(cls, folder: Path) -> Self:
        tokenizer, origin = read_encoder_assets(folder)
        if not (folder / _UNIGRAM).exists():
            return cls(tokenizer, origin=origin)
        surprisals = torch.empty(len(tokenizer), dtype=torch.float64)
        assign({"surprisals": surprisals}, read_weights(folder / _UNIGRAM), folder / _UNIGRAM)
        return cls(tokenizer, surprisals.numpy(), origin=origin)

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self.surprisals is not None:
            tensors = {"surprisals": torch.from_numpy(self.surprisals)}
            (folder / _UNIGRAM).write_bytes(to_bytes(tensors))
