"""WordPiece vocabularies, by Hugging Face's tokenizers."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from seqloom.data.text import kind_of, read_lines
from seqloom.data.vocabulary import SIZE_LIMIT, Vocabulary, sample
from seqloom.errors import InputError, optional

MARKERS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


class WordPieces(Vocabulary):
    def __init__(self, tokenizer: Any, origin: object) -> None:
        entries = tokenizer.get_vocab()
        if missing := [marker for marker in MARKERS[1:] if marker not in entries]:
            raise InputError(f"{origin} is not a BERT vocabulary: it lacks {', '.join(missing)}")
        if max(entries.values()) >= SIZE_LIMIT:
            raise InputError(f"{origin} has more than {SIZE_LIMIT:,} entries")
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.add_special_tokens([marker for marker in MARKERS if marker in entries])
        self.tokenizer = tokenizer
        size = max(entries.values()) + 1
        self.symbols = [tokenizer.id_to_token(index) or "" for index in range(size)]
        self.start, self.separator, self.mask = (entries[marker] for marker in MARKERS[2:])
        self.unknown = entries["[UNK]"]
        added = tokenizer.get_added_tokens_decoder()
        self.special = sorted(index for index, token in added.items() if token.special)

    @classmethod
    def learn(cls, lines: Iterable[str], size: int, lower_case: bool) -> "WordPieces":
        tokenizer = _tokenizer(MARKERS, lower_case)
        text = [line.replace("<unk>", " ") for line in sample(lines)]

        def words(line: str) -> list[str]:
            normal = tokenizer.normalizer.normalize_str(line)
            return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(normal)]

        # The trainer numbers the characters in an order that changes from run to run, and breaks
        # ties between merges by those numbers. Giving it all of them up front makes it repeatable.
        counts: Counter[str] = Counter()
        for character, count in Counter("".join(text)).items():
            counts.update(dict.fromkeys("".join(words(character)), count))
        alphabet = [character for character, _ in counts.most_common(max(size // 3, 1))]
        inner = [f"##{character}" for character in alphabet if len(words(f"a{character}")) == 1]
        trainer = optional("tokenizers.trainers", "bert").WordPieceTrainer(
            vocab_size=size,
            special_tokens=[*MARKERS, *alphabet, *inner],
            initial_alphabet=alphabet,
            limit_alphabet=len(alphabet),
            show_progress=False,
        )
        tokenizer.train_from_iterator(text, trainer)
        entries = tokenizer.get_vocab()
        pieces = sorted(entries, key=entries.get)
        return cls(_tokenizer(pieces, lower_case), "the learned vocabulary")

    @classmethod
    def read(cls, path: Path, lower_case: bool = True) -> "WordPieces":
        """From a `tokenizer.json`, or a `vocab.txt` with a piece on each line."""
        lines = list(read_lines(path, compose=False))
        if kind_of(path) != ".json":
            return cls(_tokenizer([line.strip(" \t") for line in lines], lower_case), path)
        tokenizers = optional("tokenizers", "bert")
        try:
            tokenizer = tokenizers.Tokenizer.from_str("\n".join(lines))
        except Exception as error:  # the library raises nothing more particular
            raise InputError(f"{path} is not a tokenizer file: {error}") from error
        return cls(tokenizer, path)

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        known = [line.replace("<unk>", "[UNK]") for line in lines]
        encodings = self.tokenizer.encode_batch(known, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.symbols[index] for index in ids).replace(" ##", "")

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_bytes(self.tokenizer.to_str().encode())

    @cached_property
    def identity(self) -> str:
        return hashlib.sha256(self.tokenizer.to_str().encode()).hexdigest()


def _tokenizer(pieces: Sequence[str], lower_case: bool) -> Any:
    library = optional("tokenizers", "bert")
    entries = {piece: index for index, piece in enumerate(pieces) if piece}
    tokenizer = library.Tokenizer(library.models.WordPiece(entries, unk_token="[UNK]"))
    tokenizer.normalizer = library.normalizers.BertNormalizer(lowercase=lower_case)
    tokenizer.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = library.decoders.WordPiece()
    if "[SEP]" in entries and "[CLS]" in entries:
        markers = [(marker, entries[marker]) for marker in ("[SEP]", "[CLS]")]
        tokenizer.post_processor = library.processors.BertProcessing(*markers)
    return tokenizer
