"""What a model hears of a recording. Each front end makes a *frame* of every 10 ms."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seqloom.errors import InputError
from seqloom.formats.audio.samples import Waveform
from seqloom.tasks.speech.features import Features
from seqloom.tasks.speech.recognition.filterbanks import (
    FRAME_SAMPLES,
    FRAMES_A_SECOND,
    NATS_A_DECIBEL,
    RATE,
    filterbanks,
    levelled,
    log_power,
    whisper_filterbanks,
)
from seqloom.tasks.speech.recognition.settings import Level

_SMOOTHED_FRAMES = 9
_LOUD = 25 * NATS_A_DECIBEL
_DEPTH = 50 * NATS_A_DECIBEL
_USUAL_SHARE = 0.8  # the rest of the quiet stretches may be the edges of a tone
_LEAST_CHANGE = 2.8 * NATS_A_DECIBEL


class FrontEnd(ABC):
    rate: int

    @property
    @abstractmethod
    def key(self) -> list[Any]:
        """All that decides its frames, for the cache."""

    @abstractmethod
    def frames(self, blocks: Iterable[Waveform]) -> Iterator[Features]:
        """Yield frames as the samples come in, and at least one. These are what is stored."""

    @abstractmethod
    def prepared(self, frames: Features) -> Features:
        """Turn the frames of an utterance into what the model reads."""

    def spectrum(self, frames: Features) -> Features:
        """Return the frames' log mel filterbanks."""
        return frames

    def for_corpus(self, commonest_rate: Callable[[], int]) -> Self:
        """Settle what was left to the training data."""
        return self

    def is_wordless(self, frames: Features) -> bool:
        """Tell silence, noise and tones, in which a published model would make words up."""
        if len(frames) < FRAMES_A_SECOND:  # one vowel may be all of it
            return not np.ptp(frames)
        return _change_of_timbre(self.spectrum(frames)) < _LEAST_CHANGE


@dataclass(frozen=True)
class KaldiFilterbanks(FrontEnd):
    """A `rate` of 0 becomes the corpus's, but at most `max_rate` if the bins have room at that."""

    rate: int
    max_rate: int
    bins: int
    level: Level

    @property
    def key(self) -> list[Any]:
        return [self.rate, self.bins]

    def frames(self, blocks: Iterable[Waveform]) -> Iterator[Features]:
        return filterbanks(blocks, self.rate, self.bins)

    def prepared(self, frames: Features) -> Features:
        return levelled(frames, self.level)

    def for_corpus(self, commonest_rate: Callable[[], int]) -> Self:
        if self.rate:
            return self
        rate = commonest_rate()
        capped = replace(self, rate=min(rate, self.max_rate))
        try:
            next(capped.frames([]))
        except InputError:
            return replace(self, rate=rate)
        return capped

    def is_wordless(self, frames: Features) -> bool:
        """Its model learns what noise is. But digital silence has no level to be measured from."""
        return not np.ptp(frames)


@dataclass(frozen=True)
class WhisperFilterbanks(FrontEnd):
    bins: int
    rate: int = RATE

    @property
    def key(self) -> list[Any]:
        return ["whisper", self.bins]

    def frames(self, blocks: Iterable[Waveform]) -> Iterator[Features]:
        return whisper_filterbanks(blocks, self.bins)

    def prepared(self, frames: Features) -> Features:
        """Keep the 80 dB below the loudest, on a scale of 40 dB to the unit."""
        bels = frames / math.log(10)
        return np.maximum(bels, bels.max() - 8) / 4 + 1


@dataclass(frozen=True)
class RawSamples(FrontEnd):
    """A frame is its own samples."""

    rate: int = RATE

    @property
    def key(self) -> list[Any]:
        return ["samples"]

    def frames(self, blocks: Iterable[Waveform]) -> Iterator[Features]:
        waiting = np.zeros(0, np.float32)
        for block in blocks:
            waiting = np.concatenate([waiting, block])
            whole = max(len(waiting) - 1, 0) // FRAME_SAMPLES * FRAME_SAMPLES
            yield waiting[:whole].reshape(-1, FRAME_SAMPLES)
            waiting = waiting[whole:]
        yield np.pad(waiting, (0, FRAME_SAMPLES - len(waiting)))[None]

    def prepared(self, frames: Features) -> Features:
        return (frames - frames.mean()) / max(frames.std(), 1)

    def spectrum(self, frames: Features) -> Features:
        return np.concatenate([*whisper_filterbanks([frames.ravel()], 80)])


def _change_of_timbre(spectrum: Features) -> float:
    """Find how far the spectrum's shape gets from its usual one, in nats.

    In speech it changes with every sound. Noise and tones change only in loudness. The loud
    stretches and the others are each held to their own shape, so that a beep hides no quiet voice.
    """
    above_rumble = spectrum[:, spectrum.shape[1] // 20 :]
    windows = sliding_window_view(above_rumble, _SMOOTHED_FRAMES, axis=0)[:: _SMOOTHED_FRAMES // 2]
    smooth = np.sort(windows)[:, :, _SMOOTHED_FRAMES // 2]
    loudness = log_power(smooth)
    shapes = np.maximum(smooth - loudness[:, None], -_DEPTH)
    is_loud = loudness > loudness.max() - _LOUD
    classes = filter(len, [shapes[is_loud], shapes[~is_loud]])
    changes = [np.abs(own - np.median(own, axis=0)).mean(1) for own in classes]
    return float(max(changes[0].max(), np.quantile(changes[-1], _USUAL_SHARE)))
