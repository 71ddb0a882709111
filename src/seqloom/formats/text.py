"""The one reader of text, and the little that is done to its characters and lines."""

import bz2
import codecs
import csv
import gzip
import lzma
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import webencodings

from seqloom.errors import InputError, log
from seqloom.files import PathLike

LINE_LIMIT = 10_000_000
"""The most characters that one line, or one cell, may have."""
csv.field_size_limit(max(csv.field_size_limit(), LINE_LIMIT))

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
"""The scripts that put no space between words."""

WIDE_PUNCTUATION = r"\u3001-\u303f\uff01-\uff0f\uff1a-\uff20\uff5f-\uff64"
"""The punctuation of Chinese and Japanese, which no space follows."""


class Compression(NamedTuple):
    open: Callable[..., Any]
    compress: Callable[[bytes], bytes]


COMPRESSIONS = {
    ".gz": Compression(gzip.open, partial(gzip.compress, mtime=0)),
    ".bz2": Compression(bz2.open, bz2.compress),
    ".xz": Compression(lzma.open, lzma.compress),
}
_BLOCK_BYTES = 1 << 16
_compose = partial(unicodedata.normalize, "NFC")

# Bytes that cannot be decoded become a surrogate, so that the line that has them can be named.
_MARK_BAD_BYTES = "seqloom.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udc80", error.end))


@contextmanager
def open_bytes(path: PathLike) -> Iterator[Any]:
    """Open a file to read its bytes, unpacked if its name says that it is compressed."""
    compression = COMPRESSIONS.get(Path(path).suffix.lower())
    opener: Any = compression.open if compression else open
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


def read_whole(path: PathLike, encoding: str, most_bytes: int) -> str:
    """Read a file whose lines do not matter, and so may be of any length."""
    with open_bytes(path) as stream:
        content = stream.read(most_bytes + 1)
    if len(content) > most_bytes:
        raise InputError(f"{path} is larger than {most_bytes >> 20} MiB")
    used = webencodings.Encoding(encoding, _text_codec(encoding))
    text, used = webencodings.decode(content, used, errors=_MARK_BAD_BYTES)
    if (place := text.find("\udc80")) >= 0:
        raise _not_text(str(path), text.count("\n", 0, place) + 1, used.name)
    return text


def decode_lines(
    stream: Any, name: str, encoding: str = "utf-8", *, cut: bool = False, compose: bool = True
) -> Iterator[str]:
    """Yield lines without their ends or a leading byte-order mark. `compose` normalises them.

    A byte-order mark at the start overrides the encoding. Only a line feed ends a line, unless
    there is none at all; then carriage returns do. A line past the limit is an error, or with
    `cut` is shortened with a warning.
    """
    blocks = iter(lambda: stream.read1(_BLOCK_BYTES), b"")
    used = webencodings.Encoding(encoding, _text_codec(encoding))
    count = 0
    try:
        pieces, used = webencodings.iter_decode(blocks, used, errors=_MARK_BAD_BYTES)
        for batch in _split_lines(pieces):
            text = "".join(batch)
            lines: Iterable[str] = batch
            if len(text) > LINE_LIMIT or "\0" in text or has_surrogate(text):
                lines = _checked_lines(enumerate(batch, count + 1), name, used.name, cut)
            if "\r" in text or "\ufeff" in text:
                lines = (line.rstrip("\r").lstrip("\ufeff") for line in lines)
            yield from map(normalise_text, lines) if compose else lines
            count += len(batch)
    except UnicodeError as error:
        raise _not_text(name, count + 1, encoding) from error


def normalise_text(text: str) -> str:
    """Put text into the form that vocabularies know: NFC, without byte-order marks."""
    return _compose(text.replace("\ufeff", ""))


def single_spaced(text: str) -> str:
    """Put one space between words, and none around them."""
    if text.isprintable() and "  " not in text:  # of all white space, only the space is printable
        return text.strip()
    return " ".join(text.split())


def cut_at_spaces(line: str, longest: int) -> Iterator[str]:
    """Cut a line into pieces of at most that many characters, before a space where there is one."""
    start = 0
    while len(line) - start > longest:
        end = line.rfind(" ", start + 1, start + longest + 1)
        end = start + longest if end < 0 else end
        yield line[start:end]
        start = end
    yield line[start:]


def has_surrogate(text: str) -> bool:
    """Tell whether it has half of a surrogate pair, which is how undecodable bytes show."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def plain_name(name: str) -> str:
    """Fold the ways in which people write one name: `Source Text`, `source_text`."""
    return " ".join(name.casefold().replace("_", " ").split())


def text_line(labels: list[str]) -> str:
    """Write the label of a whole text, with spaces for any line breaks in it."""
    (label,) = labels
    return " ".join(label.splitlines())


def words_line(labels: list[str]) -> str:
    """Write a field for each word. White space inside a label becomes an underscore."""
    return " ".join("_".join(label.split()) for label in labels)


def _text_codec(encoding: str) -> codecs.CodecInfo:
    try:
        "".encode(encoding)  # this also refuses the codecs that are not for text, such as base64
    except (LookupError, ValueError) as error:
        raise InputError(f"data.encoding: {error}") from error
    return codecs.lookup(encoding)


def _split_lines(pieces: Iterable[str]) -> Iterator[list[str]]:
    """Yield the lines that each piece ends. A long one is cut one character past the limit."""
    end = ""  # what ends a line, once that is known
    pending = ""
    is_skipping = False  # over the rest of a line that was cut
    for piece in pieces:
        pending += piece
        if not end and ("\n" in piece or len(pending) > LINE_LIMIT):
            end = "\r" if "\r" in pending and "\n" not in pending[: LINE_LIMIT + 1] else "\n"
        elif not end or (end not in piece and len(pending) <= LINE_LIMIT):
            continue
        may_be_long = len(pending) > LINE_LIMIT
        *lines, pending = pending.split(end)
        if is_skipping and lines:
            is_skipping = False
            del lines[0]
        yield [line[: LINE_LIMIT + 1] for line in lines] if may_be_long else lines
        if len(pending) > LINE_LIMIT:
            if not is_skipping:
                yield [pending[: LINE_LIMIT + 1]]
            is_skipping = True
            pending = ""
    *lines, last = pending.split(end or "\r")
    yield lines
    if last.lstrip("\ufeff") and not is_skipping:
        yield [last]


def _checked_lines(
    numbered: Iterable[tuple[int, str]], name: str, encoding: str, cut: bool
) -> Iterator[str]:
    """Pass the lines on, up to the first that is at fault."""
    for number, line in numbered:
        if len(line) > LINE_LIMIT:
            problem = f"{name}, line {number}: longer than {LINE_LIMIT:,} characters"
            if not cut:
                raise InputError(f"{problem}; break it into shorter lines")
            log.warning("%s; cut", problem)
        if has_surrogate(line):
            raise _not_text(name, number, encoding)
        if "\0" in line:
            raise InputError(
                f"{name}, line {number}: it has a NUL character, which text never does; remove "
                "it or, if the file is UTF-16 without a byte-order mark, set "
                "data.encoding=utf-16-le (--encoding outside training)"
            )
        yield line


def _not_text(name: str, number: int, encoding: str) -> InputError:
    return InputError(
        f"{name}, line {number}: not {encoding.upper()} text; name its encoding with data.encoding "
        "(--encoding outside training), such as data.encoding=cp1252 or utf-16-le"
    )
