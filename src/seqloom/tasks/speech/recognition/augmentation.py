"""Making a clean utterance sound like one that a user would record.

It acts on the filterbanks' power, in which sounds add, so it costs little beside the model.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from seqloom.tasks.speech.features import Features
from seqloom.tasks.speech.recognition.filterbanks import (
    FRAMES_A_SECOND,
    NATS_A_DECIBEL,
    sustained_level,
)
from seqloom.tasks.speech.recognition.front_ends import FrontEnd
from seqloom.tasks.speech.recognition.settings import AugmentSettings

Augment = Callable[[Features, int, Generator], tuple[Features, bool]]
"""Varies an utterance, and leaves at least that many frames. It says if the words remain."""

_NOISE_SECONDS = 10
_NOISE_DECIBELS = (-45, -10)  # from the utterance's level
_BURST_DECIBELS = (-10, 25)
_REVERBERATION_SECONDS = (0.1, 0.8)  # until it has fallen by 60 dB
_REVERBERATION_DECIBELS = (-15, 3)  # from the direct sound
_MOST_SILENCE = FRAMES_A_SECOND // 2  # at each end
_WORDLESS_SHARE = 0.05  # of the utterances that get silence
_LEAST_POWER = 1e-12


class Augmenter:
    """Varies filterbanks."""

    def __init__(
        self, settings: AugmentSettings, front_end: FrontEnd, mean: Sequence[float] = ()
    ) -> None:
        """With a `mean` of prepared frames to fill the masks with, it prepares what it returns.

        Without one, an utterance keeps its loudness, and its own mean fills them.
        """
        self._settings = settings
        self._front_end = front_end
        self._mean = np.array(mean, np.float32)
        count = _NOISE_SECONDS * front_end.rate
        samples = np.random.default_rng(0).standard_normal(count, np.float32)
        self._white_noise = np.exp(np.concatenate([*front_end.frames([samples])]))

    def __call__(self, frames: Features, fewest: int, random: Generator) -> tuple[Features, bool]:
        settings = self._settings
        features, has_words = frames, True
        if settings.speed:
            features = _at_other_speed(features, settings.speed, fewest, random)
        if settings.changes_the_sound:
            features, has_words = self._recorded_anew(features, random)
        if len(self._mean):
            features, filling = self._front_end.prepared(features), self._mean
        else:
            features = features + (sustained_level(frames) - sustained_level(features))
            filling = features.mean(0)
        if settings.gain:
            features += _curve(features.shape[1], settings.gain, random)

        masked = np.zeros(features.shape, dtype=bool)
        _mask_stretches(masked.T, settings.bands, settings.band_share, random)
        _mask_stretches(masked, settings.gaps, settings.gap_share, random)
        return np.where(masked, filling, features), has_words

    def _recorded_anew(self, features: Features, random: Generator) -> tuple[Features, bool]:
        settings = self._settings
        power = np.exp(features - sustained_level(features))  # (frames, bins)
        has_words = True
        if random.random() < settings.silence:
            has_words = random.random() > _WORDLESS_SHARE
            power = _amid_silence(power, random) if has_words else self._noise(len(power), random)
        if random.random() < settings.reverberation:
            power = _reverberated(power, random)
        if random.random() < settings.noise:
            power += self._noise(len(power), random) * _ratio(_NOISE_DECIBELS, random)
        if random.random() < settings.bursts:
            for start in random.integers(len(power), size=random.integers(1, 4)):
                burst = power[start : start + random.integers(2, 6)]
                burst += self._noise(len(burst), random) * _ratio(_BURST_DECIBELS, random)
        if random.random() < settings.bandwidth:
            power *= _passband(power.shape[1], random)
        return np.log(power + _LEAST_POWER), has_words

    def _noise(self, frames: int, random: Generator) -> Features:
        """Draw noise with a mean power of 1, of any colour from brown to blue, which may waver."""
        white = self._white_noise
        noise = white[(random.integers(len(white)) + np.arange(frames)) % len(white)]
        bins = noise.shape[1]
        tilt = np.linspace(0, random.uniform(-45, 10) * NATS_A_DECIBEL, bins, dtype=np.float32)
        wavering = _curve(frames, random.choice([0, 10]), random, knots=frames // 30 + 2)
        noise *= np.exp(tilt + _curve(bins, 8, random) + wavering[:, None])
        return noise / noise.sum(1).mean()


def augmented_samples(
    settings: AugmentSettings, front_end: FrontEnd, frames: Features, fewest: int, random: Generator
) -> tuple[Features, bool]:
    """Vary frames of samples in the two ways that need no spectrum, and prepare them."""
    count = max(round(len(frames) / (1 + random.uniform(-settings.speed, settings.speed))), fewest)
    places = np.linspace(0, frames.size - 1, count * frames.shape[1])
    varied = front_end.prepared(_interpolated(frames.reshape(-1, 1), places).reshape(count, -1))
    masked = np.zeros((count, 1), dtype=bool)
    _mask_stretches(masked, settings.gaps, settings.gap_share, random)
    return varied * ~masked, True


def _at_other_speed(features: Features, most: float, fewest: int, random: Generator) -> Features:
    """Stretch time and frequency, each by its own factor, as between speakers."""
    tempo, pitch = 1 + random.uniform(-most, most, 2)
    frames, bins = features.shape
    times = np.linspace(0, frames - 1, max(round(frames / tempo), fewest, 1))
    # The mel scale is nearly logarithmic, so a factor moves the upper bins alike.
    shifts = math.log(pitch) * bins / 3 * (1 - np.exp(-4 * np.arange(bins) / bins))
    return _interpolated(_interpolated(features, times).T, np.arange(bins) + shifts).T


def _interpolated(rows: Features, places: NDArray[np.floating]) -> Features:
    places = places.clip(0, len(rows) - 1)
    below, above = rows[np.floor(places).astype(int)], rows[np.ceil(places).astype(int)]
    return below + (above - below) * (places % 1).astype(np.float32)[:, None]


def _amid_silence(power: Features, random: Generator) -> Features:
    """Add to each end some of the utterance's own quietest frames, or nothing but zeros."""
    quiet = power[np.argsort(power.sum(1))[: len(power) // 20 + 1]] * random.integers(2)
    before, after = (
        quiet[random.integers(len(quiet), size=random.integers(_MOST_SILENCE))] for _ in range(2)
    )
    return np.concatenate([before, power, after], dtype=np.float32)


def _reverberated(power: Features, random: Generator) -> Features:
    """Add a tail that dies away exponentially."""
    frames = random.uniform(*_REVERBERATION_SECONDS) * FRAMES_A_SECOND
    decay = math.exp(-60 * NATS_A_DECIBEL / frames)
    tail = np.zeros_like(power)
    tail[1:] = power[:-1] * (1 - decay)
    for reach in 1, 2, 4, 8, 16, 32:  # each pass doubles the frames that the tail remembers
        tail[reach:] += decay**reach * tail[:-reach]
    return power + tail * _ratio(_REVERBERATION_DECIBELS, random)


def _passband(bins: int, random: Generator) -> Features:
    """Draw a filter that cuts off the top steeply, and perhaps the bottom, as a telephone does."""
    places = np.linspace(0, 1, bins, dtype=np.float32)
    below = np.maximum(random.uniform(-0.15, 0.15) - places, 0)
    above = np.maximum(places - random.uniform(0.6, 1), 0)
    return np.exp(-40 * below - random.uniform(40, 400) * above)


def _ratio(decibels: tuple[float, float], random: Generator) -> float:
    """Draw a ratio of powers from a range of decibels."""
    return math.exp(random.uniform(*decibels) * NATS_A_DECIBEL)


def _curve(length: int, decibels: float, random: Generator, knots: int = 4) -> Features:
    """Draw a smooth curve of log-gains, within that many decibels of 0."""
    gains = random.uniform(-decibels, decibels, knots) * NATS_A_DECIBEL
    return np.interp(np.linspace(0, knots - 1, length), np.arange(knots), gains).astype(np.float32)


def _mask_stretches(masked: NDArray[np.bool_], count: int, share: float, random: Generator) -> None:
    """Set `count` random stretches of rows, each at most that share of them all."""
    for size in random.integers(int(len(masked) * share) + 1, size=count):
        start = random.integers(len(masked) - size + 1)
        masked[start : start + size] = True
