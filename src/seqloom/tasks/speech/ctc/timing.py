"""Words with their times, from the alignment of their symbols."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from seqloom.errors import InputError
from seqloom.search.ctc import align, steps_needed
from seqloom.tasks.speech.ctc.assets import CTCAssets
from seqloom.tasks.speech.ctc.text import WORD, encode_word, normalised
from seqloom.tasks.speech.features import Features


@dataclass(frozen=True)
class Word:
    word: str
    start: float
    """In seconds from the beginning of the file."""
    end: float
    confidence: float
    """The geometric mean, over its characters, of the highest posterior that each has."""


@dataclass(frozen=True)
class Transcript:
    """What was heard in a recording, or in its stretch from `start` to `end`."""

    file: str
    text: str
    words: list[Word]
    start: float = 0.0
    end: float = 0.0
    utterance: str = ""
    """Its name in a corpus."""
    recording: str = ""
    """That of the whole recording there."""
    error: str = ""
    """If there is no result, the reason."""
    channel: int | None = None
    """The one that was heard, from 0, if they were not mixed."""


@dataclass(frozen=True)
class WordTimer:
    assets: CTCAssets
    step_seconds: float

    def heard(self, log_posteriors: Features, symbols: Sequence[int], start: float) -> list[Word]:
        """Time the words that the symbols spell, in a piece that begins at `start`."""
        found = WORD.finditer(self._spelled(symbols))
        return self._timed(log_posteriors, symbols, [(x[0], *x.span()) for x in found], start)

    def known(
        self, log_posteriors: Features, text: str, normalise: bool, start: float
    ) -> list[Word]:
        """Time a transcript's words, as they are written. Mere punctuation is passed over."""
        symbols: list[int] = []
        places = []
        length = 0
        for word in WORD.finditer(text):
            if spoken := normalised(word[0]) if normalise else word[0]:
                follows_space = text[word.start() - 1 : word.start()].isspace()
                own = encode_word(self.assets.tokenizer, spoken, not symbols, follows_space)
                spelled = self._spelled(own)
                length += len(spelled)
                places.append((word[0], length - len(spelled.lstrip()), length))
                symbols += own
        if steps_needed(symbols) > len(log_posteriors):
            raise InputError("it is too short for its transcript")
        return self._timed(log_posteriors, symbols, places, start)

    def _spelled(self, symbols: Sequence[int]) -> str:
        return "".join(self.assets.spellings[symbol] for symbol in symbols)

    def _timed(
        self,
        log_posteriors: Features,
        symbols: Sequence[int],
        places: Iterable[tuple[str, int, int]],
        start: float,
    ) -> list[Word]:
        """`places` gives each word with its range in what the symbols spell.

        The characters of a symbol share its steps evenly.
        """
        if not symbols:
            return []
        firsts, ends = align(log_posteriors, symbols, self.assets.blank_id)
        peaks = [
            log_posteriors[a:b, x].max() for a, b, x in zip(firsts, ends, symbols, strict=True)
        ]
        lengths = [len(self.assets.spellings[symbol]) for symbol in symbols]
        owners = np.repeat(np.arange(len(symbols)), lengths)  # the symbol of each character
        ranks = np.arange(len(owners)) - np.array([0, *accumulate(lengths)])[owners]
        durations = ((ends - firsts) / lengths)[owners] * self.step_seconds
        starts = start + firsts[owners] * self.step_seconds + ranks * durations
        scores = np.array(peaks)[owners]
        return [
            Word(
                word,
                round(float(starts[first]), 3),
                round(float(starts[end - 1] + durations[end - 1]), 3),
                round(float(np.exp(scores[first:end].mean())), 4),
            )
            for word, first, end in places
        ]
