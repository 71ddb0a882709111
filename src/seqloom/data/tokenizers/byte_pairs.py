"""Byte-level BPE, by Hugging Face's tokenizers. It gives back exactly the text that it reads."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from seqloom.data.tokenizers.base import (
    PIECE_CHARACTERS,
    Tokenizer,
    encode_in_pieces,
    learn_without_quoting,
    sample_lines,
)
from seqloom.errors import InputError
from seqloom.formats.text import cut_at_spaces, has_surrogate

_FILE = "tokenizer.json"

# No piece reaches across these units. Marks stay with their letters, as most scripts of Asia need,
# and the bounds keep the merging quick where a text has no spaces.
_UNIT = "|".join(
    [
        r"[^\p{L}\p{M}\p{N}]?[\p{L}\p{M}]{1,32}",
        r" ?\p{N}{1,4}",
        r" ?[^\s\p{L}\p{M}\p{N}]{1,32}",
        r"\s{1,32}(?!\S)",
        r"\s",
    ]
)

# The library spells a byte as its Latin-1 character or, if that is not visible, as one from U+0100.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_INVISIBLE = sorted(set(range(256)) - set(_VISIBLE))
_AS_LATIN_1 = dict(enumerate(_INVISIBLE, 256))


class BytePairs(Tokenizer):
    """Every byte is a piece, so nothing is unknown. The end marker is the line feed."""

    unknown_id = -1
    end_id = 0

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        entries = backend.get_vocab()
        self.symbols = sorted(entries, key=entries.__getitem__)
        self.pieces = [x.translate(_AS_LATIN_1).encode("latin-1") for x in self.symbols]
        """The bytes that each id stands for. They need not be whole characters."""

    @classmethod
    def learn(cls, lines: Iterable[str], size: int) -> Self:
        """Learn up to `size` entries beside the 256 bytes."""
        pieces = (piece for line in lines for piece in cut_at_spaces(line, PIECE_CHARACTERS))
        text = sample_lines(pieces)
        return learn_without_quoting(partial(cls._merge, text), size + 256, text)

    @classmethod
    def _merge(cls, text: list[str], entries: int) -> Self:
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(tokenizers.Regex(_UNIT), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        backend.decoder = decoders.ByteLevel()
        # This is for other programs that load the file: our models read an end marker first.
        backend.post_processor = processors.TemplateProcessing(
            single=["\n", "$A"], pair=["\n", "$A", "\n", "$B"], special_tokens=[("\n", cls.end_id)]
        )
        trainer = trainers.BpeTrainer(
            vocab_size=entries,
            special_tokens=["\n"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(text, trainer)
        return cls(backend)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(read_backend(folder))

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_bytes(self.backend.to_str().encode())

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        def encode(pieces: list[str]) -> list[list[int]]:
            encodings = self.backend.encode_batch_fast(pieces, add_special_tokens=False)
            return [encoding.ids for encoding in encodings]

        require_text(lines)
        return encode_in_pieces(lines, encode)

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.spell(ids))

    def spell(self, ids: Iterable[int]) -> Iterator[str]:
        """Yield the text as its characters become whole. Bytes that make none are left out."""
        return codecs.iterdecode((self.pieces[index] for index in ids), "utf-8", "ignore")

    def extended(self, lines: Iterable[str], size: int) -> Self:
        return self


def read_backend(folder: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_buffer((folder / _FILE).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {folder / _FILE}: {error}") from error


def require_text(lines: Iterable[str]) -> None:
    if bad := next(filter(has_surrogate, lines), ""):  # as from an argument in another encoding
        raise InputError(f"{bad[:80]!r} is not UTF-8 text")
