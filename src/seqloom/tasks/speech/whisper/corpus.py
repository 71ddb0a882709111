"""Batches of utterances for Whisper, each at its own length. In training some are joined.

A model that hears only single sentences learns to stop after one. *Windows*, which are padded to 30
seconds, keep it fit for long recordings and for other programs. Those pad every recording, and go
through a long one by the times that the model writes, with the text so far as a prompt.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from seqloom.data.layout import Indices, Lengths, RowMajor, Rows, offsets_of
from seqloom.data.plans import ITEM
from seqloom.tasks.speech.features import Features
from seqloom.tasks.speech.recognition.augmentation import Augment
from seqloom.tasks.speech.recognition.corpus import EncodedCorpus, Transcripts
from seqloom.tasks.speech.recognition.filterbanks import (
    NATS_A_DECIBEL,
    SILENCE,
    log_power,
    sustained_level,
)
from seqloom.tasks.speech.whisper.assets import WhisperAssets
from seqloom.tasks.speech.whisper.model import Sounds, WhisperBatch
from seqloom.tasks.speech.whisper.settings import STEP_FRAMES, WhisperSettings

MARKERS = 6
"""The most that go with one transcript."""

_UNSCORED = -1
_JOINED_SPANS = 0.2, 0.5  # of a window
_LONE_SHARE = 0.2  # of the windows
_TIMED_SHARE = 0.5  # of what is joined or padded
_PROMPTED_SHARE = 0.7  # of what is timed
_MOST_JOINED = 60
_AUDIBLE = 25 * NATS_A_DECIBEL


class _Utterance(NamedTuple):
    frames: Features
    tokens: list[int]


class _Example(NamedTuple):
    frames: Features
    inputs: list[int]
    targets: list[int]


def padded(frames: Features, count: int = 0) -> Features:
    """Add silence up to that many frames, or else to a whole number of steps."""
    missing = count - len(frames) if count else len(frames) % STEP_FRAMES
    return np.pad(frames, ((0, missing), (0, 0)), constant_values=SILENCE)


class WhisperTranscripts(Transcripts):
    def __init__(
        self,
        encoded: EncodedCorpus,
        items: Indices,
        settings: WhisperSettings,
        augment: Augment | None,
        assets: WhisperAssets,
        language: str,
    ) -> None:
        super().__init__(encoded, items, settings, augment)
        self._tokenizer = assets.tokenizer
        self._prefix = assets.tokenizer.prefix(language)
        self._window = settings.model.window
        self._context = settings.model.context
        self._has_times = assets.tokenizer.time(settings.model.positions) < assets.generation.tokens
        self._shares = (settings.augment.windows, settings.augment.joined) if augment else (0, 0)
        self._spans = lru_cache(2)(self._draw_spans)

    def lengths(self, epoch: int) -> Lengths:
        """What is joined counts as half a batch at most, so that two lanes each have some."""
        counted = np.minimum(self._spans(epoch), (self.batch.tokens or 2 * self._window) // 2)
        return np.maximum(counted, self.example_lengths())[:, None]

    def collate(self, rows: Rows, epoch: int) -> WhisperBatch:
        examples = [self._example(place, epoch) for place in rows[:, ITEM]]
        sounds = Sounds.of([self.corpus.front_end.prepared(x.frames) for x in examples])
        inputs = np.concatenate([x.inputs for x in examples])
        targets = np.concatenate([x.targets for x in examples])
        scored = np.flatnonzero(targets != _UNSCORED)
        frames = int(self.example_lengths()[rows[:, ITEM]].sum())
        return WhisperBatch(
            {"tokens": frames, "examples": len(rows), "targets": len(scored)},
            len(inputs) + len(sounds.layout.rows),
            sounds,
            inputs,
            RowMajor([len(x.inputs) for x in examples]),
            scored,
            targets[scored],
        )

    def _draw_spans(self, epoch: int) -> Lengths:
        """Give each utterance the frames that it is joined or padded to, or else 0."""
        random = np.random.default_rng([self.seed or 0, epoch, 3])
        own = self.example_lengths()
        spans = (random.uniform(*_JOINED_SPANS, len(own)) * self._window).astype(np.int64)
        windows, joined = (share * own / self._window for share in self._shares)
        draws = random.random(len(own))
        is_joined = draws < windows + joined / np.mean(_JOINED_SPANS)
        return np.where(draws < windows, self._window, np.maximum(spans, own) * is_joined)

    def _example(self, place: int, epoch: int) -> _Example:
        item = self.items[place]
        frames = self.corpus.stored.features[item]
        if self.encoded.is_too_long[item] or self.encoded.is_too_short[item]:
            return _Example(padded(frames[:1]), [self._tokenizer.start], [_UNSCORED])
        if not self._augment:
            return self._untimed(padded(frames), self.encoded.targets[item])
        random = np.random.default_rng([self.seed or 0, epoch, item, 1])
        first = self._varied(item, random)
        if span := int(self._spans(epoch)[place]):
            return self._joined(first, max(span, len(first.frames)), random)
        return self._untimed(padded(first.frames), first.tokens)

    def _varied(self, item: int, random: Generator) -> _Utterance:
        """Sound is never cut off its transcript: if it has grown too long, it stays as it was."""
        assert self._augment is not None
        original = _Utterance(self.corpus.stored.features[item], self.encoded.targets[item])
        frames, has_words = self._augment(original.frames, 1, random)
        return (
            _Utterance(frames, original.tokens * has_words)
            if len(frames) <= self._window
            else original
        )

    def _joined(self, first: _Utterance, span: int, random: Generator) -> _Example:
        """With times, the utterance that the span's end cuts has only its start written."""
        is_window = span == self._window
        whole, cut = [first], None
        count = 0 if is_window and random.random() < _LONE_SHARE else _MOST_JOINED
        for other in (self._varied(item, random) for item in random.choice(self.items, count)):
            if sum(len(x.tokens) + 2 for x in (*whole, other)) > self._context - MARKERS:
                break
            if sum(len(x.frames) for x in (*whole, other)) > span:
                cut = other
                break
            whole.append(other)
        tokens = [token for x in whole for token in x.tokens]
        is_timed = self._has_times and tokens and random.random() < _TIMED_SHARE
        heard = [*whole, cut] if cut and is_timed else whole
        frames = padded(np.concatenate([x.frames for x in heard])[:span], span * is_window)
        if not is_timed:
            return self._untimed(frames, tokens)
        *segments, last = self._segments(heard)
        if cut:
            last = last[:1] if last and last[0] < self._tokenizer.time(span // STEP_FRAMES) else []
        text = [token for segment in (*segments, last) for token in segment]
        room = min(self._context - MARKERS - len(text), self._context // 2 - 1)
        has_prompt = room > 0 and random.random() < _PROMPTED_SHARE
        return self._example_of(frames, self._prompt(room, random) if has_prompt else [], [], text)

    def _segments(self, utterances: list[_Utterance]) -> Iterator[list[int]]:
        """Put each one's text between the times at which it is first and last audible."""
        start = 0
        for frames, tokens in utterances:
            audible = start + np.flatnonzero(log_power(frames) > sustained_level(frames) - _AUDIBLE)
            steps = np.minimum(audible[[0, -1]] + 1, self._window) // STEP_FRAMES
            first, last = (self._tokenizer.time(int(step)) for step in steps)
            yield [first, *tokens, last] if tokens else []
            start += len(frames)

    def _prompt(self, room: int, random: Generator) -> list[int]:
        """Make up the timed text of one or two windows before, and keep its end."""
        items = random.choice(self.items, _MOST_JOINED)
        times = offsets_of(self.corpus.stored.features.lengths[items])
        count = max(int(np.searchsorted(times, self._window * random.uniform(0.5, 2))) - 1, 1)
        marks = [self._tokenizer.time(x) for x in (times % self._window // STEP_FRAMES).tolist()]
        segments = ([marks[n], *self.encoded.targets[items[n]], marks[n + 1]] for n in range(count))
        return [self._tokenizer.previous, *[x for segment in segments for x in segment][-room:]]

    def _untimed(self, frames: Features, tokens: list[int]) -> _Example:
        """Other programs never let such a text begin with a space that is a token by itself."""
        text = tokens[1:] if tokens[:1] == [self._tokenizer.space] else tokens
        return self._example_of(frames, [], [self._tokenizer.no_times], text)

    def _example_of(
        self, frames: Features, prompt: list[int], mode: list[int], text: list[int]
    ) -> _Example:
        """Training also teaches what follows the start: the language, or that nobody speaks."""
        inputs = [*prompt, *self._prefix, *mode, *text]
        targets = [_UNSCORED] * (len(inputs) - len(text) - 1) + [*text, self._tokenizer.end]
        if self._augment:
            targets[len(prompt)] = inputs[len(prompt) + 1] if text else self._tokenizer.no_speech
        return _Example(frames, inputs, targets)
