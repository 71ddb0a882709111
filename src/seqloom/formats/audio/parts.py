"""Finding the recordings in a file, so that a decoder can be given each with its true length.

Decoders stop where a header says that the sound ends. But a program that writes to a pipe cannot
go back to fill that in, and files that were joined have a header each.
"""

import mmap
import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from seqloom.formats.audio import mp3

_BEGINNINGS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"RIFF....WAVE",
        rb"RF64....WAVE",
        rb"riff\x2e\x91\xcf\x11",  # Wave64
        rb"FORM....AIF[FC]",
        rb"fLaC[\0\x80]\0\0\x22",
        rb"OggS\0\x02.{20,4000}?OggS\0[\0\x04]",  # the first pages of all its streams
        rb"caff\0\x01\0\0desc",
        rb"\.snd\0\0..",
        rb"NIST_1A\n",
        rb"\0\0\0.ftyp",  # MP4
        rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86\x81",  # Matroska
        rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",  # Windows Media
        rb"FLV\x01.\0\0\0\x09",
    )
]
_CHUNK = re.compile(rb"\0?(?:LIST|(?i:id3)|TAG|APET)")
_STREAMED_RF64 = re.compile(rb"RF64....WAVEds64....\0{16}", re.DOTALL)
_MP3_IN_WAV = re.compile(rb"RIFF....WAVEfmt ....\x55\0", re.DOTALL)
_UNKNOWN_SIZE = 0x7FFF0000  # a program that streams a WAV file states at least this, or 0
_MOST_CHUNKS = 100
_MOST_PADDING = 512


class UnreadableAudio(Exception):
    """The message says why, but not of which file."""


class Part(NamedTuple):
    """A recording that consists of a corrected header, if it needs one, and a range of bytes."""

    start: int
    end: int
    header: bytes = b""
    is_cut_off: bool = False
    is_mp3: bool = False


def parts_of(path: Path, offset: int) -> list[Part]:
    """List the recordings in a file or, with an offset, the one at that byte of an archive."""
    status = path.stat()
    if not status.st_size:
        raise UnreadableAudio("the file is empty")
    return _parts_of(path.absolute(), offset, (status.st_size, status.st_ctime_ns))


@lru_cache(4096)  # a recording is opened for each of its segments
def _parts_of(path: Path, offset: int, _version: object) -> list[Part]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if not offset:
            return list(_split(content, path.suffix.lower())) or [Part(0, len(content))]
        if not (wave := _wave(content, offset, len(content), is_archived=True)):
            raise UnreadableAudio(f"there is no WAV data at byte {offset}")
        return [wave]


def _split(content: Any, suffix: str) -> Iterator[Part]:
    first = mp3.after_tags(content, 0)
    beginning = next((x for x in _BEGINNINGS if x.match(content, first)), None)
    if beginning and not _MP3_IN_WAV.match(content, first):
        starts = [match.start() for match in beginning.finditer(content, first)]
        for start, end in pairwise([*starts, len(content)]):
            yield _wave(content, start, end) or Part(start, end)
    elif beginning or suffix == ".mp3" or mp3.begins_at(content, first):
        yield from (Part(*run, is_mp3=True) for run in mp3.runs(content))


def _wave(content: Any, start: int, end: int, is_archived: bool = False) -> Part | None:
    """Give a WAV recording the size of the samples that are there."""
    is_streamed_rf64 = _STREAMED_RF64.match(content, start)
    if content[start : start + 4] != b"RIFF" and not is_streamed_rf64:
        return None
    samples = start + 12
    for _ in range(_MOST_CHUNKS):
        if samples + 8 > end:
            return None
        name, stated = struct.unpack_from("<4sI", content, samples)
        samples += 8
        if name == b"data":
            break
        samples += stated + stated % 2
    else:
        return None
    size = end - samples
    is_cut_off = size < stated < _UNKNOWN_SIZE
    if is_archived:
        return Part(start, samples + min(stated, size), is_cut_off=is_cut_off)
    stated_end = start + 8 + int.from_bytes(content[start + 4 : start + 8], "little")
    has_more_chunks = samples + stated + 8 <= stated_end or _CHUNK.match(content, samples + stated)
    if stated and not is_streamed_rf64 and (size <= stated + _MOST_PADDING or has_more_chunks):
        return Part(start, end, is_cut_off=is_cut_off)
    if size >= 1 << 32:
        raise UnreadableAudio("it has more than the 4 GiB that WAV can state; save it as FLAC")
    return Part(samples, end, b"RIFF" + content[start + 4 : samples - 4] + struct.pack("<I", size))
