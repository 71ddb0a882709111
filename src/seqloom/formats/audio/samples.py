"""A clip's samples, a block at a time: mixed down, resampled, and checked on the way."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntFlag, auto

import numpy as np
from numpy.typing import NDArray

from seqloom.errors import InputError
from seqloom.formats.audio.containers import Stream, open_audio, resampled
from seqloom.formats.audio.parts import UnreadableAudio
from seqloom.formats.kaldi.locations import InputFile

Waveform = NDArray[np.float32]
"""Mono, on the scale of 16-bit integers as in Kaldi."""

FULL_SCALE = 32768
_OVERRUN = 0.5  # the seconds by which Kaldi lets a segment end after its recording
_OTHER_UNITS = "; a table names any other unit in its header, as in start_ms or start_sample"
_CLIPPED_SHARE = 0.01
_CANCELLED = 0.01  # the most that is left of the channels' peak, if they are in opposite phase


@dataclass(frozen=True)
class Clip:
    """Pairs a recording, or the part of it from `start` to `end` in seconds, with its text."""

    key: str
    file: InputFile
    text: str = ""
    start: float = 0.0
    end: float | None = None
    channel: int | None = None
    """The one that is wanted, from 0. Otherwise the channels are averaged."""
    offset: int = 0
    """The byte at which the recording begins, in an archive of several."""
    speaker: str = ""
    recording: str = ""
    """Kaldi's name for the recording, if the clip is one of its segments."""

    @property
    def name(self) -> str:
        """Tell apart the segments that a table lists, which share their recording's key."""
        return f"{self.key} at {self.start:g} s" if self.start and not self.recording else self.key

    @property
    def where(self) -> str:
        """Name the file and any utterance, for messages."""
        return f"{self.file.name}, utterance {self.name}" if self.key else self.file.name


class Fault(IntFlag):
    """What can be wrong with a recording that can be read."""

    EMPTY = auto()
    SILENT = auto()
    CLIPPED = auto()
    CUT_OFF = auto()


FAULTS_IN_WORDS = {
    Fault.EMPTY: "empty",
    Fault.SILENT: "silent after mixing down",
    Fault.CLIPPED: "clipped in more than 1% of the samples",
    Fault.CUT_OFF: "cut off or damaged",
}


class Reading:
    """One pass over a clip. Its rate, length and faults are known once its blocks are used up."""

    def __init__(self, clip: Clip, longest: float = math.inf) -> None:
        """A clip of more than `longest` seconds is refused."""
        self.clip = clip
        self.longest = longest
        self.rate = 0
        self.samples = 0
        self.faults = Fault(0)

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    def blocks(self, rate: int) -> Iterator[Waveform]:
        """Yield a second at a time, at that rate."""
        with _opened(self.clip) as stream:
            self.rate = stream.rate
            yield from resampled(self._mixed_down(stream), stream.rate, rate)

    def _mixed_down(self, stream: Stream) -> Iterator[Waveform]:
        clipped = 0.0
        peak = mixed_peak = 0.0
        for channels in self._wanted(stream):
            if not np.isfinite(channels).all():
                raise UnreadableAudio("some samples are NaN or infinite")
            mixed = channels.mean(1)
            sizes = np.abs(channels)
            peak = max(peak, float(sizes.max()))
            mixed_peak = max(mixed_peak, float(np.abs(mixed).max()))
            clipped += ((sizes > 0.99) & (sizes <= 1)).sum() / channels.shape[1]
            yield mixed * FULL_SCALE
        found = {
            Fault.EMPTY: not self.samples,
            Fault.SILENT: self.samples and mixed_peak <= _CANCELLED * peak,
            Fault.CLIPPED: clipped > _CLIPPED_SHARE * self.samples,
            Fault.CUT_OFF: stream.is_cut_off,
        }
        self.faults = Fault(sum(fault for fault, has_it in found.items() if has_it))

    def _wanted(self, stream: Stream) -> Iterator[NDArray[np.float32]]:
        """Yield the clip's stretch and channels of the recording, as (samples, channels)."""
        clip = self.clip
        rate = stream.rate
        self._refuse_if_longer(min(clip.end or math.inf, stream.seconds or 0) - clip.start)
        wanted = math.inf if clip.end is None else round(clip.end * rate) - round(clip.start * rate)
        while self.samples < wanted and (block := next(stream.blocks, None)) is not None:
            channels = block[: int(min(wanted - self.samples, len(block)))]
            self.samples += len(channels)
            self._refuse_if_longer(self.seconds)
            if clip.channel is None:
                yield channels
            elif clip.channel < channels.shape[1]:
                yield channels[:, clip.channel, None]
            else:
                raise UnreadableAudio(f"it has no channel {clip.channel}; the first is 0")
        reached = clip.start + self.seconds
        if (clip.start and not self.samples) or (clip.end or 0) > reached + _OVERRUN:
            end = "its end" if clip.end is None else f"{clip.end:g} s"
            is_far_off = (clip.end or clip.start) > 10 * (stream.seconds or reached)
            raise UnreadableAudio(
                f"it has at most {stream.seconds or reached:.2f} s of audio, "
                f"and {clip.start:g} s to {end} is wanted{_OTHER_UNITS if is_far_off else ''}"
            )

    def _refuse_if_longer(self, seconds: float) -> None:
        if seconds > self.longest:
            raise UnreadableAudio(f"longer than {self.longest:,.0f} s; cut it into segments")


def rate_of(clip: Clip) -> int:
    with _opened(clip) as stream:
        return stream.rate


def seconds_of(clip: Clip) -> float:
    with _opened(clip) as stream:
        return stream.length()


@contextmanager
def _opened(clip: Clip) -> Iterator[Stream]:
    try:
        with open_audio(clip.file.path, clip.offset, clip.start) as stream:
            yield stream
    except UnreadableAudio as error:
        raise InputError(f"{clip.where}: {error}") from error
