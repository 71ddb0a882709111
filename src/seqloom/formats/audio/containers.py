"""Decoding audio files: with libsndfile, or else with the user's ffmpeg."""

import re
import shutil
import struct
import subprocess
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloom.errors import import_extra
from seqloom.formats.audio.parts import Part, UnreadableAudio, parts_of
from seqloom.formats.kinds import holds_sound

Samples = NDArray[np.float32]

# Playlists, which would have ffmpeg open other files or addresses, are not among these.
_FFMPEG_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dss,dts,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,mxf,"
    "nistsphere,ogg,rm,tta,voc,w64,wav,wv"
)
_BARE_STREAMS = (b"\xff", b"ID3", b"\x0b\x77")  # AAC, MPEG audio and AC-3 have no timestamps
_FIRST_FRAME = re.compile(rb"#tb 0: (\d+)/(\d+)$.*?^0, *-?\d+, *(\d+),", re.DOTALL | re.MULTILINE)
_LOWEST_RATE = 1000
_HIGHEST_RATE = 768_000
_UNKNOWN_LENGTH = 1 << 62
_SHORTFALL = 0.15  # seconds; some MP3 encoders count a frame or two too many
_LONGEST_HEADER = 8192
_COPIED_AT_ONCE = 1 << 20


@dataclass
class Stream:
    rate: int
    seconds: float | None = None
    """The length of the whole recording, if its header says."""
    blocks: Iterator[Samples] = field(init=False)
    """Up to about a second each, from -1 to 1, as (samples, channels)."""
    is_cut_off: bool = False
    """Whether some of the sound is missing from the file. Reading the blocks may bring that out."""

    def __post_init__(self) -> None:
        if not _LOWEST_RATE <= self.rate <= _HIGHEST_RATE:
            raise UnreadableAudio(
                f"its sample rate, {self.rate:,} Hz, "
                f"is not from {_LOWEST_RATE:,} to {_HIGHEST_RATE:,}"
            )

    def length(self) -> float:
        """Return the seconds of a recording that is open at its start. It may use up the blocks."""
        return self.seconds or sum(map(len, self.blocks)) / self.rate


@contextmanager
def open_audio(path: Path, offset: int = 0, start: float = 0.0) -> Iterator[Stream]:
    """Open the recording at that byte of a file, to read it from `start` in seconds."""
    soundfile = import_extra("soundfile", "speech")
    if not path.is_file():
        raise UnreadableAudio("it is not a file")
    try:
        parts = parts_of(path, offset)
        if len(parts) == 1:
            with _open_part(path, parts[0], start) as stream:
                yield stream
            return
        with _open_part(path, parts[0], 0) as first:
            stream = Stream(first.rate)
        with closing(_joined(stream, path, parts, start)) as stream.blocks:
            yield stream
    except (OSError, soundfile.SoundFileError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UnreadableAudio(f"cannot read it ({reason})") from error


def resampled(blocks: Iterable[Samples], rate: int, wanted: int) -> Iterator[Samples]:
    resampler = None
    for block in blocks:
        if rate != wanted and not resampler:
            channels = block.shape[1] if block.ndim > 1 else 1
            resampler = import_extra("soxr", "speech").ResampleStream(rate, wanted, channels)
        yield resampler.resample_chunk(block) if resampler else block
    if resampler:
        yield resampler.resample_chunk(block[:0], last=True)


def _joined(whole: Stream, path: Path, parts: list[Part], start: float) -> Generator[Samples]:
    """Yield the blocks of one part after another, at the rate of the whole."""
    for part in parts:
        if start:
            with _open_part(path, part, 0) as own:
                seconds = own.length()
            if seconds <= start:
                start -= seconds
                continue
        with _open_part(path, part, start) as own:
            yield from filter(len, resampled(own.blocks, own.rate, whole.rate))
            whole.is_cut_off |= own.is_cut_off
        start = 0


@contextmanager
def _open_part(path: Path, part: Part, start: float) -> Iterator[Stream]:
    soundfile = import_extra("soundfile", "speech")
    with ExitStack() as stack:
        if part[:3] != (0, path.stat().st_size, b""):
            path = _copy(path, part, Path(stack.enter_context(TemporaryDirectory("", "seqloom-"))))
        try:
            sound = stack.enter_context(soundfile.SoundFile(path))
        except (soundfile.SoundFileError, TypeError):  # the second is for .raw
            sound = None
        if sound is None or _has_false_length(sound, part):
            stream = stack.enter_context(_through_ffmpeg(path, start))
        else:
            stream = _from_libsndfile(sound, start)
        stream.is_cut_off = part.is_cut_off
        yield stream


def _has_false_length(sound: Any, part: Part) -> bool:
    is_guessed = sound.subtype.startswith("MPEG") and not part.is_mp3
    return is_guessed or (not sound.frames and part.end - part.start > _LONGEST_HEADER)


def _copy(path: Path, part: Part, folder: Path) -> Path:
    """Make a file of the part, since neither decoder can begin in the middle of one."""
    with path.open("rb") as file, (folder / "part").open("wb") as copy:
        copy.write(part.header)
        file.seek(part.start)
        for position in range(part.start, part.end, _COPIED_AT_ONCE):
            copy.write(file.read(min(part.end - position, _COPIED_AT_ONCE)))
    return folder / "part"


def _from_libsndfile(sound: Any, start: float) -> Stream:
    rate = sound.samplerate
    has_length = sound.frames < _UNKNOWN_LENGTH
    stream = Stream(rate, sound.frames / rate if has_length else None)

    def blocks() -> Iterator[Samples]:
        first = round(start * rate)
        if first >= sound.frames:
            return
        position = 0
        if first > rate and has_length and sound.seekable():
            position = sound.seek(first - rate)  # an MP3 frame needs some of those before it
        sound.seekable = lambda: False  # or soundfile seeks after each read, which garbles MP3
        while len(block := sound.read(rate, "float32", always_2d=True)):
            if position + len(block) > first:
                yield block[max(first - position, 0) :]
            position += len(block)
        stream.is_cut_off |= has_length and position < sound.frames - _SHORTFALL * rate

    stream.blocks = blocks()
    return stream


@contextmanager
def _through_ffmpeg(path: Path, start: float) -> Iterator[Stream]:
    """Have it decoded into Sun's AU format, whose header needs no length.

    Silence fills the time in which a player would have no sound, as before a late track.
    """
    if not (program := shutil.which("ffmpeg")):
        if holds_sound(path):
            raise UnreadableAudio("such recordings need the ffmpeg program; install it")
        raise UnreadableAudio("it is not WAV, FLAC, MP3 or Ogg; for other audio, install ffmpeg")
    command = [program, "-nostdin", "-v", "error", "-protocol_whitelist", "file"]
    command += ["-format_whitelist", _FFMPEG_FORMATS, *(["-ss", f"{start:f}"] if start else [])]
    command += ["-itsoffset", "0.000001"]  # or MPEG's clock starts with the track that is read
    command += ["-i", f"file:{path.absolute()}"]
    with path.open("rb") as file:
        has_clock = not file.read(3).startswith(_BARE_STREAMS)
    silence = _first_sound(command) if has_clock else 0
    command += ["-af", "aresample=async=1"] if has_clock else []
    command += ["-c:a", "pcm_f32be", "-f", "au", "pipe:"]
    with (
        TemporaryFile() as messages,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=messages) as process,
    ):
        output: Any = process.stdout

        def errors() -> str:
            messages.seek(0)
            return messages.read(1000).decode(errors="replace").strip()

        def read(count: int) -> bytes:
            content = output.read(count)
            if len(content) < count and process.wait():
                raise UnreadableAudio(f"cannot read it as audio ({errors().rpartition(': ')[2]})")
            return content

        def blocks() -> Iterator[Samples]:
            for missing in range(round(silence * rate), 0, -rate):
                yield np.zeros((min(missing, rate), channels), np.float32)
            while content := read(4 * channels * rate):
                yield np.frombuffer(content, ">f4").astype(np.float32).reshape(-1, channels)
            stream.is_cut_off |= any("monoton" not in line for line in errors().splitlines())

        try:
            _, header_bytes, _, _, rate, channels = struct.unpack(">6I", read(24))
            read(header_bytes - 24)
            stream = Stream(rate)
            stream.blocks = blocks()
            yield stream
        finally:
            process.kill()


def _first_sound(command: list[str]) -> float:
    """Ask how many seconds a player would be silent for at first.

    `aresample=first_pts=0` would add all the time so far again wherever a track changes its form.
    """
    options = ["-vn", "-sn", "-frames:a", "1", "-f", "framecrc", "-"]
    listing = subprocess.run([*command, *options], capture_output=True, check=False).stdout
    found = _FIRST_FRAME.search(listing.replace(b"\r", b""))
    return int(found[3]) * int(found[1]) / int(found[2]) if found else 0.0
