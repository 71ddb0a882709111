"""Tokenizers that cut text by rule, and look each part up in a list."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from seqloom.data.sequences import chunks
from seqloom.data.tokenizers.base import Tokenizer, commonest_first
from seqloom.errors import InputError
from seqloom.files import read_json, write_json
from seqloom.formats.text import single_spaced
from seqloom.settings.data import VOCABULARY_LIMIT


class Vocabulary(Tokenizer):
    """A list of symbols, into which text is cut by rule."""

    end_symbol: str

    def __init__(self, symbols: list[str]) -> None:
        self.symbols = symbols
        # Text that happens to spell the end marker must not end a sentence.
        self._ids = {symbol: index for index, symbol in enumerate(symbols) if index != self.end_id}

    @staticmethod
    @abstractmethod
    def split(line: str) -> Sequence[str]: ...

    @classmethod
    def learn(cls, lines: Iterable[str], size: int) -> Self:
        """Keep the commonest symbols, after the two markers."""
        counts: Counter[str] = Counter()
        for chunk in chunks(lines, characters=len):
            counts.update(cls.split("\n".join(chunk)))
            if len(counts) > 4 * VOCABULARY_LIMIT:  # bounds the memory; what goes is too rare
                counts = Counter(dict(counts.most_common(2 * VOCABULARY_LIMIT)))
        markers = ["<unk>", cls.end_symbol]
        common = (symbol for symbol in commonest_first(counts) if symbol not in markers)
        return cls([*markers, *common][:size])

    @classmethod
    def load(cls, folder: Path) -> Self:
        symbols = read_json(folder / "vocab.json")
        if not isinstance(symbols, list) or not all(isinstance(item, str) for item in symbols):
            raise InputError(f"{folder / 'vocab.json'} is damaged: it is not a list of symbols")
        return cls(symbols)

    def extended(self, lines: Iterable[str], size: int) -> Self:
        known = set(self.symbols)
        new = [symbol for symbol in self.learn(lines, size).symbols if symbol not in known]
        return type(self)([*self.symbols, *new][:VOCABULARY_LIMIT])

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        find = self._ids.get
        unknown = self.unknown_id
        return [[find(symbol, unknown) for symbol in self.split(line)] for line in lines]

    def save(self, folder: Path) -> None:
        write_json(folder / "vocab.json", self.symbols)


class Words(Vocabulary):
    """Text that is cut at white space."""

    end_symbol = "<eos>"

    @staticmethod
    def split(line: str) -> Sequence[str]:
        return line.split()

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.symbols[index] for index in ids)


class MarkedPieces(Words):
    """Text that came already cut, with `@@` after each piece that does not end its word."""

    def decode(self, ids: Sequence[int]) -> str:
        return self.as_reference(super().decode(ids))

    def as_reference(self, line: str) -> str:
        return re.sub(r"(?<=\S)@@( |$)", "", single_spaced(line))


class Characters(Vocabulary):
    """Text that is read a code point at a time."""

    end_symbol = "\n"

    @staticmethod
    def split(line: str) -> Sequence[str]:
        return line

    def decode(self, ids: Sequence[int]) -> str:
        unknown = self.unknown_id
        return "".join("\ufffd" if index == unknown else self.symbols[index] for index in ids)
