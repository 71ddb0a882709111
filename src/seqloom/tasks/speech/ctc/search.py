"""From filterbanks of any length to log-posteriors, and from those to symbols and timed words."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import TypeVar

import numpy as np

from seqloom.data.layout import Indices
from seqloom.errors import InputError
from seqloom.formats.audio.transcripts import Word
from seqloom.formats.audio.words import WORD, joined_pieces, with_words_apart
from seqloom.parallel.lanes import Lanes
from seqloom.search.ctc import align, align_words, best_path, prefix_search, steps_needed
from seqloom.search.spelling import WordScorer
from seqloom.tasks.speech.ctc.assets import CTCAssets
from seqloom.tasks.speech.ctc.convolutional import CTCModel
from seqloom.tasks.speech.ctc.filterbanks import (
    FRAMES_A_SECOND,
    cut_at_pauses,
    levelled,
    stack_frames,
)
from seqloom.tasks.speech.ctc.settings import CTCDecodeSettings, CTCSettings
from seqloom.tasks.speech.features import Features, group_by_frames
from seqloom.tasks.speech.model import log_posteriors

T = TypeVar("T")

_HARDLY_EVER = -30.0
_LEAST_CONFIDENCE = 0.05
_NEIGHBOURS = 4


def log_posteriors_of_pieces(
    model: CTCModel,
    assets: CTCAssets,
    settings: CTCSettings,
    recordings: Iterable[tuple[T, Iterable[Features]]],
    lanes: Lanes,
) -> Iterator[tuple[T, Iterator[Features]]]:
    """Turn each recording's blocks of filterbanks into the log-posteriors of its pieces.

    Whatever comes with a recording is handed on. Only a group of pieces is in memory at a time.
    """
    stack = settings.model.stack
    most = round(settings.decode.window * FRAMES_A_SECOND)
    pieces = (
        ((number, label), piece)
        for number, (label, blocks) in enumerate(recordings)
        for piece in cut_at_pauses(blocks, most, stack)
    )

    def results() -> Iterator[tuple[tuple[int, T], Features]]:
        for group in group_by_frames(pieces):
            inputs = [stack_frames(levelled(x, settings.features.level), stack) for _, x in group]
            outputs = log_posteriors(model, inputs, settings.batch.eval_size, lanes)
            for (owner, piece), output in zip(group, outputs, strict=True):
                if not np.ptp(piece):  # digital silence has no level to be measured from
                    output[:] = _HARDLY_EVER
                    output[:, assets.blank_id] = 0
                yield owner, output

    for (_, label), own in groupby(results(), key=lambda result: result[0]):
        yield label, (output for _, output in own)


@dataclass(frozen=True)
class Search:
    """Finds the symbols of a piece: greedily, or with a beam and any language model."""

    assets: CTCAssets
    settings: CTCDecodeSettings

    def symbols(self, log_posteriors: Features) -> list[int]:
        blank = self.assets.blank_id
        if self.settings.beam == 1:
            return best_path(log_posteriors, blank)
        return prefix_search(log_posteriors, blank, self.settings.beam, self._words)

    def text(self, pieces: Iterable[Features]) -> str:
        decode = self.assets.tokenizer.decode
        return joined_pieces(decode(self.symbols(piece)) for piece in pieces)

    @cached_property
    def _words(self) -> WordScorer | None:
        if not (language_model := self.assets.language_model):
            return None
        spellings = [with_words_apart(text) for text in self.assets.spellings]
        return WordScorer(language_model.vocabulary, spellings, *self.settings.weight_and_bonus)


@dataclass(frozen=True)
class WordTimer:
    assets: CTCAssets
    step_seconds: float

    def recognised(
        self, log_posteriors: Features, symbols: Sequence[int], start: float
    ) -> list[Word]:
        """Time the words that the symbols spell, in a piece that begins at `start`."""
        if not symbols:
            return []
        places = [(x[0], *x.span()) for x in WORD.finditer(self._spelled(symbols))]
        steps = align(log_posteriors, symbols, self.assets.blank_id)
        return self._timed(log_posteriors, symbols, steps, places, start)

    def known(
        self, log_posteriors: Features, text: str, normalise: bool, start: float
    ) -> list[Word]:
        """Time a transcript's words, as written. Events and punctuation are passed over."""
        assets = self.assets
        rules = assets.normalisation
        speech = rules.speech_in(text).text if normalise else text
        symbols: list[int] = []
        is_in_word: list[bool] = []
        places: list[tuple[str, int, int]] = []
        unspellable = set()
        length = 0
        for word in WORD.finditer(text):
            kept = speech[word.start() : word.end()]
            if spoken := rules.spelled(kept) if normalise else kept:
                follows_space = text[word.start() - 1 : word.start()].isspace()
                own = assets.encode_word(spoken, not symbols, follows_space)
                letters = "".join(filter(str.isalnum, spoken)) or spoken
                if 2 * own.count(assets.tokenizer.unknown_id) > len(letters):
                    unspellable.add(len(places))
                spelled = self._spelled(own)
                length += len(spelled)
                places.append((word[0], length - len(spelled.lstrip()), length))
                symbols += own
                is_in_word += [False, *(bool(assets.spellings[x].strip()) for x in own[:-1])]
        if steps_needed(symbols) > len(log_posteriors):
            raise InputError("it is too short for its transcript")
        if not symbols:
            return []
        steps = align_words(
            log_posteriors, symbols, is_in_word[1:], assets.blank_id, assets.tokenizer.unknown_id
        )
        return _marked(self._timed(log_posteriors, symbols, steps, places, start), unspellable)

    def _spelled(self, symbols: Sequence[int]) -> str:
        return "".join(self.assets.spellings[symbol] for symbol in symbols)

    def _timed(
        self,
        log_posteriors: Features,
        symbols: Sequence[int],
        steps: tuple[Indices, Indices],
        places: Iterable[tuple[str, int, int]],
        start: float,
    ) -> list[Word]:
        """`places` gives each word with its range in what the symbols spell.

        The characters of a symbol share its steps evenly.
        """
        firsts, ends = steps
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


def _marked(words: list[Word], unspellable: set[int]) -> list[Word]:
    """Mark the words that were not heard, and those among many such, which match by chance."""
    heard = [word.confidence >= _LEAST_CONFIDENCE for word in words]
    marked = []
    for place, word in enumerate(words):
        nearby = range(max(place - _NEIGHBOURS, 0), min(place + _NEIGHBOURS + 1, len(words)))
        votes = [heard[x] for x in nearby if x not in unspellable]
        is_aligned = place not in unspellable and heard[place] and 2 * sum(votes) >= len(votes)
        marked.append(word if is_aligned else replace(word, confidence=0.0, aligned=False))
    return marked
