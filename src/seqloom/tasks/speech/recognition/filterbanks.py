"""Log mel filterbanks, as Kaldi and as Whisper make them, and levelling and stacking them."""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seqloom.errors import InputError, import_extra
from seqloom.formats.audio.samples import FULL_SCALE, Waveform
from seqloom.tasks.speech.features import Features
from seqloom.tasks.speech.recognition.settings import Level

FRAMES_A_SECOND = 100
NATS_A_DECIBEL = math.log(10) / 10

SUSTAINED_FRAMES = 15
FLOOR = -14.0  # nats of power, which is 61 dB below the level
CEILING = 1.0

RATE = 16_000
"""That of the published models."""
FRAME_SAMPLES = RATE // FRAMES_A_SECOND
_WHISPER_WINDOW = 400
_LEAST_POWER = 1e-10
SILENCE = math.log(_LEAST_POWER)


def filterbanks(blocks: Iterable[Waveform], rate: int, bins: int) -> Iterator[Features]:
    """Yield (frames, bins) as the samples come in, as Kaldi's `compute-fbank-feats` without dither.

    A clip shorter than a frame is padded to one.
    """
    fbank = import_extra("kaldi_native_fbank", "speech")
    options = fbank.FbankOptions()
    options.frame_opts.samp_freq = rate
    options.frame_opts.dither = 0
    options.mel_opts.num_bins = bins
    try:
        bank = fbank.OnlineFbank(options)
    except ValueError as error:
        raise InputError(
            f"features.bins={bins} is too many at {rate:,} Hz, since the lowest would be empty; "
            "lower it, or raise features.sample_rate"
        ) from error
    missing = math.ceil(rate * options.frame_opts.frame_length_ms / 1000)

    def frames_with(samples: Waveform) -> Features:
        first = bank.num_frames_ready
        bank.accept_waveform(rate, samples.tolist())
        frames = np.array([*map(bank.get_frame, range(first, bank.num_frames_ready))], np.float32)
        bank.pop(len(frames))
        return frames.reshape(-1, bins)

    for samples in blocks:
        missing -= len(samples)
        yield frames_with(samples)
    if missing > 0:
        yield frames_with(np.zeros(missing, np.float32))


def whisper_filterbanks(blocks: Iterable[Waveform], bins: int) -> Iterator[Features]:
    """Yield (frames, bins) as Whisper has them, but in nats and without a floor that follows the
    loudest. There is a frame for each 10 ms that has begun, centred on its start, and at least one.
    """
    half = _WHISPER_WINDOW // 2
    taper = np.hanning(_WHISPER_WINDOW + 1)[:-1].astype(np.float32) / FULL_SCALE
    waiting = np.zeros(0, np.float32)
    has_begun = False
    for block in chain(blocks, [np.zeros(half - 1, np.float32)]):
        waiting = np.concatenate([waiting, block])
        if not has_begun and len(waiting) > half:
            waiting, has_begun = np.pad(waiting, (half, 0), "reflect"), True
        if len(waiting) >= _WHISPER_WINDOW:
            windows = sliding_window_view(waiting, _WHISPER_WINDOW)[::FRAME_SAMPLES]
            power = np.square(np.abs(np.fft.rfft(windows * taper)))
            yield np.log(np.maximum(power @ _slaney_filters(bins), _LEAST_POWER)).astype(np.float32)
            waiting = waiting[len(windows) * FRAME_SAMPLES :]
    if not has_begun:
        yield np.full((1, bins), SILENCE, np.float32)


@cache
def _slaney_filters(bins: int) -> Features:
    """Make triangles of one area, on a scale that is linear up to 1 kHz and then logarithmic."""
    mels = np.linspace(0, 15 + 27 * math.log(RATE / 2000, 6.4), bins + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.fft.rfftfreq(_WHISPER_WINDOW, 1 / RATE)
    triangles = (
        np.interp(hertz, x, [0, 2 / np.ptp(x), 0]) for x in sliding_window_view(corners, 3)
    )
    return np.stack([*triangles], axis=1).astype(np.float32)


def frame_seconds(rate: int) -> float:
    """Frames are a whole number of samples apart, so at some rates a little under 10 ms."""
    return rate // FRAMES_A_SECOND / rate


def levelled(features: Features, level: Level) -> Features:
    """Measure the filterbanks from the utterance's level, so that the gain does not matter."""
    if level == "peak":
        return features - features.mean(1).max()
    power = np.exp(np.minimum(features - sustained_level(features), CEILING))
    return np.log(power + math.exp(FLOOR))


def sustained_level(features: Features) -> float:
    """Return the highest log-power that lasts for most of 150 ms, which a click does not."""
    windows = sliding_window_view(log_power(features), min(SUSTAINED_FRAMES, len(features)))
    return float(np.sort(windows)[:, windows.shape[1] // 2].max())  # of their medians


def stack_frames(features: Features, stack: int) -> Features:
    """Put each run of `stack` frames side by side. The last frame fills up the last run."""
    filled = np.pad(features, ((0, -len(features) % stack), (0, 0)), "edge")
    return filled.reshape(-1, stack * features.shape[1])


def log_power(features: Features) -> Features:
    return np.log(np.exp(features, dtype=np.float64).sum(1))
