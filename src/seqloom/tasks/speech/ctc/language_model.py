"""The n-gram model that guides the search: of the transcripts, of other text, or an ARPA file.

The trigrams of a text can be chained back into its sentences. So a model that is to be stored is
*pruned* to the n-grams that several sentences share, and its first line says that it was.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

from seqloom.data.cache import cached, using_cache
from seqloom.data.tokenizers.base import sample_lines
from seqloom.errors import InputError
from seqloom.files import digest
from seqloom.formats.arpa import arpa_lines, read_arpa
from seqloom.formats.audio.words import WORD
from seqloom.formats.kinds import TABLES, kind_of
from seqloom.formats.text import read_lines
from seqloom.search.ngrams import NGramModel, estimate, shared_ngrams
from seqloom.search.spelling import OpenVocabulary
from seqloom.tasks.speech.recognition.normalisation import Normalisation
from seqloom.tasks.speech.recognition.settings import TranscriptDataSettings

_FILE = "language-model.arpa"
_ORDER = 3
_HEADER_LINES = 100
_PRUNED = "# Pruned: no run of words in this model comes from one sentence alone."


class LanguageModel:
    """An ARPA file that has been read. With `rules`, its words are put in lower case."""

    def __init__(self, path: Path, rules: Normalisation | None, encoding: str = "utf-8") -> None:
        self.path = path
        self.encoding = encoding
        self.is_pruned = next(read_lines(path, encoding), "") == _PRUNED
        lines = read_lines(path, encoding)
        if rules:
            lines = (line if line == line.lower() else rules.lowered(line) for line in lines)
        self.ngrams = NGramModel(read_arpa(lines, str(path)))

    @cached_property
    def vocabulary(self) -> OpenVocabulary:
        return OpenVocabulary(self.ngrams)

    @classmethod
    def learn(cls, origin: Any, lines: Callable[[], Iterable[str]], prune: bool) -> Self:
        """Estimate it, or recall it from the cache. `origin` is all that decides the lines."""

        def build(folder: Path) -> None:
            sentences = list(filter(None, map(WORD.findall, sample_lines(lines()))))
            kept = shared_ngrams(sentences, _ORDER) if prune else None
            header = [_PRUNED] if prune else []
            _write(folder, chain(header, arpa_lines(estimate(sentences, _ORDER, kept))))

        with using_cache():
            return cls(cached(["n-grams", _ORDER, prune, origin], build) / _FILE, rules=None)

    @classmethod
    def open(
        cls, path: str, data: TranscriptDataSettings, normalisation: Normalisation, prune: bool
    ) -> Self:
        """Read the user's ARPA file as it is, or learn from their text or corpus of speech."""
        prepare: Callable[[str], str] = normalisation if data.normalise else str
        if Path(path).is_dir() or kind_of(path) in TABLES:
            with data.locator() as locator:
                clips = data.finder(locator).corpus(path, is_for_training=True)
            texts = [prepare(clip.text) for clip in clips]
            model = cls.learn(texts, lambda: texts, prune)
        else:
            origin = [digest(path), data.encoding, data.normalise and vars(normalisation)]
            header = islice(read_lines(path, data.encoding), _HEADER_LINES)
            if "\\data\\" in (line.strip().lower() for line in header):
                model = cls(Path(path), normalisation if data.normalise else None, data.encoding)
            else:
                model = cls.learn(
                    origin, lambda: map(prepare, read_lines(path, data.encoding)), prune
                )
        if not model.ngrams.vocabulary:
            raise InputError(f"{path} holds no words to make a language model of")
        return model

    @classmethod
    def load(cls, folder: Path, rules: Normalisation | None) -> Self | None:
        return cls(folder / _FILE, rules) if (folder / _FILE).exists() else None

    def save(self, folder: Path) -> None:
        _write(folder, read_lines(self.path, self.encoding))


def _write(folder: Path, lines: Iterable[str]) -> None:
    with (folder / _FILE).open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)
