"""What every tokenizer does, how much text it is given, and how it keeps from quoting that."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar
from unicodedata import east_asian_width

import regex

from seqloom.data.sequences import CHUNK_CHARACTERS, chunks
from seqloom.formats.text import UNSPACED, cut_at_spaces

T = TypeVar("T", bound="Tokenizer")

PIECE_CHARACTERS = 100_000
"""A longer line goes to a library in pieces, as some take hundreds of bytes for each character."""

_SAMPLE_CHARACTERS = 20_000_000
_RARE = 5

has_phrase = regex.compile(rf"[{UNSPACED}\u30fc]{{4}}").search
"""Finds a run of letters that may be several words, in a script that puts no space between them."""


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

    def encode_documents(self, lines: Sequence[str], ends: Sequence[bool]) -> list[list[int]]:
        """Return the ids of each line with its end, given which lines end a document."""
        return [[*ids, self.end_id] for ids in self.encode(lines)]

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


def commonest_first(counts: Mapping[str, int]) -> list[str]:
    """Rank symbols by their counts, and rare words of one count alphabetically.

    Left in the order in which they came, those would spell out the sentences that have them. A wide
    character, as of Chinese or Korean, tells as much as a word.
    """

    def rank(symbol: str) -> tuple[int, str]:
        is_word = len(symbol) > 1 or east_asian_width(symbol) == "W"
        return -counts[symbol], symbol if is_word and counts[symbol] <= _RARE else ""

    return sorted(counts, key=rank)


def learn_without_quoting(learn: Callable[[int], T], entries: int, lines: Sequence[str]) -> T:
    """Have `learn` merge up to that many entries, but stop before one that quotes the lines.

    Where no spaces bound the pieces, merging goes on until a small corpus's sentences are whole
    entries. The commonest pairs are merged first, so what is lost would each have served once.
    """
    text = "\n".join(lines)

    def is_quotation(piece: str) -> bool:
        return bool(has_phrase(piece)) and 0 <= text.find(piece) == text.rfind(piece)

    while True:
        tokenizer = learn(entries)
        pieces = (tokenizer.decode([x]).removeprefix("##") for x in range(len(tokenizer)))
        first = next((index for index, piece in enumerate(pieces) if is_quotation(piece)), None)
        if first is None:
            return tokenizer
        entries = len(tokenizer) - sum(len(symbol) > 1 for symbol in tokenizer.symbols[first:])
