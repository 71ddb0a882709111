"""How a training corpus is written, which decides how new text is prepared for its model."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
import regex
import sentencex
from pydantic import AfterValidator, Field

from seqloom.data.records import Record
from seqloom.tasks.translation.text.spaces import SPECIAL_SPACES
from seqloom.tasks.translation.text.spans import (
    LONG_NUMBER_DIGITS,
    NUMBER,
    digits_of,
    has_digits_of,
    separators_of,
)

_SCRIPT_SHARE = 0.005  # of the letters. A script that has fewer counts as one that the corpus lacks
_CAPITALS_SHARE = 0.1
_NUMBER = regex.compile(NUMBER)
_SPACED_NUMBER = regex.compile(r"\d{1,3}(?: \d{3})++(?:[.,]\d++)?")
_SAMPLED_CHARACTERS = 5000


def _is_script(code: str) -> str:
    try:
        regex.compile(rf"\p{{Script={code}}}")
    except regex.error as error:
        raise ValueError(f"{code} is not a script") from error
    return code


Script = Annotated[str, Field(pattern="^[A-Z][a-z]{3}$"), AfterValidator(_is_script)]


@dataclass(frozen=True)
class CorpusStatistics(Record):
    """The defaults are those of a corpus that has not been measured."""

    file_name = "statistics.json"

    scripts: tuple[Script, ...] = ()
    """The scripts of the sources, by their ISO 15924 codes."""
    rewritten: tuple[str, ...] = ()
    """The separators of the long numbers that the targets write in another way. The empty one
    stands for numbers that have none."""
    sentences: Annotated[int, Field(ge=1)] = 1
    """Nineteen of twenty sources have at most this many sentences."""
    characters: Annotated[int, Field(ge=1)] = 400
    """Hardly any source is longer."""
    spaces: Annotated[str, Field(pattern=f"^[{SPECIAL_SPACES}]*$")] = ""
    """The special spaces of the targets, which the model learns to write. In a source, any space
    is a plain one."""
    keeps_digits: bool = False
    """Whether most targets have their sources' numbers in digits, and not in words."""
    folds_capitals: bool = False
    """Whether so few sources are in capitals that the model reads such better without them."""
    source_language: str = ""
    target_language: str = ""
    """As the corpus's files state them, for a model whose settings do not."""

    @classmethod
    def learn(
        cls,
        pairs: Iterable[tuple[str, str]],
        language: str | None,
        longest: int = _SAMPLED_CHARACTERS,
    ) -> Self:
        """Learn from a sample of a corpus, whose sources are in that language.

        The usual lengths are those of the sources that have at most `longest` characters.
        """
        sample = [
            (source[:_SAMPLED_CHARACTERS], target[:_SAMPLED_CHARACTERS])
            for source, target in pairs
            if source.strip() and target.strip()
        ]
        if not sample:
            return cls()
        sources = [source for source, _ in sample]
        usable = [source for source in sources if len(source) <= longest] or sources
        sentences = [len(sentence_ends(source, language)) for source in usable]
        kept = [has_digits_of(*pair) for pair in sample if _NUMBER.search(pair[0])]
        return cls(
            keeps_digits=2 * sum(kept) >= len(kept),
            folds_capitals=sum(map(str.isupper, sources)) < _CAPITALS_SHARE * len(sources),
            scripts=_common_scripts(sources),
            rewritten=_rewritten_separators(sample),
            sentences=int(np.quantile(sentences, 0.95, method="lower")),
            characters=int(np.quantile(list(map(len, usable)), 0.999, method="higher")),
            spaces="".join(x for x in SPECIAL_SPACES if any(x in y.strip() for _, y in sample)),
        )

    def followed_by(self, newer: Self, are_few: bool = False) -> Self:
        """Return the statistics of a model that is fine-tuned on a corpus with the newer ones.

        A few pairs do not change what is usual.
        """
        return replace(
            replace(self, characters=max(self.characters, newer.characters)) if are_few else newer,
            scripts=tuple(sorted({*self.scripts, *newer.scripts})),
            spaces="".join(sorted({*self.spaces, *newer.spaces})),
            source_language=newer.source_language or self.source_language,
            target_language=newer.target_language or self.target_language,
        )


def sentence_ends(text: str, language: str | None) -> list[int]:
    """Find where each sentence ends, after the white space that follows it."""
    code = (language or "en").lower().replace("_", "-").partition("-")[0]
    boundaries = sentencex.get_sentence_boundaries(code, text)
    return sorted({*(boundary["end_index"] for boundary in boundaries), len(text)})


def _common_scripts(lines: Sequence[str]) -> tuple[str, ...]:
    from fontTools.unicodedata import script  # only training needs its tables

    letters: Counter[str] = Counter()
    for character, count in Counter("".join(lines)).items():
        if character.isalpha():
            letters[script(character)] += count
    fewest = _SCRIPT_SHARE * letters.total()
    return tuple(sorted(code for code, count in letters.items() if count >= fewest))


def _rewritten_separators(pairs: Iterable[tuple[str, str]]) -> tuple[str, ...]:
    """Find the separators with which a number's digits are more often regrouped than kept."""
    balance: Counter[str] = Counter()
    for source, target in pairs:
        for number in _NUMBER.findall(source):
            if len(digits := digits_of(number)) < LONG_NUMBER_DIGITS:
                continue
            in_target = _NUMBER.findall(target) + _SPACED_NUMBER.findall(target)
            if number in in_target:
                balance.subtract(separators_of(number))
            elif digits in map(digits_of, in_target):
                balance.update(separators_of(number))
    return tuple(sorted(+balance))
