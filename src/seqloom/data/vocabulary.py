"""Text to ids and back: by words, characters or learned subwords."""

import hashlib
import io
import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import sentencepiece

from seqloom.data.cache import cached
from seqloom.data.sequences import chunks, watched
from seqloom.errors import InputError
from seqloom.files import read_json, write_json

UNKNOWN = 0
END = 1
"""Ends a line, and stands before the first token of the next."""

SIZE_LIMIT = 1_000_000
_SAMPLE_CHARACTERS = 20_000_000


class Vocabulary(ABC):
    symbols: list[str]

    def __len__(self) -> int:
        return len(self.symbols)

    @abstractmethod
    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Each line's ids, without an end marker."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @cached_property
    def identity(self) -> str:
        return hashlib.sha256(json.dumps([type(self).__name__, self.symbols]).encode()).hexdigest()


class Table(Vocabulary):
    """A list of symbols, into which text is cut by rule."""

    end: str

    def __init__(self, symbols: list[str]) -> None:
        self.symbols = symbols
        # Text that happens to spell the end marker must not end a sentence.
        self._ids = {symbol: index for index, symbol in enumerate(symbols) if index != END}

    @staticmethod
    @abstractmethod
    def split(line: str) -> Sequence[str]: ...

    @classmethod
    def learn(cls, lines: Iterable[str], size: int) -> "Table":
        counts: Counter[str] = Counter()
        for chunk in chunks(lines):
            counts.update(cls.split("\n".join(chunk)))
            if len(counts) > 4 * SIZE_LIMIT:  # bounds the memory; what goes is too rare to count
                counts = Counter(dict(counts.most_common(2 * SIZE_LIMIT)))
        markers = ["<unk>", cls.end]
        common = (symbol for symbol, _ in counts.most_common() if symbol not in markers)
        return cls([*markers, *common][:size])

    @classmethod
    def load(cls, folder: Path) -> "Table":
        symbols = read_json(folder / "vocab.json")
        if not isinstance(symbols, list) or not all(isinstance(item, str) for item in symbols):
            raise InputError(f"{folder / 'vocab.json'} is damaged: it is not a list of symbols")
        return cls(symbols)

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        find = self._ids.get
        return [[find(symbol, UNKNOWN) for symbol in self.split(line)] for line in lines]

    def save(self, folder: Path) -> None:
        write_json(folder / "vocab.json", self.symbols)


class Words(Table):
    end = "<eos>"

    @staticmethod
    def split(line: str) -> Sequence[str]:
        return line.split()

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.symbols[index] for index in ids)


class MarkedPieces(Words):
    """Text that came already cut, with `@@` after each piece that does not end its word."""

    def decode(self, ids: Sequence[int]) -> str:
        return self.join(super().decode(ids))

    @staticmethod
    def join(text: str) -> str:
        return re.sub(r"(?<=\S)@@( |$)", "", " ".join(text.split()))


class Characters(Table):
    end = "\n"

    @staticmethod
    def split(line: str) -> Sequence[str]:
        return line

    def decode(self, ids: Sequence[int]) -> str:
        return "".join("\ufffd" if index == UNKNOWN else self.symbols[index] for index in ids)


class Subwords(Vocabulary):
    """Byte-pair encoding by SentencePiece."""

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.symbols = self._processor.id_to_piece(list(range(len(self._processor))))

    @classmethod
    def learn(cls, lines: Iterable[str], size: int) -> "Subwords":
        model, text = io.BytesIO(), sample(" ".join(line.split()) for line in lines)
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(text),
                model_writer=model,
                model_type="bpe",
                vocab_size=size,
                hard_vocab_limit=False,
                character_coverage=1.0,
                normalization_rule_name="identity",
                unk_id=UNKNOWN,
                eos_id=END,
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
        return self._processor.encode([" ".join(line.split()) for line in lines])

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self._processor.decode(list(ids)).split())

    def save(self, folder: Path) -> None:
        (folder / "sentencepiece.model").write_bytes(self._model)


KINDS: dict[str, type[Table] | type[Subwords]] = {
    "words": Words,
    "marked": MarkedPieces,
    "characters": Characters,
    "subwords": Subwords,
}


def learn_vocabulary(
    kind: str, size: int, origin: Any, read: Callable[[], Iterable[str]]
) -> Vocabulary:
    """Learn from the lines of `read()`, or recall what was learned from the same `origin`."""

    def build(folder: Path) -> None:
        KINDS[kind].learn(watched(read(), "Learning the vocabulary"), size).save(folder)

    return KINDS[kind].load(cached(["vocabulary", kind, size, origin], build))


def sample(lines: Iterable[str]) -> list[str]:
    """The lines that hold text; of a large corpus, an evenly spaced part that fits in memory."""
    kept: list[str] = []
    stride, size = 1, 0
    for index, line in enumerate(filter(None, lines)):
        if index % stride == 0:
            kept.append(line)
            size += len(line)
            if size > _SAMPLE_CHARACTERS:
                kept, stride = kept[::2], stride * 2
                size = sum(map(len, kept))
    return kept
