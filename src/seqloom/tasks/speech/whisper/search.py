"""From frames of any length to Whisper's text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from seqloom.data.layout import Floats, Ids, Indices
from seqloom.errors import InputError, log
from seqloom.formats.audio.samples import Clip
from seqloom.formats.audio.transcripts import Word
from seqloom.formats.audio.words import joined_pieces
from seqloom.formats.languages import is_language
from seqloom.nn.transformer import CachedDecoder
from seqloom.parallel.lanes import Lanes
from seqloom.search.beam import beam_search
from seqloom.search.loops import WithoutLoops, cut_loop
from seqloom.tasks.loaded import map_batched
from seqloom.tasks.speech.features import Features
from seqloom.tasks.speech.recognition.filterbanks import FRAMES_A_SECOND
from seqloom.tasks.speech.recognition.front_ends import WhisperFilterbanks
from seqloom.tasks.speech.recognition.loaded import Listener, T
from seqloom.tasks.speech.recognition.pieces import cut_at_pauses, map_pieces
from seqloom.tasks.speech.whisper.assets import WhisperAssets
from seqloom.tasks.speech.whisper.corpus import MARKERS, padded
from seqloom.tasks.speech.whisper.model import Sounds, Whisper
from seqloom.tasks.speech.whisper.settings import STEP_FRAMES, WhisperSettings
from seqloom.tasks.speech.whisper.timing import reread, words_of

_MOST_NUMBERS = 100_000_000
"""Of the keys and values that the decoder holds of a batch's sound."""
_NO_SPEECH = math.log(0.6)
_SHORTEST_TO_CUT = 3 * FRAMES_A_SECOND


@dataclass(frozen=True)
class Piece:
    frames: Features
    first: int
    """The number of its first frame in the recording."""
    language: str
    padding: int
    """The frames that it is padded to, or 0."""

    def __len__(self) -> int:
        return self.padding or len(self.frames)

    @property
    def steps(self) -> int:
        return -(-len(self.frames) // STEP_FRAMES)


class Heard(NamedTuple):
    text: str
    words: list[Word]


class WhisperListener(Listener[Heard]):
    def __init__(
        self,
        model: Whisper,
        assets: WhisperAssets,
        settings: WhisperSettings,
        has_times: bool = True,
    ) -> None:
        self.front_end = WhisperFilterbanks(settings.features.bins)
        self._model = model
        self._tokenizer = tokenizer = assets.tokenizer
        self._generation = generation = assets.generation
        self._settings = settings
        self._language = assets.language(wanted := settings.data.language)
        if wanted and generation.is_multilingual and not self._language:
            raise InputError(
                f"data.language={wanted}: Whisper lacks it until it is tuned; leave it out, or "
                f"choose one of {', '.join(sorted(tokenizer.languages))}"
            )
        if wanted and not generation.is_multilingual and not is_language(wanted, "en"):
            log.warning(
                "data.language=%s has no effect, as this model has no codes of languages", wanted
            )
        self._window = settings.model.window
        self._banned = [*assets.suppressed, *range(tokenizer.end + 1, generation.tokens)]
        self._alignment_heads = assets.alignment_heads(settings.model) if has_times else []

    def hear(
        self, recordings: Iterable[tuple[T, Iterable[Features]]], lanes: Lanes
    ) -> Iterator[tuple[T, Iterator[Heard]]]:
        pieces = ((label, self._pieces(blocks)) for label, blocks in recordings)
        return map_pieces(partial(self._hear_group, lanes), pieces)

    def transcript(self, clip: Clip, pieces: Iterator[Heard]) -> Heard:
        text, words = _joined(pieces)
        return Heard(
            text,
            [
                replace(x, start=round(clip.start + x.start, 3), end=round(clip.start + x.end, 3))
                for x in words
            ],
        )

    def texts(self, utterances: Iterable[Features], lanes: Lanes) -> list[str]:
        heard = self.hear(((None, [frames]) for frames in utterances), lanes)
        return [_joined(pieces).text for _, pieces in heard]

    def detect_language(self, pieces: Sequence[Features]) -> str:
        """Return the code that is likeliest for all of them, or nothing for an English model."""
        if not self._generation.is_multilingual:
            return ""
        windows = (Piece(frames, 0, "", self._window) for frames in pieces)
        return self._likeliest_language(sum(self._begin([x])[1][0] for x in windows))

    def _pieces(self, blocks: Iterable[Features]) -> Iterator[Piece]:
        """A tuned model needs no padding for what is like an utterance: short, and not cut out.

        The first piece with speech settles a long recording's language.
        """
        most = round(self._settings.decode.window * FRAMES_A_SECOND)
        pieces = cut_at_pauses(blocks, most, STEP_FRAMES)
        head = list(islice(pieces, 2))
        language, first = self._language, 0
        for frames in chain(head, pieces):
            if len(head) > 1 and not language and not self.front_end.is_wordless(frames):
                language = self.detect_language([frames])
            is_utterance = len(head) == 1 and 2 * len(frames) <= self._window
            padding = 0 if is_utterance and self._model.front.is_tuned else self._window
            yield Piece(frames, first, language, padding)
            first += len(frames)

    def _hear_group(self, lanes: Lanes, pieces: list[Piece]) -> list[Heard]:
        shape = self._settings.model
        lengths = [*map(len, pieces)]
        most_frames = STEP_FRAMES * _MOST_NUMBERS // (2 * shape.decoder_layers * shape.width)

        def run(items: Indices) -> list[Heard]:
            return self._hear_batch([pieces[item] for item in items])

        return map_batched(run, lengths, self._settings.batch.eval_size, lanes, most_frames)

    def _hear_batch(self, pieces: list[Piece]) -> list[Heard]:
        are_wordless = [self.front_end.is_wordless(piece.frames) for piece in pieces]
        spoken = [x for x, is_wordless in zip(pieces, are_wordless, strict=True) if not is_wordless]
        found = iter(self._search(spoken) if spoken else ())
        return [Heard("", []) if is_wordless else next(found) for is_wordless in are_wordless]

    def _begin(self, pieces: Sequence[Piece]) -> tuple[CachedDecoder, Floats]:
        """Read the start marker. The log-probabilities after it tell of language and of silence."""
        sounds = Sounds.of([self.front_end.prepared(padded(x.frames, x.padding)) for x in pieces])
        decoder = self._model.start_decoding(sounds)
        rows = np.arange(len(pieces))
        states = decoder(np.full(len(rows), self._tokenizer.start), rows, rows)
        return decoder, self._model.output(states).log_softmax(1).cpu().numpy()

    def _likeliest_language(self, log_probabilities: Any) -> str:
        languages = self._tokenizer.languages if self._generation.is_multilingual else {}
        return max(languages, key=lambda code: log_probabilities[languages[code]], default="")

    def _search(self, pieces: list[Piece]) -> list[Heard]:
        tokenizer = self._tokenizer
        decoder, openings = self._begin(pieces)
        detected = map(self._likeliest_language, openings)
        codes = (piece.language or code for piece, code in zip(pieces, detected, strict=True))
        prefixes = np.array([[*tokenizer.prefix(code), tokenizer.no_times] for code in codes])
        rows = np.arange(len(pieces))
        for tokens in prefixes.T[1:-1]:
            decoder(tokens, rows, rows)

        def step(tokens: Ids, parents: Indices, owners: Indices) -> Tensor:
            """Search begins each hypothesis with an end marker, which stands for the prefix."""
            tokens = np.where(tokens == tokenizer.end, tokenizer.no_times, tokens)
            return decoder(tokens, parents, owners)

        limits = np.minimum([x.steps for x in pieces], self._settings.model.context - MARKERS)
        constraints = WithoutLoops(tokenizer.end, limits, self._banned)
        beam = self._settings.decode.beam
        found = beam_search(step, self._model.output, constraints, beam, alpha=1, k=0)
        texts = []
        unfinished = set(constraints.looping)
        for row, (best, *_) in enumerate(found):
            if len(best.ids) == limits[row]:
                unfinished.add(row)
            # The score is the mean log-probability of a token.
            is_silent = openings[row, tokenizer.no_speech] > max(_NO_SPEECH, best.score)
            ids = cut_loop(best.ids) if row in constraints.looping else best.ids
            texts.append([] if is_silent else ids)
        words = self._timed(decoder, pieces, prefixes, texts)
        return [
            self._hear_in_parts(piece)
            if ids and row in unfinished and len(piece.frames) >= _SHORTEST_TO_CUT
            else Heard(tokenizer.text.decode(ids), words[row])
            for row, (piece, ids) in enumerate(zip(pieces, texts, strict=True))
        ]

    def _hear_in_parts(self, piece: Piece) -> Heard:
        """What follows a loop, or the most tokens that there is room for, would be lost."""
        parts, first = [], piece.first
        for frames in cut_at_pauses([piece.frames], 3 * len(piece.frames) // 4, STEP_FRAMES):
            parts.append(replace(piece, frames=frames, first=first))
            first += len(frames)
        return _joined(self._hear_batch(parts))

    def _timed(
        self, decoder: CachedDecoder, pieces: list[Piece], prefixes: Ids, texts: list[list[int]]
    ) -> list[list[Word]]:
        if not (self._alignment_heads and any(texts)):
            return [[] for _ in pieces]
        spelled = self._tokenizer.text.pieces
        readings = reread(self._model, decoder, prefixes, texts, self._alignment_heads)
        return [
            words_of([spelled[x] for x in ids], attention[:, : piece.steps], scores, piece.first)
            for piece, ids, (attention, scores) in zip(pieces, texts, readings, strict=True)
        ]


def _joined(pieces: Iterable[Heard]) -> Heard:
    parts = list(pieces)
    return Heard(joined_pieces(x.text for x in parts), [word for x in parts for word in x.words])
