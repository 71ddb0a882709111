"""From text to a published model's ids: its prefixes for the languages, and what it cannot read."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from seqloom.data.tokenizers import Subwords
from seqloom.errors import InputError, first_few
from seqloom.formats.languages import code_among, english_name
from seqloom.pretrained.published import Origin
from seqloom.tasks.translation.published.architecture import Architecture
from seqloom.tasks.translation.settings import PairDataSettings
from seqloom.tasks.translation.text.masks import Masked
from seqloom.tasks.translation.text.span_rules import SpanRules
from seqloom.tasks.translation.text.statistics import CorpusStatistics
from seqloom.tasks.translation.text.tokenizer import PairTokenizer

_TARGET_FILE = "target.model"
_LANGUAGE = re.compile(r">>(\w+)<<|__(\w+)__|([a-z]{3}_[A-Z][a-z]{3})")


@dataclass(frozen=True)
class Heritage:
    """All that a model keeps of its published start."""

    origin: Origin
    architecture: Architecture
    source: Subwords
    target: Subwords

    @classmethod
    def load(cls, folder: Path) -> Self:
        vocabularies = Subwords.load(folder), Subwords.load(folder, _TARGET_FILE)
        heritage = cls(Origin.load(folder), Architecture.load(folder), *vocabularies)
        if heritage.source.symbols != heritage.target.symbols:
            raise InputError(f"{folder / _TARGET_FILE} is damaged: it has other pieces")
        return heritage

    def tuned_for(self, characters: Iterable[str]) -> Self:
        """Add a piece for each of the characters that has none."""
        new = set(characters)
        return replace(
            self,
            architecture=replace(self.architecture, targets=(), is_tuned=True),
            source=self.source.with_characters(new),
            target=self.target.with_characters(new),
        )


class PublishedTokenizer(PairTokenizer):
    def __init__(
        self,
        heritage: Heritage,
        rules: SpanRules,
        statistics: CorpusStatistics,
        data: PairDataSettings,
    ) -> None:
        architecture, vocabulary = heritage.architecture, heritage.source
        if architecture.start_id >= len(vocabulary):
            raise InputError(
                f"{heritage.origin.name} has no token {architecture.start_id} to start with"
            )
        known = {piece for piece in vocabulary.pieces if len(piece) == 1}
        self.look_alikes = _look_alikes(known)
        """What the model was given for a character that it lacks, as `...` for an ellipsis."""
        added_signs = {
            x for x in vocabulary.symbols[architecture.tokens :] if x.isascii() and not x.isalnum()
        }
        unwritable = _all_but(known - added_signs | {*map(chr, self.look_alikes)})
        super().__init__(
            vocabulary, rules, statistics, data.protect, data.patterns or (), unwritable
        )
        self.heritage = heritage
        self.target_vocabulary = heritage.target
        self.start_id = architecture.start_id
        self.moves_language = architecture.family == "m2m_100"
        self.unwritable_ids = sorted({*self.unwritable_ids, self.unknown_id})
        self.source_language = data.source or statistics.source_language
        named = ((_LANGUAGE.fullmatch(name), index) for name, index in vocabulary.controls.items())
        self.codes = {match[match.lastindex or 0]: index for match, index in named if match}
        """The model's codes of languages, each with its token."""

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.heritage.target.save(folder, _TARGET_FILE)
        self.heritage.architecture.save(folder)
        self.heritage.origin.save(folder)

    def source_prefix(self, language: str | None) -> list[int]:
        name, architecture = self.heritage.origin.name, self.heritage.architecture
        language = language or self.statistics.target_language
        if language and architecture.targets and not code_among(architecture.targets, language):
            raise InputError(
                f"{name} translates into {first_few(architecture.targets)}; for {language}, choose "
                "another model or fine-tune this one"
            )
        if architecture.family == "marian" and not self.codes:
            return []
        if not language:
            raise InputError(
                f"{name} writes several languages; choose one, with --to or data.target"
            )
        if architecture.family == "marian":
            return [self._token_of(language)]
        if not self.source_language:
            raise InputError(f"{name} reads several languages; name the source's, with data.source")
        if self.moves_language:
            return [self._token_of(language), self._token_of(self.source_language)]
        task = f"translate {english_name(self.source_language)} to {english_name(language)}:"
        return self.vocabulary.encode([task])[0]

    def encode_sources(self, sources: Sequence[Masked], language: str | None) -> list[list[int]]:
        plain = [replace(x, text=x.text.translate(self.look_alikes)) for x in sources]
        return super().encode_sources(plain, language)

    def _token_of(self, language: str) -> int:
        if not (code := code_among(list(self.codes), language)):
            raise InputError(
                f"{self.heritage.origin.name} has no code for {language}; give the code of the "
                f"nearest language that it has: {first_few(list(self.codes))}"
            )
        return self.codes[code]


def _look_alikes(known: set[str]) -> dict[int, str]:
    """Tabulate the compatibility forms, as far as they have only known characters."""
    lacking = (x for x in map(chr, range(0xA1, 0x10000)) if x not in known and not x.isspace())
    forms = ((x, unicodedata.normalize("NFKC", x)) for x in lacking)
    return {ord(x): form for x, form in forms if form != x and known.issuperset(form)}


def _all_but(known: set[str]) -> str:
    """Match any other characters. A letter takes the Latin letters of its word along."""
    listed = "".join(rf"\U{ord(x):08x}" for x in sorted(known))
    letter = rf"[^\P{{L}}{listed}]"
    word = rf"(?:(?<!\p{{Latin}})\p{{Latin}}{{1,40}}?)?{letter}(?:{letter}|[\p{{Latin}}\p{{M}}])*+"
    return rf"{word}|[^\s\p{{L}}\x00-\x1f{listed}]++"
