"""The n-gram model that guides the search: of the transcripts, of other text, or an ARPA file."""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

from seqloom.data.cache import cached, digest, using_cache
from seqloom.data.text import read_lines
from seqloom.data.tokenizers.base import sample_lines
from seqloom.errors import InputError
from seqloom.search.ngrams import NGramModel, arpa_lines, estimate, read_arpa
from seqloom.search.spelling import OpenVocabulary
from seqloom.tasks.speech.ctc.settings import TranscriptDataSettings
from seqloom.tasks.speech.ctc.text import WORD, normalised

_FILE = "language-model.arpa"
_ORDER = 3
_HEADER_LINES = 100


class LanguageModel:
    """An ARPA file that has been read. With `fold_case`, its words are put in lower case."""

    def __init__(self, path: Path, fold_case: bool, encoding: str = "utf-8") -> None:
        self.path = path
        self.encoding = encoding
        lines = read_lines(path, encoding)
        self.ngrams = NGramModel(
            read_arpa(map(str.lower, lines) if fold_case else lines, str(path))
        )

    @cached_property
    def vocabulary(self) -> OpenVocabulary:
        return OpenVocabulary(self.ngrams)

    @classmethod
    def learn(cls, origin: Any, lines: Callable[[], Iterable[str]]) -> Self:
        """Estimate it, or recall it from the cache. `origin` is all that decides the lines."""

        def build(folder: Path) -> None:
            sentences = filter(None, map(WORD.findall, sample_lines(lines())))
            _write(folder, arpa_lines(estimate(sentences, _ORDER)))

        with using_cache():
            return cls(cached(["n-grams", _ORDER, origin], build) / _FILE, fold_case=False)

    @classmethod
    def open(cls, path: str, data: TranscriptDataSettings) -> Self:
        """Read the user's ARPA file, or learn from their text."""

        def lines() -> Iterable[str]:
            text = read_lines(path, data.encoding)
            return map(normalised, text) if data.normalise else text

        origin = [digest(path), data.encoding, data.normalise]
        header = islice(read_lines(path, data.encoding), _HEADER_LINES)
        is_arpa = "\\data\\" in (line.strip().lower() for line in header)
        model = (
            cls(Path(path), data.normalise, data.encoding) if is_arpa else cls.learn(origin, lines)
        )
        if not model.ngrams.vocabulary:
            raise InputError(f"{path} holds no words to make a language model of")
        return model

    @classmethod
    def load(cls, folder: Path, fold_case: bool) -> Self | None:
        return cls(folder / _FILE, fold_case) if (folder / _FILE).exists() else None

    def save(self, folder: Path) -> None:
        _write(folder, read_lines(self.path, self.encoding))


def _write(folder: Path, lines: Iterable[str]) -> None:
    with (folder / _FILE).open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)
