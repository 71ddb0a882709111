"""What every tokenizer does, and how much text it is given at once."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

from seqloom.data.sequences import CHUNK_CHARACTERS, chunks
from seqloom.data.text import cut_at_spaces

PIECE_CHARACTERS = 100_000
"""A longer line goes to a library in pieces, as some take hundreds of bytes for each character."""

_SAMPLE_CHARACTERS = 20_000_000


class Tokenizer(ABC):
    """Turns lines of text into ids and back, and knows which ids are special."""

    symbols: list[str]
    """The token that each id stands for."""
    unknown_id = 0
    end_id = 1
    """It ends a line, and stands before the first token of the next."""

    def __len__(self) -> int:
        return len(self.symbols)

    @abstractmethod
    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Return each line's ids, without an end marker."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @abstractmethod
    def extended(self, lines: Iterable[str], size: int) -> Self:
        """Add, after the ids that there are, what it takes to write this text without unknowns.

        A tokenizer that keeps only the commonest symbols considers the text's `size` commonest.
        """

    def as_reference(self, line: str) -> str:
        """Put a line of a corpus in the form that `decode` writes, to score output against it."""
        return line

    @cached_property
    def identity(self) -> str:
        """A digest that two tokenizers share only if they encode alike."""
        return hashlib.sha256(json.dumps([type(self).__name__, self.symbols]).encode()).hexdigest()


def encode_in_pieces(
    lines: Sequence[str], encode: Callable[[list[str]], list[list[int]]]
) -> list[list[int]]:
    """Encode the lines with a library that cuts at spaces, never giving it much text at once."""
    lengths = list(map(len, lines))
    if sum(lengths) <= CHUNK_CHARACTERS and max(lengths, default=0) <= PIECE_CHARACTERS:
        return encode(list(lines))
    pieces = (
        (number, piece)
        for number, line in enumerate(lines)
        for piece in cut_at_spaces(line, PIECE_CHARACTERS)
    )
    encoded: list[list[int]] = [[] for _ in lines]
    for chunk in chunks(pieces, characters=lambda numbered: len(numbered[1])):
        for (number, _), ids in zip(chunk, encode([piece for _, piece in chunk]), strict=True):
            encoded[number] += ids
    return encoded


def sample_lines(lines: Iterable[str]) -> list[str]:
    """Take the lines that hold text or, of a large corpus, an evenly spaced part of them."""
    sample: list[str] = []
    stride = 1
    size = 0
    for index, line in enumerate(filter(None, lines)):
        if index % stride == 0:
            sample.append(line)
            size += len(line)
            if size > _SAMPLE_CHARACTERS:
                sample = sample[::2]
                stride *= 2
                size = sum(map(len, sample))
    return sample
