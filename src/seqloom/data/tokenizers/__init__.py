"""Text to ids and back: by words, characters or learned subwords."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from seqloom.data.cache import cached
from seqloom.data.sequences import with_progress
from seqloom.data.tokenizers.base import PIECE_CHARACTERS, Tokenizer, encode_in_pieces, sample_lines
from seqloom.data.tokenizers.byte_pairs import BytePairs
from seqloom.data.tokenizers.subwords import Subwords, SubwordsOrBytes
from seqloom.data.tokenizers.vocabularies import Characters, MarkedPieces, Vocabulary, Words

__all__ = [
    "KINDS",
    "PIECE_CHARACTERS",
    "BytePairs",
    "Characters",
    "MarkedPieces",
    "Subwords",
    "Tokenizer",
    "Words",
    "encode_in_pieces",
    "learn_tokenizer",
    "sample_lines",
]

KINDS: dict[str, type[Vocabulary] | type[Subwords] | type[BytePairs]] = {
    "words": Words,
    "marked": MarkedPieces,
    "characters": Characters,
    "subwords": Subwords,
    "subwords or bytes": SubwordsOrBytes,
    "byte pairs": BytePairs,
}


def learn_tokenizer(
    kind: str, size: int, origin: Any, read: Callable[[], Iterable[str]]
) -> Tokenizer:
    """Learn from the lines of `read()`, or recall what was learned from the same `origin`."""

    def build(folder: Path) -> None:
        KINDS[kind].learn(with_progress(read(), "Learning the vocabulary"), size).save(folder)

    return KINDS[kind].load(cached(["vocabulary", kind, size, origin], build))
