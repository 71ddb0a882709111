"""Scoring words by a language model while they are being spelled, a symbol at a time."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from seqloom.formats.arpa import Words
from seqloom.search.ngrams import END, START, UNKNOWN, NGramModel, estimate

_SPELLING_ORDER = 4
_SPELLING_WORDS = 20_000
_REMEMBERED = 1 << 17


class OpenVocabulary:
    """A model of words that gives every spelling a probability.

    A word that it lacks has that of `UNKNOWN`, times that of its letters under a model of the
    known words' letters.
    """

    def __init__(self, model: NGramModel) -> None:
        self.model = model
        self._words = sorted(model.vocabulary)
        self._unigrams = np.array([model.log_probability((), word) for word in self._words])
        sample = self._words[:: len(self._words) // _SPELLING_WORDS + 1]
        self._letters = NGramModel(estimate(map(list, sample), _SPELLING_ORDER))
        self._letter_score = lru_cache(_REMEMBERED)(self._letters.log_probability)
        self.score = lru_cache(_REMEMBERED)(self._score)
        self.prospect = lru_cache(_REMEMBERED)(self._prospect)

    def _score(self, context: Words, word: str) -> tuple[float, Words]:
        """Return a whole word's log-probability, and the context of the next."""
        known = self.model.known(word)
        spelling = self._spelling([*word, END]) if known == UNKNOWN else 0
        score = self.model.log_probability(context, known) + spelling
        return score, self.model.after(context, known)

    def _prospect(self, beginning: str) -> float:
        """Return the most that a word with this beginning could score, without a context."""
        first = bisect_left(self._words, beginning)
        last = bisect_left(self._words, beginning + "\U0010ffff")
        as_unknown = self.model.log_probability((), UNKNOWN) + self._spelling(beginning)
        return float(self._unigrams[first:last].max(initial=as_unknown))

    def _spelling(self, letters: Sequence[str]) -> float:
        total = 0.0
        context: Words = (START,)
        for letter in letters:
            total += self._letter_score(context, letter)
            context = self._letters.after(context, letter)
        return total


class Spelled(NamedTuple):
    """What a `WordScorer` remembers of a hypothesis."""

    context: Words = (START,)
    unfinished: str = ""
    """The letters since the last space."""
    of_finished: float = 0.0
    score: float = 0.0
    """That of the finished words, and the prospect of the unfinished one."""


@dataclass(frozen=True)
class WordScorer:
    """Gives each word `weight` times its log-probability, plus `bonus`."""

    vocabulary: OpenVocabulary
    spellings: Sequence[str]
    """The text of each symbol, in which a space ends a word."""
    weight: float
    bonus: float

    def extend(self, spelled: Spelled, symbol: int) -> Spelled:
        return self._extend(spelled, self.spellings[symbol])

    def finish(self, spelled: Spelled) -> float:
        """Return the score of a hypothesis that ends here."""
        spelled = self._extend(spelled, " ")
        ending = self.vocabulary.model.log_probability(spelled.context, END)
        return spelled.score + self.weight * ending

    def _extend(self, spelled: Spelled, text: str) -> Spelled:
        context, unfinished, of_finished, _ = spelled
        *words, unfinished = (unfinished + text).split(" ")
        for word in filter(None, words):
            log_probability, context = self.vocabulary.score(context, word)
            of_finished += self.weight * log_probability + self.bonus
        prospect = (
            self.weight * self.vocabulary.prospect(unfinished) + self.bonus if unfinished else 0
        )
        return Spelled(context, unfinished, of_finished, of_finished + prospect)
