"""Opening audio files: with libsndfile, or else with the user's ffmpeg."""

import io
import shutil
import struct
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqloom.errors import import_extra

# Playlists, which would have ffmpeg open other files or addresses, are not among these.
_FFMPEG_FORMATS = "mov,matroska,aac,wav,ogg,mp3,flac,amr,asf,nistsphere"
_FFMPEG_MARKS = (b"ftyp", b"\x1a\x45\xdf\xa3")  # of MP4 and of Matroska, near the start
_UNKNOWN_SIZE = 0x7FFF0000  # a program that streams a WAV file states at least this, or 0
_MOST_CHUNKS = 100
_SKIPPED_AT_ONCE = 1 << 16


class UnreadableAudio(Exception):
    """The message says why, but not of which file."""


@dataclass(frozen=True)
class Stream:
    rate: int
    read: Callable[[int], NDArray[np.float32]]
    """Returns up to that many further samples from -1 to 1, as (samples, channels)."""
    seconds: float | None = None
    """The length of the whole recording, if its header says."""
    is_cut_off: bool = False
    """Whether the file has fewer samples than its header states."""


@contextmanager
def open_audio(path: Path, offset: int = 0, start: float = 0.0) -> Iterator[Stream]:
    """Open the recording at that byte of a file, to read it from `start` in seconds."""
    soundfile = import_extra("soundfile", "speech")
    if not path.is_file():
        raise UnreadableAudio("it is not a file")
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            wave = _find_wave(file, offset)
            if offset and not wave:
                raise UnreadableAudio(f"there is no WAV data at byte {offset}")
            source = _WaveView(file, wave) if wave and (offset or not wave.stated_bytes) else path
            try:
                sound = soundfile.SoundFile(source)
            except (soundfile.SoundFileError, TypeError) as error:  # the second is for .raw
                if offset:
                    raise UnreadableAudio(f"its WAV data cannot be read ({error})") from error
                yield stack.enter_context(_through_ffmpeg(path, start))
            else:
                is_cut_off = bool(wave and wave.present_bytes < wave.stated_bytes < _UNKNOWN_SIZE)
                yield _from_libsndfile(stack.enter_context(sound), start, is_cut_off)
    except (OSError, soundfile.SoundFileError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UnreadableAudio(f"cannot read it ({reason})") from error


def _from_libsndfile(sound: Any, start: float, is_cut_off: bool) -> Stream:
    def read(count: int) -> NDArray[np.float32]:
        return sound.read(count, "float32", always_2d=True)

    first = min(round(start * sound.samplerate), sound.frames)
    if first and sound.seekable():
        sound.seek(first)
    else:
        for skipped in range(0, first, _SKIPPED_AT_ONCE):
            read(min(first - skipped, _SKIPPED_AT_ONCE))
    sound.seekable = lambda: False  # or soundfile seeks after each read, which garbles MP3
    return Stream(sound.samplerate, read, sound.frames / sound.samplerate, is_cut_off)


@contextmanager
def _through_ffmpeg(path: Path, start: float) -> Iterator[Stream]:
    """Have it decoded into Sun's AU format, whose header needs no length."""
    if not (program := shutil.which("ffmpeg")):
        with path.open("rb") as file:
            head = file.read(8)
        if any(mark in head for mark in _FFMPEG_MARKS):
            raise UnreadableAudio("M4A and WebM need the ffmpeg program; install it")
        raise UnreadableAudio("it is not WAV, FLAC, MP3 or Ogg; for other audio, install ffmpeg")
    command = [program, "-nostdin", "-v", "error", "-protocol_whitelist", "file"]
    command += ["-format_whitelist", _FFMPEG_FORMATS, *(["-ss", f"{start:f}"] if start else [])]
    command += ["-i", f"file:{path.absolute()}", "-map", "0:a:0", "-c:a", "pcm_f32be"]
    command += ["-f", "au", "pipe:"]
    with (
        TemporaryFile() as messages,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=messages) as process,
    ):
        output: Any = process.stdout

        def read_bytes(count: int) -> bytes:
            content = output.read(count)
            if len(content) < count and process.wait():
                messages.seek(0)
                reason = messages.read(1000).decode(errors="replace").strip().rpartition(": ")[2]
                raise UnreadableAudio(f"cannot read it as audio ({reason})")
            return content

        def read(count: int) -> NDArray[np.float32]:
            samples = np.frombuffer(read_bytes(4 * channels * count), ">f4")
            return samples.astype(np.float32).reshape(-1, channels)

        try:
            _, header_bytes, _, _, rate, channels = struct.unpack(">6I", read_bytes(24))
            read_bytes(header_bytes - 24)
            yield Stream(rate, read)
        finally:
            process.kill()


class _Wave(NamedTuple):
    """Where a WAV recording and its samples begin in a file, and how long those are."""

    offset: int
    samples_offset: int
    stated_bytes: int
    present_bytes: int


def _find_wave(file: IO[bytes], offset: int) -> _Wave | None:
    size = file.seek(0, io.SEEK_END)
    file.seek(min(offset, size))
    if file.read(4) != b"RIFF":
        return None
    position = offset + 12
    for _ in range(_MOST_CHUNKS):
        file.seek(position)
        if len(header := file.read(8)) < 8:
            break
        name, stated = struct.unpack("<4sI", header)
        position += 8
        if name == b"data":
            return _Wave(offset, position, stated, size - position)
        position += stated + stated % 2
    return None


class _WaveView(io.RawIOBase):
    """A recording as a file of its own, whose header has the size of the samples that are there.

    libsndfile cannot begin in the middle of a file, and takes a size of 0 at its word.
    """

    def __init__(self, file: IO[bytes], wave: _Wave) -> None:
        self._file = file
        self._offset = wave.offset
        self._position = 0
        size = min(wave.stated_bytes or (0 if wave.offset else 2**32 - 1), wave.present_bytes)
        self._size_place = wave.samples_offset - wave.offset - 4
        self._size_bytes = struct.pack("<I", size)
        self._length = self._size_place + 4 + size

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._length)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._offset + self._position)
        content = bytearray(
            self._file.read(max(min(len(buffer), self._length - self._position), 0))
        )
        for place, byte in enumerate(self._size_bytes, self._size_place - self._position):
            if 0 <= place < len(content):
                content[place] = byte
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
