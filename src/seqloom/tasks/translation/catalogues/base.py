"""What the formats have in common: their units, and saving a file as it was found."""

import codecs
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import webencodings

from seqloom.data.text import COMPRESSIONS, open_bytes
from seqloom.errors import InputError
from seqloom.files import PathLike, writing

Translate = Callable[[list[str]], list[str]]

CATALOGUE_BYTES = 1 << 27
"""The size of the largest PO or XLIFF file, which is held whole. TMX is read as a stream."""

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_BREAK = re.compile(r"(\n|\t| {3,})")  # between lines, or between columns


class Variant(NamedTuple):
    language: str
    """It is empty if the file does not say."""
    text: str


class Unit(NamedTuple):
    """A finished translation: one text in two languages or more, the original first."""

    line: int
    variants: Sequence[Variant]


class Catalogue(ABC):
    """A file of messages, some of which may lack a translation."""

    target_language: str

    def __init__(self, path: str) -> None:
        self.path = path
        with open_bytes(path) as stream:
            self.content: bytes = stream.read(CATALOGUE_BYTES + 1)
        if len(self.content) > CATALOGUE_BYTES:
            raise InputError(f"{path} is larger than {CATALOGUE_BYTES >> 20} MiB; split it up")

    @abstractmethod
    def units(self) -> Iterator[Unit]: ...

    @abstractmethod
    def fill(self, output: PathLike, translate: Translate, language: str | None) -> int:
        """Write it with the missing translations, marked for review. Return how many there were."""

    def _decode(self, encoding: str) -> str:
        """Return the file's text. A byte-order mark overrides the encoding that it declares."""
        try:
            declared = webencodings.Encoding(encoding, codecs.lookup(encoding))
            text, self._encoding = webencodings.decode(self.content, declared, errors="strict")
        except UnicodeDecodeError as error:
            line = self.content.count(b"\n", 0, error.start) + 1
            raise InputError(
                f"{self.path}, line {line}: not {error.encoding.upper()} text, as it declares"
            ) from error
        except (LookupError, ValueError, TypeError) as error:
            raise InputError(f"{self.path}: cannot read text in {encoding}") from error
        return text

    def _save(self, output: PathLike, text: str, errors: str = "strict") -> None:
        """Write text with the encoding and the byte-order mark that `_decode` found."""
        mark = next((mark for mark in _MARKS if self.content.startswith(mark)), b"")
        try:
            content = mark + webencodings.encode(text, self._encoding, errors)
        except UnicodeEncodeError as error:
            raise InputError(
                f"{self.path} is in {self._encoding.name}, which has no {text[error.start]!r}; "
                "convert it to UTF-8 first"
            ) from error
        pack = COMPRESSIONS.get(Path(output).suffix.lower())
        with writing(output) as stream:
            if pack:
                with pack(stream, "wb") as packed:
                    packed.write(content)
            else:
                stream.write(content)


def translate_in_layout(
    texts: Sequence[str], translate: Translate, keeps_lines: Sequence[bool]
) -> list[str]:
    """Translate texts, leaving the white space around each and, where asked, inside it."""
    layouts = [
        _BREAK.split(text) if by_line else [text]
        for text, by_line in zip(texts, keeps_lines, strict=True)
    ]
    cores = list(dict.fromkeys(part.strip() for parts in layouts for part in parts))
    translations = dict(zip(cores, translate(cores), strict=True))

    def translated(part: str) -> str:
        core = part.strip()
        return part.replace(core, translations[core] or core, 1)

    return ["".join(map(translated, parts)) for parts in layouts]
