"""Learning a WordPiece vocabulary for any script."""

import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import regex
from tokenizers import Regex, normalizers, pre_tokenizers, trainers

from seqloom.data.cache import cached
from seqloom.data.sequences import with_progress
from seqloom.data.tokenizers import sample_lines
from seqloom.data.tokenizers.base import has_phrase, learn_without_quoting
from seqloom.errors import log
from seqloom.files import read_json, write_json
from seqloom.tasks.encoder.settings import WordPieceSettings
from seqloom.tasks.encoder.wordpiece import (
    MARKERS,
    WordPieces,
    characters_in,
    inner_pieces,
    learnable_pieces,
    make_backend,
)

# WordPiece gives a whole word up as unknown if it has over 100 characters, or one that is unknown.
# In text without spaces that is a sentence. So long runs are cut, and emoji stand on their own.
_WORD = r"\p{So}|\P{So}{1,100}"
_MARKS = regex.compile(r"\p{Mn}")
_SPACED_PUNCTUATION = regex.compile(r" ?(\p{P}) ?")


def make_tokenizer(
    settings: WordPieceSettings, origin: Any, read: Callable[[], Iterable[str]]
) -> WordPieces:
    """Read `vocab.file`, learn from the lines of `read()`, or recall that by their `origin`."""
    if settings.file:
        return WordPieces.read(Path(settings.file), settings.lower_case)

    def build(folder: Path) -> None:
        pieces, counts = _learn(lambda: with_progress(read(), "Learning the vocabulary"), settings)
        pieces.save(folder)
        write_json(folder / "characters.json", counts)

    folder = cached(["wordpieces", "characters", settings.model_dump(), origin], build)
    kept, present = read_json(folder / "characters.json")
    if kept < present:
        log.warning(
            "vocab.size=%d has room for only %s of the text's %s characters, and for no longer "
            "pieces; raise it",
            settings.size,
            f"{kept:,}",
            f"{present:,}",
        )
    return WordPieces.read(folder / "tokenizer.json")


@dataclass(frozen=True)
class Folding:
    """Takes from a text what the tokenizer does: any case and marks, and spaces by punctuation."""

    lower_case: bool
    keep_marks: bool

    @classmethod
    def of(cls, settings: WordPieceSettings) -> Self:
        return cls(settings.lower_case, settings.keep_marks and not settings.file)

    def __call__(self, text: str) -> str:
        if self.lower_case:
            text = text.lower()
        if self.lower_case and not self.keep_marks:
            text = _MARKS.sub("", unicodedata.normalize("NFD", text))
        return _SPACED_PUNCTUATION.sub(r"\1", text)


def _learn(
    read: Callable[[], Iterable[str]], settings: WordPieceSettings
) -> tuple[WordPieces, tuple[int, int]]:
    """Return the vocabulary, and how many characters it has of how many in the text."""
    backend = _backend_for(MARKERS, settings)
    characters = characters_in(learnable_pieces(read()), backend)
    alphabet = _alphabet(characters, backend, settings.size)
    text = sample_lines(learnable_pieces(read()))

    def merge(size: int) -> WordPieces:
        # The trainer numbers the characters in an order that changes from run to run, and breaks
        # ties between merges by those numbers. Giving it all of them up front makes it repeatable.
        trainer = trainers.WordPieceTrainer(
            vocab_size=size,
            special_tokens=[*MARKERS, *alphabet, *inner_pieces(alphabet, backend)],
            initial_alphabet=alphabet,
            limit_alphabet=len(alphabet),
            show_progress=False,
        )
        trained = _backend_for(MARKERS, settings)
        trained.train_from_iterator(text, trainer)
        entries = trained.get_vocab()
        pieces = sorted(entries, key=entries.get)
        return WordPieces(_backend_for(pieces, settings), "the learned vocabulary")

    normal = list(map(backend.normalizer.normalize_str, filter(has_phrase, text)))
    learned = learn_without_quoting(merge, settings.size, normal)
    return learned, (len(alphabet), len(characters))


def _alphabet(characters: list[str], backend: Any, size: int) -> list[str]:
    """Take as many of the characters as fit. Most need a second entry, for inside a word."""
    room = size - len(MARKERS)
    for count, character in enumerate(characters):
        room -= 1 + len(inner_pieces([character], backend))
        if room < 0:
            return characters[:count]
    return characters


def _backend_for(pieces: Iterable[str], settings: WordPieceSettings) -> Any:
    strip_accents = settings.lower_case and not settings.keep_marks
    backend = make_backend(pieces, lowercase=settings.lower_case, strip_accents=strip_accents)
    if not strip_accents:  # so that other programs compose accents as our reader does
        backend.normalizer = normalizers.Sequence([normalizers.NFC(), backend.normalizer])
    cut = pre_tokenizers.Split(Regex(_WORD), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([backend.pre_tokenizer, cut])
    return backend
