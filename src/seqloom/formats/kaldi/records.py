"""Single objects in Kaldi's and HTK's formats.

kaldi-native-io decodes binary matrices. It trusts their headers, and cannot say in which record
an archive ends, so the extent of each is checked here first. Faults are raised as `ValueError`.
"""

import os
import re
import struct
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from seqloom.errors import import_extra

FRAME_LIMIT = 1_000_000
"""The most frames that one utterance may have, which is nearly three hours."""
WIDTH_LIMIT = 100_000

_BINARY = b"\0B"
_NUMBER = np.dtype([("size", "u1"), ("value", "<i4")])
_FLOAT_ONE_BITS = struct.unpack("<i", struct.pack("<f", 1.0))[0]
_LINE_BYTES = 1 << 25
_KEY_BYTES = 4096
_QUOTED_CHARACTERS = 100
_BLANKS = re.compile(rb"(?:\s|\xef\xbb\xbf)++")
_KEY = re.compile(rb"([^\s\0]+)(?:[ \t]|(?=[\r\n])|\Z)")
_UNEXPECTED = "it is not of the expected kind"
_CUT_OFF = "the file ends in the middle of it"
_SOFT = "its posteriors must have one pdf of weight 1 in each frame, as ali-to-post writes them"


def read_key(file: IO[bytes]) -> str | None:
    """Read the next record's key, or return None at the end of the archive."""
    start = file.tell()
    while blanks := _BLANKS.match(block := file.read(_KEY_BYTES)):
        start = file.seek(start + blanks.end())
    if not block:
        return None
    match = _KEY.match(block)
    if not match or len(match[1]) == _KEY_BYTES:
        raise ValueError("what follows is not a Kaldi record")
    file.seek(start + match.end())
    return match[1].decode(errors="replace")


def skip_matrix(file: IO[bytes]) -> None:
    """Step over a matrix, checking that all of it is there."""
    if _is_binary(file):
        _skip_binary_matrix(file)
    else:
        _text_matrix(file)


def read_matrix(file: IO[bytes]) -> NDArray[Any]:
    """Read a (rows, columns) matrix in text, binary or compressed form."""
    start = file.tell()
    if not _is_binary(file):
        return _text_matrix(file)
    kind, rows, columns = _skip_binary_matrix(file)
    if rows == 0 or columns == 0:
        return np.zeros((0, 0), np.float32)
    kaldi = import_extra("kaldi_native_io", "speech")
    matrix_type = kaldi.DoubleMatrix if kind == b"DM" else kaldi.FloatMatrix
    matrix = matrix_type.read(f"{file.name}:{start}")
    return np.array(matrix.numpy())


def read_labels(file: IO[bytes]) -> NDArray[Any]:
    """Read (frames,) labels from an integer vector, or from posteriors with one class a frame."""
    if not _is_binary(file):
        return _text_labels(file)
    count = int(_read_numbers(file, 1)[0])
    _check_limits(count, 1)
    if not _posteriors_follow(file):
        return _read_numbers(file, count)
    numbers = _read_numbers(file, 3 * count, malformed=_SOFT)
    class_counts, labels, weights = numbers.reshape(-1, 3).T
    if (class_counts != 1).any() or (weights != _FLOAT_ONE_BITS).any():
        raise ValueError(_SOFT)
    return labels


def parse_labels(text: str) -> NDArray[Any]:
    """Parse integers that are separated by white space."""
    try:
        return np.array(text.split(), dtype=np.int32)
    except (ValueError, OverflowError) as error:
        reason = str(error)[:_QUOTED_CHARACTERS]
        raise ValueError(f"its labels are not all integers ({reason})") from error


def read_htk(file: IO[bytes], order: str) -> NDArray[Any]:
    """Read HTK features as (frames, width). `order` is the byte order, as `struct` writes it."""
    rows, _, row_bytes, kind = struct.unpack(f"{order}iihh", _read_exactly(file, 12))
    if kind & 0o2000:
        raise ValueError(
            "compressed HTK features are not supported, or data.format has the wrong byte order"
        )
    if rows < 0 or row_bytes <= 0 or row_bytes % 4 or rows * row_bytes > _bytes_left(file):
        raise ValueError(
            "its header does not fit its size: "
            "it is cut off, or data.format has the wrong byte order"
        )
    columns = row_bytes // 4
    _check_limits(rows, columns)
    return np.frombuffer(file.read(rows * row_bytes), f"{order}f4").reshape(rows, columns)


def _is_binary(file: IO[bytes]) -> bool:
    """Return whether the mark of a binary object comes next, and step over it if so."""
    start = file.tell()
    mark = file.read(len(_BINARY))
    if mark == _BINARY:
        return True
    if _BINARY.startswith(mark):
        raise ValueError(_CUT_OFF)
    file.seek(start)
    return False


def _skip_binary_matrix(file: IO[bytes]) -> tuple[bytes, int, int]:
    """Step over a binary matrix, and return its kind and its numbers of rows and columns."""
    kind = _read_exactly(file, 3)
    if kind in (b"CM2", b"CM3"):
        kind += _read_exactly(file, 1)
    kind = kind.removesuffix(b" ")
    if kind in (b"FM", b"DM"):
        rows, columns = _read_numbers(file, 2).tolist()
        column_bytes = rows * (4 if kind == b"FM" else 8)
    elif kind in (b"CM", b"CM2", b"CM3"):
        rows, columns = struct.unpack("<8xii", _read_exactly(file, 16))
        column_bytes = {b"CM": rows + 8, b"CM2": 2 * rows, b"CM3": rows}[kind]
    else:
        raise ValueError("it is not a matrix")
    _check_limits(rows, columns)
    size = columns * column_bytes
    if size > _bytes_left(file):
        raise ValueError(_CUT_OFF)
    file.seek(size, os.SEEK_CUR)
    return kind, rows, columns


def _text_matrix(file: IO[bytes]) -> NDArray[Any]:
    line = _read_line(file).lstrip()
    if not line.startswith(b"["):
        raise ValueError("it is not a matrix")
    rows: list[NDArray[Any]] = []
    while line:
        if numbers := line.replace(b"[", b" ").replace(b"]", b" ").split():
            _check_limits(len(rows) + 1, len(numbers))
            rows.append(np.array(_parse_floats(numbers)))
            if len(numbers) != len(rows[0]):
                raise ValueError(
                    f"its row {len(rows)} has {len(numbers)} numbers, after rows of {len(rows[0])}"
                )
        if b"]" in line:
            return np.array(rows) if rows else np.zeros((0, 0))
        line = _read_line(file)
    raise ValueError(_CUT_OFF)


def _text_labels(file: IO[bytes]) -> NDArray[Any]:
    """Read a line of labels, either bare or as posteriors such as `[ 7 1 ] [ 3 1 ]`."""
    text = _read_line(file).decode()
    if "[" not in text:
        return parse_labels(text)
    _check_limits(text.count("["), 1)
    frames = [group.split() for group in re.findall(r"\[([^\[\]]*)\]", text)]
    are_hard = (len(frame) == 2 and _parse_floats(frame[1:]) == [1] for frame in frames)
    if len(frames) != text.count("[") or not all(are_hard):
        raise ValueError(_SOFT)
    return parse_labels(" ".join(label for label, _ in frames))


def _parse_floats(tokens: Sequence[str | bytes]) -> list[float]:
    try:
        return list(map(float, tokens))
    except ValueError as error:  # it quotes the token, however long that is
        raise ValueError(str(error)[:_QUOTED_CHARACTERS]) from None


def _posteriors_follow(file: IO[bytes]) -> bool:
    """Look ahead to tell binary posteriors from an integer vector.

    Both are runs of tagged 4-byte numbers. Only posteriors have floats among them, whose bits,
    read as an integer, are far above any label.
    """
    start = file.tell()
    block = file.read(64 * _NUMBER.itemsize)
    file.seek(start)
    numbers = np.frombuffer(block, _NUMBER, len(block) // _NUMBER.itemsize)
    in_run = np.logical_and.accumulate(numbers["size"] == 4)
    return bool((numbers["value"][in_run] > 1 << 29).any())


def _read_numbers(file: IO[bytes], count: int, malformed: str = _UNEXPECTED) -> NDArray[Any]:
    """Read 4-byte integers, each of which follows a byte that gives its size."""
    block = file.read(count * _NUMBER.itemsize)
    tagged = np.frombuffer(block, _NUMBER, len(block) // _NUMBER.itemsize)
    if (tagged["size"] != 4).any():
        raise ValueError(malformed)
    if len(tagged) < count:
        raise ValueError(_CUT_OFF)
    return tagged["value"]


def _read_line(file: IO[bytes]) -> bytes:
    line = file.readline(_LINE_BYTES + 1)
    if len(line) > _LINE_BYTES:
        raise ValueError(f"it has a line of more than {_LINE_BYTES:,} bytes")
    return line


def _read_exactly(file: IO[bytes], count: int) -> bytes:
    block = file.read(count)
    if len(block) < count:
        raise ValueError(_CUT_OFF)
    return block


def _bytes_left(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size - file.tell()


def _check_limits(rows: int, columns: int) -> None:
    if not (0 <= rows <= FRAME_LIMIT and 0 <= columns <= WIDTH_LIMIT):
        raise ValueError(
            f"its size, {rows} x {columns}, "
            f"is outside the limit of {FRAME_LIMIT:,} x {WIDTH_LIMIT:,}"
        )
