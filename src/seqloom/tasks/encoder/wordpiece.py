"""An encoder's tokenizer, by Hugging Face's tokenizers."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer, ByteLevel
from tokenizers.processors import BertProcessing

from seqloom.data.tokenizers import PIECE_CHARACTERS, Tokenizer, encode_in_pieces
from seqloom.data.tokenizers.base import commonest_first
from seqloom.data.tokenizers.exporting import export_tokenizer
from seqloom.errors import InputError, log
from seqloom.files import read_optional_object
from seqloom.formats.text import cut_at_spaces, read_lines, suffix_of
from seqloom.settings.data import VOCABULARY_LIMIT

MARKERS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_SENTENCEPIECE_MARKERS = ("<pad>", "<unk>", "<s>", "</s>", "<mask>")  # of multilingual MiniLMs
_MARKER_ROLES = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

_FEW_TEXTS, _FEW_CHARACTERS = 64, 1000
"""So little is encoded on this thread. The library's own would go on spinning beside the model."""

_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
"""The keys of transformers' `tokenizer_config.json`, each with its name in the normaliser."""


class WordPieces(Tokenizer):
    """Its `backend` is the library's own, and its end marker is `[SEP]` or `</s>`.

    That of a published model may cut words in another way, as SentencePiece does.
    """

    def __init__(self, backend: Any, origin: object, is_stock: bool = False) -> None:
        """The tokenizer of a stock module says itself how it marks a pair."""
        backend.no_padding()
        backend.no_truncation()
        entries = backend.get_vocab()
        markers = _markers_of(backend, entries, is_stock)
        if missing := [marker for marker in markers[1:] if marker not in entries]:
            raise InputError(f"{origin} is not a BERT vocabulary: it lacks {', '.join(missing)}")
        if max(entries.values()) >= VOCABULARY_LIMIT:
            raise InputError(f"{origin} has more than {VOCABULARY_LIMIT:,} entries")
        self.markers = {
            role: x for role, x in zip(_MARKER_ROLES, markers, strict=True) if x in entries
        }
        self.unknown_id, self.start_id, self.end_id, self.mask_id = map(entries.get, markers[1:])
        if not is_stock:
            backend.add_special_tokens(list(self.markers.values()))
            # We put the markers in ourselves. This makes an export do so in the same way.
            backend.post_processor = BertProcessing(
                (markers[3], self.end_id), (markers[2], self.start_id)
            )
        self.is_stock = is_stock
        self.between: list[int] = backend.encode("", "").ids[1:-1]
        """The markers between the texts of a pair."""
        self.backend = backend
        size = max(entries.values()) + 1
        self.symbols = [backend.id_to_token(index) or "" for index in range(size)]
        added = backend.get_added_tokens_decoder()
        self.special_ids = sorted(index for index, token in added.items() if token.special)
        self.is_ordinary = ~np.isin(np.arange(size), self.special_ids)

    @classmethod
    def read(cls, path: Path, lower_case: bool = True, is_stock: bool = False) -> Self:
        """Read a `tokenizer.json`, or a `vocab.txt` with a piece on each line.

        As in transformers, a `tokenizer_config.json` beside it sets the normaliser's options, and
        has the tokens that were added to a `vocab.txt`.
        """
        lines = list(read_lines(path, compose=False))
        options = _options_beside(path)
        if suffix_of(path) != ".json":
            if options.get("lowercase", lower_case) != lower_case:
                log.warning(
                    "vocab.lower_case=%s, but the tokenizer_config.json beside %s says otherwise",
                    json.dumps(lower_case),
                    path,
                )
            pieces = [line.strip(" \t") for line in lines]
            backend = make_backend(pieces, **options | {"lowercase": lower_case})
            _add_tokens_beside(path, backend)
            return cls(backend, path)
        try:
            backend = tokenizers.Tokenizer.from_str("\n".join(lines))
        except Exception as error:  # the library raises nothing more particular
            raise InputError(f"{path} is not a tokenizer file: {error}") from error
        if isinstance(backend.normalizer, BertNormalizer):
            for name, value in options.items():
                setattr(backend.normalizer, name, value)
        return cls(backend, path, is_stock)

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Encode text for pre-training, where corpora spell the unknown word `<unk>`."""
        unknown = self.symbols[self.unknown_id]
        return encode_in_pieces([line.replace("<unk>", unknown) for line in lines], self._encode)

    def encode_groups(self, groups: Sequence[Sequence[str]]) -> list[list[list[int]]]:
        """Encode each text of each group, just as transformers would."""
        encoded = iter(encode_in_pieces([text for x in groups for text in x], self._encode))
        return [list(islice(encoded, len(group))) for group in groups]

    def encode_words(self, words: Sequence[str]) -> list[list[int]]:
        """Encode each word as it would be after a space."""
        space = " " * isinstance(self.backend.pre_tokenizer, ByteLevel)
        return encode_in_pieces([word and space + word for word in words], self._encode)

    def extended(self, lines: Iterable[str], size: int) -> Self:
        description = json.loads(self.backend.to_str())
        if description["model"]["type"] != "WordPiece":
            return self
        characters = characters_in(learnable_pieces(lines), self.backend)
        known = set(self.symbols)
        pieces = [*characters, *inner_pieces(characters, self.backend)]
        if not (new := [piece for piece in pieces if piece not in known]):
            return self
        # Added tokens are numbered after the model's own, so they join those to keep their ids.
        entries = self.backend.get_vocab()
        entries |= {piece: index for index, piece in enumerate(new, len(self))}
        description["model"]["vocab"] = entries
        backend = tokenizers.Tokenizer.from_str(json.dumps(description))
        return type(self)(backend, "the extended vocabulary", self.is_stock)

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.symbols[index] for index in ids).replace(" ##", "")

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_bytes(self.backend.to_str().encode())

    def export(self, folder: Path, options: dict[str, Any], for_words: bool = False) -> None:
        """Write it for transformers, with those options, and BERT's also as a `vocab.txt`."""
        names = ["input_ids", "attention_mask"]
        if not self.is_stock:
            (folder / "vocab.txt").write_bytes("".join(f"{x}\n" for x in self.symbols).encode())
            names.insert(1, "token_type_ids")
        if isinstance(normalizer := self.backend.normalizer, BertNormalizer):
            options = options | {key: getattr(normalizer, name) for key, name in _OPTIONS.items()}
        inputs = {"model_input_names": names}
        padding = {"pad_token": self.markers["unk_token"]}  # any will do, as the mask hides it
        backend = deepcopy(self.backend)
        if for_words and isinstance(backend.pre_tokenizer, ByteLevel):
            backend.pre_tokenizer.add_prefix_space = True
            options = options | {"add_prefix_space": True}
        export_tokenizer(backend, folder, options | inputs | padding | self.markers)

    @cached_property
    def identity(self) -> str:
        return hashlib.sha256(self.backend.to_str().encode()).hexdigest()

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if len(texts) <= _FEW_TEXTS and sum(map(len, texts)) <= _FEW_CHARACTERS:
            return [self.backend.encode(text, add_special_tokens=False).ids for text in texts]
        return [x.ids for x in self.backend.encode_batch_fast(texts, add_special_tokens=False)]


def learnable_pieces(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        yield from cut_at_spaces(line.replace("<unk>", " "), PIECE_CHARACTERS)


def characters_in(lines: Iterable[str], backend: Any) -> list[str]:
    """List the characters that the text has once it is normalised, the commonest first."""
    raw_counts: Counter[str] = Counter()
    for line in lines:
        raw_counts.update(line)
    counts: Counter[str] = Counter()
    for character, count in raw_counts.items():
        counts.update(dict.fromkeys("".join(_words(character, backend)), count))
    return commonest_first(counts)


def inner_pieces(characters: Iterable[str], backend: Any) -> list[str]:
    """Make a piece for each of the characters that can stand inside a word."""
    return [f"##{x}" for x in characters if len(_words(f"a{x}", backend)) == 1]


def make_backend(pieces: Iterable[str], **options: Any) -> Any:
    """Make the stock tokenizer of BERT. The options are those of its normaliser."""
    entries = {piece: index for index, piece in enumerate(pieces) if piece}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(entries, unk_token="[UNK]"))
    backend.normalizer = BertNormalizer(**options)
    backend.pre_tokenizer = BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    return backend


def _markers_of(backend: Any, entries: dict[str, int], is_stock: bool) -> Sequence[str]:
    if not is_stock:
        return _SENTENCEPIECE_MARKERS if "[CLS]" not in entries and "<s>" in entries else MARKERS
    empty = backend.encode("").tokens
    pad, unknown, *ends, mask = MARKERS if "[CLS]" in empty else _SENTENCEPIECE_MARKERS
    if len(empty) != len(ends):
        raise InputError("the model's tokenizer does not put one marker at each end of a text")
    return pad, getattr(backend.model, "unk_token", None) or unknown, *empty, mask


def _words(text: str, backend: Any) -> list[str]:
    normal = backend.normalizer.normalize_str(text) if backend.normalizer else text
    return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(normal)]


def _add_tokens_beside(path: Path, backend: Any) -> None:
    """Older versions of transformers list them in a file of their own."""
    older = read_optional_object(path.with_name("added_tokens.json"))
    newer = read_optional_object(path.with_name("tokenizer_config.json"))
    try:
        listed = {int(index): {"content": token} for token, index in older.items()}
        listed |= {int(index): x for index, x in newer.get("added_tokens_decoder", {}).items()}
        for index, token in sorted(listed.items()):
            flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
            if backend.token_to_id(token["content"]) != index:
                raise ValueError(f"{token['content']!r} cannot have the id {index}")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"the added tokens beside {path} do not fit it: {error}") from error


def _options_beside(path: Path) -> dict[str, bool]:
    config = read_optional_object(path.with_name("tokenizer_config.json"))
    return {
        name: config[key] for key, name in _OPTIONS.items() if isinstance(config.get(key), bool)
    }
