"""Keeping the training text out of a vocabulary, which is published with its model."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar
from unicodedata import east_asian_width

import regex

from seqloom.data.scripts import UNSPACED
from seqloom.data.tokenizers.base import Tokenizer

T = TypeVar("T", bound=Tokenizer)

_RARE = 5

has_phrase = regex.compile(rf"[{UNSPACED}\u30fc]{{4}}").search
"""Finds a run of letters that may be several words, in a script that puts no space between them."""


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
