"""Single objects in Kaldi's and HTK's formats.

kaldi-native-io decodes binary matrices. It trusts their headers, and cannot say in which record
an archive ends, so the extent of each is checked here first. Faults are raised as `ValueError`.
"""

import os
import re
import struct
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from seqloom.errors import optional

FRAME_LIMIT = 1_000_000
"""Frames in one utterance: nearly three hours."""
WIDTH_LIMIT = 100_000

_BINARY = b"\0B"
_NUMBER = np.dtype([("size", "u1"), ("value", "<i4")])
_ONE = struct.unpack("<i", struct.pack("<f", 1.0))[0]
_LINE_BYTES = 1 << 25
_CUT_OFF = "the file ends in the middle of it"


def read_key(file: IO[bytes]) -> str | None:
    """The next record's key, or None at the end of the archive."""
    start, block = file.tell(), file.read(4096)
    match = re.match(rb"(?:\s|\xef\xbb\xbf)*+([^\s\0]+)(?:[ \t]|(?=[\r\n])|\Z)", block)
    if not match and block.strip():
        raise ValueError("what follows is not a Kaldi record")
    file.seek(start + (match.end() if match else len(block)))
    return match[1].decode(errors="replace") if match else None


def skip_matrix(file: IO[bytes]) -> None:
    if _is_binary(file):
        _skip_binary_matrix(file)
    else:
        _text_matrix(file)


def read_matrix(file: IO[bytes]) -> NDArray[Any]:
    start = file.tell()
    if not _is_binary(file):
        return _text_matrix(file)
    kind, rows, columns = _skip_binary_matrix(file)
    if not rows * columns:
        return np.zeros((0, 0), np.float32)
    kaldi = optional("kaldi_native_io", "speech")
    matrices = kaldi.DoubleMatrix if kind == b"DM" else kaldi.FloatMatrix
    matrix = matrices.read(f"{file.name}:{start}")
    return np.array(matrix.numpy())


def read_labels(file: IO[bytes]) -> NDArray[Any]:
    """An integer vector, or posteriors that have a single class of weight 1 in each frame."""
    if not _is_binary(file):
        text = file.readline(_LINE_BYTES).decode()
        if "[" not in text:
            return parse_labels(text)
        frames = [group.split() for group in re.findall(r"\[([^\[\]]*)\]", text)]
        if len(frames) != text.count("[") or any(len(f) != 2 or float(f[1]) != 1 for f in frames):
            raise _not_hard()
        return parse_labels(" ".join(label for label, _ in frames))
    count = int(_numbers(file, 1)[0])
    _within_limits(count, 1)
    # Both kinds are runs of tagged 4-byte numbers. Only posteriors have floats among them, whose
    # bits, read as an integer, are far above any label.
    start, block = file.tell(), file.read(64 * _NUMBER.itemsize)
    ahead = np.frombuffer(block, _NUMBER, len(block) // _NUMBER.itemsize)
    file.seek(start)
    if not (ahead["value"][np.logical_and.accumulate(ahead["size"] == 4)] > 1 << 29).any():
        return _numbers(file, count)
    entries, labels, weights = _numbers(file, 3 * count, malformed=_not_hard()).reshape(-1, 3).T
    if (entries != 1).any() or (weights != _ONE).any():
        raise _not_hard()
    return labels


def parse_labels(text: str) -> NDArray[Any]:
    try:
        return np.array(text.split(), dtype=np.int32)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"its labels are not all integers ({str(error)[:100]})") from error


def read_htk(file: IO[bytes], order: str) -> NDArray[Any]:
    """`order` is the byte order, as `struct` writes it."""
    rows, _, row_bytes, kind = struct.unpack(f"{order}iihh", _exactly(file, 12))
    if kind & 0o2000:
        raise ValueError(
            "compressed HTK features are not supported, or data.format has the wrong byte order"
        )
    if rows < 0 or row_bytes <= 0 or row_bytes % 4 or rows * row_bytes > _left(file):
        raise ValueError(
            "its header does not fit its size: "
            "it is cut off, or data.format has the wrong byte order"
        )
    _within_limits(rows, row_bytes // 4)
    return np.frombuffer(file.read(rows * row_bytes), f"{order}f4").reshape(rows, row_bytes // 4)


def _is_binary(file: IO[bytes]) -> bool:
    """Steps over the mark, if it is there."""
    start = file.tell()
    if not (mark := file.read(2)) or mark == _BINARY[:1]:
        raise ValueError(_CUT_OFF)
    file.seek(start + 2 * (mark == _BINARY))
    return mark == _BINARY


def _skip_binary_matrix(file: IO[bytes]) -> tuple[bytes, int, int]:
    kind = _exactly(file, 3)
    kind = (kind + _exactly(file, 1) if kind in (b"CM2", b"CM3") else kind).removesuffix(b" ")
    if kind in (b"FM", b"DM"):
        rows, columns = _numbers(file, 2).tolist()
        size = rows * columns * (4 if kind == b"FM" else 8)
    elif kind in (b"CM", b"CM2", b"CM3"):
        rows, columns = struct.unpack("<8xii", _exactly(file, 16))
        size = {b"CM": rows + 8, b"CM2": 2 * rows, b"CM3": rows}[kind] * columns
    else:
        raise ValueError("it is not a matrix")
    _within_limits(rows, columns)
    if size > _left(file):
        raise ValueError(_CUT_OFF)
    file.seek(size, os.SEEK_CUR)
    return kind, rows, columns


def _text_matrix(file: IO[bytes]) -> NDArray[Any]:
    rows, line = [], file.readline(_LINE_BYTES).lstrip()
    if not line.startswith(b"["):
        raise ValueError("it is not a matrix")
    while True:
        if numbers := line.replace(b"[", b" ").replace(b"]", b" ").split():
            rows.append(np.array([float(number) for number in numbers]))
            _within_limits(len(rows), len(numbers))
            if len(numbers) != len(rows[0]):
                raise ValueError(
                    f"its row {len(rows)} has {len(numbers)} numbers, after rows of {len(rows[0])}"
                )
        if b"]" in line:
            return np.array(rows) if rows else np.zeros((0, 0))
        if not (line := file.readline(_LINE_BYTES)):
            raise ValueError(_CUT_OFF)


def _numbers(file: IO[bytes], count: int, malformed: ValueError | None = None) -> NDArray[Any]:
    block = file.read(count * _NUMBER.itemsize)
    tagged = np.frombuffer(block, _NUMBER, len(block) // _NUMBER.itemsize)
    if (tagged["size"] != 4).any():
        raise malformed or ValueError("it is not of the expected kind")
    if len(tagged) < count:
        raise ValueError(_CUT_OFF)
    return tagged["value"]


def _exactly(file: IO[bytes], count: int) -> bytes:
    if len(block := file.read(count)) < count:
        raise ValueError(_CUT_OFF)
    return block


def _left(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size - file.tell()


def _within_limits(rows: int, columns: int) -> None:
    if not (0 <= rows <= FRAME_LIMIT and 0 <= columns <= WIDTH_LIMIT):
        raise ValueError(
            f"its size, {rows} x {columns}, "
            f"is outside the limit of {FRAME_LIMIT:,} x {WIDTH_LIMIT:,}"
        )


def _not_hard() -> ValueError:
    return ValueError(
        "its posteriors must have one pdf of weight 1 in each frame, as ali-to-post writes them"
    )
