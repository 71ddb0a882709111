"""Byte-pair encoding by SentencePiece."""

import io
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from seqloom.data.tokenizers.base import (
    Tokenizer,
    encode_in_pieces,
    learn_without_quoting,
    sample_lines,
)
from seqloom.errors import InputError
from seqloom.formats.text import cut_at_spaces, single_spaced
from seqloom.settings.data import VOCABULARY_LIMIT

SPACE = "\u2581"
"""What stands for a space in a piece."""

LONGEST_PIECE = 100
"""In bytes, so that a serialised piece's length is one byte."""

_FILE = "sentencepiece.model"
_LEARNED_BYTES = 4192  # SentencePiece learns nothing from a longer line
_UNKNOWN_TEXT = " <unk> "
_CONTROL_BYTES = (*range(0x20), 0x7F)
_FEW_TEXTS = 50

# A model is a protocol buffer, and joining two of those merges them. These are parts of one.
_UNKNOWN_TYPE, _CONTROL_TYPE, _UNUSED_TYPE = b"\x18\x02", b"\x18\x03", b"\x18\x05"
_MERGES = b"\x12\x02\x18\x02"  # byte-pair encoding, and not a unigram model
_KEEP_SPACES = b"\x1a\x04\x18\x00\x20\x00"  # neither add_dummy_prefix nor remove_extra_whitespaces


class Subwords(Tokenizer):
    """Pieces of words. A character that the training text lacked is unknown."""

    learns_bytes: ClassVar[bool] = False

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = SentencePieceProcessor(model_proto=model)
        ids = range(len(self._processor))
        self.symbols = self._processor.id_to_piece(list(ids))
        self.unknown_id, self.end_id = self._processor.unk_id(), self._processor.eos_id()
        self.byte_ids = list(filter(self._processor.is_byte, ids))
        """The id of each byte, if the vocabulary falls back to them."""
        self.controls = {self.symbols[x]: x for x in ids if self._processor.is_control(x)}
        """The ids of the tokens that no text is encoded as, by name."""

    @classmethod
    def learn(cls, lines: Iterable[str], size: int) -> Self:
        text = sample_lines(_learnable_pieces(lines))
        if cls.learns_bytes:
            text = _without_rarest_characters(text, keep=max(size * 3 // 4 - 2, 2))
        entries = size + 256 * cls.learns_bytes
        try:
            return learn_without_quoting(partial(cls._merge, text), entries, text)
        except RuntimeError as error:
            needed = len(set("".join(text))) + 2
            raise InputError(
                f"vocab.size={size} is too small: the text's characters alone need {needed}"
                if size <= needed
                else f"cannot learn subwords from this text: {error}"
            ) from error

    @classmethod
    def _merge(cls, text: list[str], entries: int) -> Self:
        model = io.BytesIO()
        # An option is written into the model, even when it has its default value.
        fallback: dict[str, Any] = {"byte_fallback": True} if cls.learns_bytes else {}
        SentencePieceTrainer.train(
            sentence_iterator=iter(text),
            model_writer=model,
            model_type="bpe",
            vocab_size=entries,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            unk_id=cls.unknown_id,
            eos_id=cls.end_id,
            bos_id=-1,
            unk_surface=_UNKNOWN_TEXT,
            minloglevel=2,
            **fallback,
        )
        return cls(model.getvalue())

    @classmethod
    def assembled(
        cls, symbols: Sequence[str], scores: Mapping[str, float], controls: Set[str], merges: bool
    ) -> Self:
        """Make one that has another tokenizer's ids. It never cuts out a piece without a score."""

        def piece(symbol: str) -> bytes:
            if symbol == "<unk>" or symbol in controls:
                return _serialised_piece(
                    symbol, _UNKNOWN_TYPE if symbol == "<unk>" else _CONTROL_TYPE
                )
            if symbol in scores or len(symbol) == 1:
                return _serialised_piece(symbol, score=scores.get(symbol, lowest))
            return _serialised_piece(symbol, _UNUSED_TYPE)

        lowest = min(scores.values(), default=0)
        return cls(b"".join(map(piece, symbols)) + _MERGES * merges)

    @classmethod
    def load(cls, folder: Path, name: str = _FILE) -> Self:
        path = folder / name
        try:
            return cls(path.read_bytes())
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"cannot read {path}: {error}") from error

    def save(self, folder: Path, name: str = _FILE) -> None:
        (folder / name).write_bytes(self._model)

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        lines = list(map(single_spaced, lines))
        encoded = encode_in_pieces(lines, partial(_encoded, self._processor))
        for number, line in enumerate(lines):
            if SPACE in line and self.byte_ids:
                encoded[number] = self.encode_fragment(f" {line}")
        return encoded

    def encode_fragment(self, text: str) -> list[int]:
        """Encode a part of a line with just the spaces that it has. A line starts with one."""
        parts = text.split(SPACE) if self.byte_ids else [text]
        ids, *rest = encode_in_pieces(parts, partial(_encoded, self._space_keeper))
        for part in rest:  # SentencePiece would take the character between them for a space
            ids += [*(self.byte_ids[byte] for byte in SPACE.encode()), *part]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return single_spaced(self.decode_fragment(ids))

    def decode_fragment(self, ids: Sequence[int]) -> str:
        """Decode with the spaces at either end. Bytes that make no character are dropped."""
        return b"".join(self._spellings[index] for index in ids).decode(errors="ignore")

    def extended(self, lines: Iterable[str], size: int) -> Self:
        characters: set[str] = set()
        for line in lines:
            characters.update(line)
        return self.with_characters(x for x in characters if not x.isspace())

    def with_characters(self, characters: Iterable[str]) -> Self:
        """Add, after the ids that there are, a piece for each of the characters that has none."""
        new = sorted(set(characters) - set(self.symbols))
        return type(self)(self._model + b"".join(map(_serialised_piece, new)))

    def with_controls(self, names: Iterable[str]) -> Self:
        """Add, after the ids that there are, those of the control tokens that are missing."""
        new = (_serialised_piece(x, _CONTROL_TYPE) for x in names if x not in self.controls)
        return type(self)(self._model + b"".join(new))

    @cached_property
    def unwritable_ids(self) -> list[int]:
        """The tokens that are no part of any line of text. The end marker is not among them."""
        ids = [index for index in self.controls.values() if index != self.end_id]
        if self.byte_ids:
            ids += [self.unknown_id, *(self.byte_ids[byte] for byte in _CONTROL_BYTES)]
        return sorted(ids)

    @cached_property
    def pieces(self) -> dict[str, int]:
        """The ids of the tokens that are spelled as their text is."""
        others = {self.unknown_id, *self.byte_ids, *self.controls.values()}
        return {symbol: index for index, symbol in enumerate(self.symbols) if index not in others}

    @cached_property
    def _spellings(self) -> list[bytes]:
        spellings = [b""] * len(self)
        spellings[self.unknown_id] = _UNKNOWN_TEXT.encode()
        for byte, index in enumerate(self.byte_ids):
            spellings[index] = bytes([byte])
        for piece, index in self.pieces.items():
            spellings[index] = piece.replace(SPACE, " ").encode()
        return spellings

    @cached_property
    def _space_keeper(self) -> SentencePieceProcessor:
        return SentencePieceProcessor(model_proto=self._model + _KEEP_SPACES)


def _encoded(processor: SentencePieceProcessor, texts: list[str]) -> list[list[int]]:
    """A list starts threads, which takes as long as some fifty sentences do."""
    return processor.encode(texts) if len(texts) > _FEW_TEXTS else [*map(processor.encode, texts)]


class SubwordsOrBytes(Subwords):
    """Pieces of words, and on top of the size a token for each byte, so that nothing is unknown."""

    learns_bytes = True


def _learnable_pieces(lines: Iterable[str]) -> Iterator[str]:
    always_short = _LEARNED_BYTES // 4  # a character has at most four bytes
    for line in map(single_spaced, lines):
        if len(line) <= always_short or len(line.encode()) <= _LEARNED_BYTES:
            yield line
        else:
            yield from cut_at_spaces(line, always_short)


def _without_rarest_characters(lines: list[str], keep: int) -> list[str]:
    """Leave room for longer pieces in the vocabulary of a script with thousands of characters."""
    text = "".join(lines)
    if len(set(text)) <= keep:
        return lines
    blanks = {ord(character): " " for character, _ in Counter(text).most_common()[keep:]}
    return [line.translate(blanks) for line in lines]


def _serialised_piece(symbol: str, kind: bytes = b"", score: float = -VOCABULARY_LIMIT) -> bytes:
    """Write a model that has only this piece.

    The piece is field 1 of the model, and has its text in field 1 and its score in field 2.
    """
    text = symbol.encode()
    piece = b"\x0a" + bytes([len(text)]) + text + b"\x15" + struct.pack("<f", score) + kind
    return b"\x0a" + bytes([len(piece)]) + piece
