"""Text to ids and back: by words, characters or learned subwords."""

import hashlib
import io
import json
import re
import struct
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import sentencepiece

from seqloom.data.cache import cached
from seqloom.data.sequences import CHUNK_CHARACTERS, chunks, with_progress
from seqloom.data.text import cut_at_spaces, single_spaced
from seqloom.errors import InputError
from seqloom.files import read_json, write_json
from seqloom.settings.data import VOCABULARY_LIMIT

PIECE_CHARACTERS = 100_000
"""A longer line goes to a library in pieces, as some take hundreds of bytes for each character."""

_SAMPLE_CHARACTERS = 20_000_000
_LEARNED_BYTES = 4192  # SentencePiece learns nothing from a longer line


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
    def learn(cls, lines: Iterable[str], size: int) -> "Vocabulary":
        """Keep the commonest symbols, after the two markers."""
        counts: Counter[str] = Counter()
        for chunk in chunks(lines, characters=len):
            counts.update(cls.split("\n".join(chunk)))
            if len(counts) > 4 * VOCABULARY_LIMIT:  # bounds the memory; what goes is too rare
                counts = Counter(dict(counts.most_common(2 * VOCABULARY_LIMIT)))
        markers = ["<unk>", cls.end_symbol]
        common = (symbol for symbol, _ in counts.most_common() if symbol not in markers)
        return cls([*markers, *common][:size])

    @classmethod
    def load(cls, folder: Path) -> "Vocabulary":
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


class Subwords(Tokenizer):
    """Byte-pair encoding by SentencePiece."""

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.symbols = self._processor.id_to_piece(list(range(len(self._processor))))

    @classmethod
    def learn(cls, lines: Iterable[str], size: int) -> "Subwords":
        model = io.BytesIO()
        text = sample_lines(_learnable_pieces(lines))
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(text),
                model_writer=model,
                model_type="bpe",
                vocab_size=size,
                hard_vocab_limit=False,
                character_coverage=1.0,
                normalization_rule_name="identity",
                unk_id=cls.unknown_id,
                eos_id=cls.end_id,
                bos_id=-1,
                unk_surface=" <unk> ",
                minloglevel=2,
            )
        except RuntimeError as error:
            needed = len(set("".join(text))) + 2
            raise InputError(
                f"vocab.size={size} is too small: the text's characters alone need {needed}"
                if size <= needed
                else f"cannot learn subwords from this text: {error}"
            ) from error
        return cls(model.getvalue())

    @classmethod
    def load(cls, folder: Path) -> "Subwords":
        path = folder / "sentencepiece.model"
        try:
            return cls(path.read_bytes())
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"cannot read {path}: {error}") from error

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        return encode_in_pieces(list(map(single_spaced, lines)), self._processor.encode)

    def extended(self, lines: Iterable[str], size: int) -> Self:
        characters: set[str] = set()
        for line in lines:
            characters.update(line)
        new = sorted(x for x in characters - set(self.symbols) if not x.isspace())
        return type(self)(self._model + b"".join(map(_serialised_piece, new)))

    def decode(self, ids: Sequence[int]) -> str:
        return single_spaced(self._processor.decode(list(ids)))

    def save(self, folder: Path) -> None:
        (folder / "sentencepiece.model").write_bytes(self._model)


KINDS: dict[str, type[Vocabulary] | type[Subwords]] = {
    "words": Words,
    "marked": MarkedPieces,
    "characters": Characters,
    "subwords": Subwords,
}


def learn_tokenizer(
    kind: str, size: int, origin: Any, read: Callable[[], Iterable[str]]
) -> Tokenizer:
    """Learn from the lines of `read()`, or recall what was learned from the same `origin`."""

    def build(folder: Path) -> None:
        KINDS[kind].learn(with_progress(read(), "Learning the vocabulary"), size).save(folder)

    return KINDS[kind].load(cached(["vocabulary", kind, size, origin], build))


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


def _learnable_pieces(lines: Iterable[str]) -> Iterator[str]:
    always_short = _LEARNED_BYTES // 4  # a character has at most four bytes
    for line in map(single_spaced, lines):
        if len(line) <= always_short or len(line.encode()) <= _LEARNED_BYTES:
            yield line
        else:
            yield from cut_at_spaces(line, always_short)


def _serialised_piece(character: str) -> bytes:
    """Write a model that has only this piece. Joining two protocol buffers merges their lists.

    The piece is field 1 of the model, and has its text in field 1 and its score in field 2.
    """
    text = character.encode()
    piece = b"\x0a" + bytes([len(text)]) + text + b"\x15" + struct.pack("<f", -VOCABULARY_LIMIT)
    return b"\x0a" + bytes([len(piece)]) + piece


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
