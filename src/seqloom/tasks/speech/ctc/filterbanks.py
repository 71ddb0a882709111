"""From samples to what the model reads: log mel filterbanks, in pieces, levelled and stacked."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seqloom.errors import InputError, import_extra
from seqloom.formats.audio.samples import Waveform
from seqloom.tasks.speech.ctc.settings import Level
from seqloom.tasks.speech.features import Features

FRAMES_A_SECOND = 100

SUSTAINED_FRAMES = 15
FLOOR = -14.0  # nats of power, which is 61 dB below the level
CEILING = 1.0
_PAUSE_FRAMES = 25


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
    windows = sliding_window_view(_log_power(features), min(SUSTAINED_FRAMES, len(features)))
    return float(np.sort(windows)[:, windows.shape[1] // 2].max())  # of their medians


def cut_at_pauses(blocks: Iterable[Features], most: int, stack: int) -> Iterator[Features]:
    """Join blocks of frames into pieces of at most that many, each ending where it is quietest.

    All but the last are whole steps of `stack` frames, so the steps of all are evenly spaced.
    """
    waiting: list[Features] = []
    count = 0
    for block in blocks:
        waiting.append(block)
        count += len(block)
        while count > most:
            features = np.concatenate(waiting) if len(waiting) > 1 else waiting[0]
            earliest = most // 4
            power = _log_power(features[earliest:most])
            quietest = int(sliding_window_view(power, _PAUSE_FRAMES).sum(1).argmin())
            end = (earliest + quietest + _PAUSE_FRAMES // 2) // stack * stack
            yield features[:end]
            waiting = [features[end:]]
            count -= end
    yield np.concatenate(waiting)


def stack_frames(features: Features, stack: int) -> Features:
    """Put each run of `stack` frames side by side. The last frame fills up the last run."""
    filled = np.pad(features, ((0, -len(features) % stack), (0, 0)), "edge")
    return filled.reshape(-1, stack * features.shape[1])


def _log_power(features: Features) -> Features:
    return np.log(np.exp(features, dtype=np.float64).sum(1))
