"""From frames of any length to log-posteriors, and from those to symbols and timed words."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from seqloom.data.layout import Indices
from seqloom.errors import InputError
from seqloom.formats.audio.transcripts import Word
from seqloom.formats.audio.words import WORD, joined_pieces, with_words_apart
from seqloom.parallel.lanes import Lanes
from seqloom.search.ctc import align, align_words, best_path, prefix_search, steps_needed
from seqloom.search.spelling import WordScorer
from seqloom.tasks.speech.ctc.assets import CTCAssets, front_end_of
from seqloom.tasks.speech.ctc.convolutional import ConvolutionalModel
from seqloom.tasks.speech.ctc.settings import CTCDecodeSettings, CTCSettings
from seqloom.tasks.speech.ctc.wav2vec import Wav2Vec2
from seqloom.tasks.speech.features import Features
from seqloom.tasks.speech.model import SpeechModel, log_posteriors
from seqloom.tasks.speech.recognition.filterbanks import FRAMES_A_SECOND, stack_frames
from seqloom.tasks.speech.recognition.orthography import normalisation_for
from seqloom.tasks.speech.recognition.pieces import cut_at_pauses, map_pieces
from seqloom.tasks.speech.recognition.timing import Written, timed_words

T = TypeVar("T")

CTCModel = ConvolutionalModel | SpeechModel | Wav2Vec2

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
    """Turn each recording's blocks of frames into the log-posteriors of its pieces."""
    stack = settings.model.stack
    most = round(settings.decode.window * FRAMES_A_SECOND)
    front_end = front_end_of(settings, assets)

    def run(pieces: list[Features]) -> list[Features]:
        inputs = [stack_frames(front_end.prepared(piece), stack) for piece in pieces]
        outputs = log_posteriors(model, inputs, settings.batch.eval_size, lanes)
        for piece, output in zip(pieces, outputs, strict=True):
            if front_end.is_wordless(piece):
                output[:] = _HARDLY_EVER
                output[:, assets.blank_id] = 0
        return outputs

    cut = partial(cut_at_pauses, most=most, stack=stack, spectrum=front_end.spectrum)
    return map_pieces(run, ((label, cut(blocks)) for label, blocks in recordings))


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
        rules = assets.normalisation or normalisation_for([text])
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
        peaks = [log_posteriors[a:b, x].max() for a, b, x in zip(*steps, symbols, strict=True)]
        written = Written([self.assets.spellings[x] for x in symbols], *steps, np.array(peaks))
        return timed_words(written, places, start, self.step_seconds)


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
