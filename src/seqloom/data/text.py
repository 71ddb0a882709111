"""The one reader of text, for every task."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from seqloom.errors import InputError, log
from seqloom.files import PathLike

LINE_LIMIT = 10_000_000
"""The most characters that one line may have."""

COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


@contextmanager
def open_bytes(path: PathLike) -> Iterator[Any]:
    """Open a file to read its bytes, unpacked if its name says that it is compressed."""
    opener = COMPRESSIONS.get(Path(path).suffix.lower(), open)
    try:
        with opener(path, "rb") as stream:
            yield stream
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {reason}") from error


def suffix_of(path: PathLike) -> str:
    """Return a file's suffix in lower case, looking through that of any compression."""
    name = Path(str(path).lower())
    return name.with_suffix("").suffix if name.suffix in COMPRESSIONS else name.suffix


def read_lines(
    path: PathLike, encoding: str = "utf-8", *, cut: bool = False, compose: bool = True
) -> Iterator[str]:
    """Yield the lines of a file, which may be compressed, as `decode_lines` gives them."""
    with open_bytes(path) as stream:
        yield from decode_lines(stream, str(path), encoding, cut=cut, compose=compose)


def decode_lines(
    stream: Any, name: str, encoding: str = "utf-8", *, cut: bool = False, compose: bool = True
) -> Iterator[str]:
    """Yield lines without their ends or byte-order marks. `compose` composes their accents.

    Only a line feed ends a line, unless there is none at all; then carriage returns do.
    A line past the limit is an error, or with `cut` is shortened with a warning.
    """
    start = stream.peek(3)
    for mark, marked_encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            encoding = marked_encoding
            break
    number = 0
    try:
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="\n")
    except LookupError as error:
        raise InputError(f"data.encoding: {error}") from error
    try:
        for number, line in enumerate(_raw_lines(text), 1):
            if len(line) > LINE_LIMIT:
                problem = f"{name}, line {number}: longer than {LINE_LIMIT:,} characters"
                if not cut:
                    raise InputError(f"{problem}; break it into shorter lines")
                log.warning("%s; cut", problem)
            if "\0" in line or (not line.isascii() and _NOT_TEXT.search(line)):
                raise _not_text(name, number, encoding)
            line = line.rstrip("\r\n").replace("\ufeff", "")
            yield normalise_text(line) if compose else line
    except UnicodeError as error:
        raise _not_text(name, number + 1, encoding) from error
    finally:
        if not stream.closed:
            text.detach()


def normalise_text(text: str) -> str:
    """Put text into the form that vocabularies know: NFC, without byte-order marks."""
    return text if text.isascii() else unicodedata.normalize("NFC", text.replace("\ufeff", ""))


def _raw_lines(text: IO[str]) -> Iterator[str]:
    """Yield each line, cut one character past the limit so that the caller can tell."""
    line = text.readline(LINE_LIMIT + 1)
    if "\r" in line and not line.endswith("\n"):
        while "\r" in line:
            *complete_lines, line = line.split("\r")
            yield from complete_lines
            line += text.read(LINE_LIMIT + 1 - len(line))
    while line.lstrip("\ufeff"):
        yield line
        while len(line) > LINE_LIMIT and not line.endswith("\n"):
            line = text.readline(LINE_LIMIT + 1)
        line = text.readline(LINE_LIMIT + 1)


def _not_text(name: str, number: int, encoding: str) -> InputError:
    return InputError(
        f"{name}, line {number}: not {encoding.upper()} text; name its encoding with data.encoding "
        "(--encoding outside training), such as data.encoding=cp1252 or utf-16-le"
    )
