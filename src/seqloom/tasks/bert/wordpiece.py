"""WordPiece vocabularies, by Hugging Face's tokenizers."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import tokenizers

from seqloom.data.text import cut_at_spaces, read_lines, suffix_of
from seqloom.data.tokenizers import PIECE_CHARACTERS, Tokenizer, encode_in_pieces, sample_lines
from seqloom.errors import InputError
from seqloom.settings.data import VOCABULARY_LIMIT

MARKERS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


class WordPieces(Tokenizer):
    """BERT's tokenizer. Its `backend` is the library's own, and its end marker is `[SEP]`."""

    def __init__(self, backend: Any, origin: object) -> None:
        entries = backend.get_vocab()
        if missing := [marker for marker in MARKERS[1:] if marker not in entries]:
            raise InputError(f"{origin} is not a BERT vocabulary: it lacks {', '.join(missing)}")
        if max(entries.values()) >= VOCABULARY_LIMIT:
            raise InputError(f"{origin} has more than {VOCABULARY_LIMIT:,} entries")
        backend.no_padding()
        backend.no_truncation()
        backend.add_special_tokens([marker for marker in MARKERS if marker in entries])
        self.backend = backend
        size = max(entries.values()) + 1
        self.symbols = [backend.id_to_token(index) or "" for index in range(size)]
        self.unknown_id = entries["[UNK]"]
        self.start_id = entries["[CLS]"]
        self.end_id = entries["[SEP]"]
        self.mask_id = entries["[MASK]"]
        added = backend.get_added_tokens_decoder()
        self.special_ids = sorted(index for index, token in added.items() if token.special)

    @classmethod
    def learn(cls, lines: Iterable[str], size: int, lower_case: bool) -> "WordPieces":
        backend = _make_backend(MARKERS, lower_case)
        text = sample_lines(_learnable_pieces(lines))

        # The trainer numbers the characters in an order that changes from run to run, and breaks
        # ties between merges by those numbers. Giving it all of them up front makes it repeatable.
        alphabet = _characters_in(text, backend)[: max(size // 3, 1)]
        inner = _inner_pieces(alphabet, backend)
        trainer = tokenizers.trainers.WordPieceTrainer(
            vocab_size=size,
            special_tokens=[*MARKERS, *alphabet, *inner],
            initial_alphabet=alphabet,
            limit_alphabet=len(alphabet),
            show_progress=False,
        )
        backend.train_from_iterator(text, trainer)
        entries = backend.get_vocab()
        pieces = sorted(entries, key=entries.get)
        return cls(_make_backend(pieces, lower_case), "the learned vocabulary")

    @classmethod
    def read(cls, path: Path, lower_case: bool = True) -> "WordPieces":
        """Read a `tokenizer.json`, or a `vocab.txt` with a piece on each line."""
        lines = list(read_lines(path, compose=False))
        if suffix_of(path) != ".json":
            return cls(_make_backend([line.strip(" \t") for line in lines], lower_case), path)
        try:
            backend = tokenizers.Tokenizer.from_str("\n".join(lines))
        except Exception as error:  # the library raises nothing more particular
            raise InputError(f"{path} is not a tokenizer file: {error}") from error
        return cls(backend, path)

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        def encode(pieces: list[str]) -> list[list[int]]:
            encodings = self.backend.encode_batch(pieces, add_special_tokens=False)
            return [encoding.ids for encoding in encodings]

        return encode_in_pieces([line.replace("<unk>", "[UNK]") for line in lines], encode)

    def extended(self, lines: Iterable[str], size: int) -> Self:
        description = json.loads(self.backend.to_str())
        if description["model"]["type"] != "WordPiece":
            return self
        characters = _characters_in(_learnable_pieces(lines), self.backend)
        known = set(self.symbols)
        pieces = [*characters, *_inner_pieces(characters, self.backend)]
        if not (new := [piece for piece in pieces if piece not in known]):
            return self
        # Added tokens are numbered after the model's own, so they join those to keep their ids.
        entries = self.backend.get_vocab()
        entries |= {piece: index for index, piece in enumerate(new, len(self))}
        description["model"]["vocab"] = entries
        backend = tokenizers.Tokenizer.from_str(json.dumps(description))
        return type(self)(backend, "the extended vocabulary")

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.symbols[index] for index in ids).replace(" ##", "")

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_bytes(self.backend.to_str().encode())

    @cached_property
    def identity(self) -> str:
        return hashlib.sha256(self.backend.to_str().encode()).hexdigest()


def _learnable_pieces(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        yield from cut_at_spaces(line.replace("<unk>", " "), PIECE_CHARACTERS)


def _characters_in(lines: Iterable[str], backend: Any) -> list[str]:
    """List the characters that the text has once it is normalised, the commonest first."""
    raw_counts: Counter[str] = Counter()
    for line in lines:
        raw_counts.update(line)
    counts: Counter[str] = Counter()
    for character, count in raw_counts.items():
        counts.update(dict.fromkeys("".join(_words(character, backend)), count))
    return [character for character, _ in counts.most_common()]


def _inner_pieces(characters: Iterable[str], backend: Any) -> list[str]:
    """Make a piece for each of the characters that can stand inside a word."""
    return [f"##{x}" for x in characters if len(_words(f"a{x}", backend)) == 1]


def _words(text: str, backend: Any) -> list[str]:
    normal = backend.normalizer.normalize_str(text) if backend.normalizer else text
    return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(normal)]


def _make_backend(pieces: Sequence[str], lower_case: bool) -> Any:
    entries = {piece: index for index, piece in enumerate(pieces) if piece}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(entries, unk_token="[UNK]"))
    backend.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=lower_case)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    if "[SEP]" in entries and "[CLS]" in entries:
        markers = [(marker, entries[marker]) for marker in ("[SEP]", "[CLS]")]
        backend.post_processor = tokenizers.processors.BertProcessing(*markers)
    return backend
