"""Counting the frames of an MP3 file, whose length libsndfile would guess from the first."""

import re
import struct
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

_TAG = re.compile(rb"ID3[\x02-\x04]\0.([\0-\x7f]{4})", re.DOTALL)
_FRAME_OR_TAG = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]|ID3")
_COUNT = re.compile(rb"(?:Xing|Info)\0\0\0.(....)", re.DOTALL)
_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_KILOBITS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_KILOBITS_AT_LOW_RATES = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_FEWEST_FRAMES = 3  # fewer in a row may be other data


class _Frame(NamedTuple):
    size: int
    form: tuple[int, bool]
    """The sample rate, and whether it is mono."""
    count_at: int
    """Where a frame that stands for a header has the number of those that follow."""


def runs(content: Any) -> Iterator[tuple[int, int, bytes]]:
    """Yield the range of each run of like frames, and a header for it if its own will not do."""
    position = 0
    while found := _FRAME_OR_TAG.search(content, position):
        start = found.start()
        position, count = _run(content, start)
        if count < _FEWEST_FRAMES:
            position = max(after_tags(content, start), start + 1)
            continue
        first = _frame(content[start : start + 4])
        assert first
        if stated := _COUNT.match(content, start + first.count_at):
            if int.from_bytes(stated[1]) >= count - 1:
                yield start, position, b""
                continue
            start, count = start + first.size, count - 1
        yield start, position, _header(content[start : start + 4], count)


def begins_at(content: Any, position: int) -> bool:
    return _run(content, position, _FEWEST_FRAMES)[1] == _FEWEST_FRAMES


def after_tags(content: Any, position: int) -> int:
    """Skip ID3 tags, whose pictures may look like anything."""
    while tag := _TAG.match(content, position):
        position = tag.end() + sum(byte << 7 * place for place, byte in enumerate(tag[1][::-1]))
    return position


def _run(content: Any, position: int, most: int = -1) -> tuple[int, int]:
    """Return where the frames end, change their form or have a new header, and their number."""
    count = 0
    form = None
    while count != most and (frame := _frame(content[position : position + 4])):
        is_new = count and (frame.form != form or _COUNT.match(content, position + frame.count_at))
        if is_new or position + frame.size > len(content):
            break
        position, count, form = position + frame.size, count + 1, frame.form
    return position, count


def _frame(head: bytes) -> _Frame | None:
    is_layer_3 = len(head) == 4 and head[0] == 0xFF and head[1] & 0xE6 == 0xE2
    return _parse(head[1] >> 3 & 3, head[2], head[3] >> 6 == 3) if is_layer_3 else None


@cache
def _parse(version: int, rates: int, is_mono: bool) -> _Frame | None:
    bit_rate, sample_rate, padding = rates >> 4, rates >> 2 & 3, rates >> 1 & 1
    if version not in _RATES or bit_rate in (0, 15) or sample_rate == 3:
        return None
    rate = _RATES[version][sample_rate]
    if version == 3:
        size, count_at = 144_000 * _KILOBITS[bit_rate - 1], 21 if is_mono else 36
    else:
        size, count_at = 72_000 * _KILOBITS_AT_LOW_RATES[bit_rate - 1], 13 if is_mono else 21
    return _Frame(size // rate + padding, (rate, is_mono), count_at)


def _header(like: bytes, count: int) -> bytes:
    """Make a Xing frame, without a checksum and at a bit rate that has room for it."""
    head = bytes([0xFF, like[1] | 1, 0x90 | like[2] & 0x0C, like[3]])
    frame = _frame(head)
    assert frame
    header = head.ljust(frame.count_at, b"\0") + struct.pack(">4sII", b"Xing", 1, count)
    return header.ljust(frame.size, b"\0")
