"""What the formats have in common: their units, and saving a file as it was found."""

import codecs
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import webencodings

from seqloom.errors import InputError
from seqloom.files import PathLike
from seqloom.formats.languages import are_different, common_names, language_part
from seqloom.formats.messages.filler import Filler
from seqloom.formats.messages.message import Filling, Finished
from seqloom.formats.text import open_bytes

NOTE_AUTHOR = "seqloom"

CATALOGUE_BYTES = 1 << 27
"""The size of the largest PO or XLIFF file, which is held whole. TMX is read as a stream."""

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_CODE_IN_NAME = re.compile(r"(?:^|\.)([a-z]{2}(?:[-_][A-Z]\w{1,3})?)\.(?:po|xlf|xliff)\b")


class Variant(NamedTuple):
    language: str
    """It is empty if the file does not say."""
    text: str


class Unit(NamedTuple):
    """One text in its languages, the original first. An unfinished one has fewer than two."""

    line: int
    variants: Sequence[Variant]


class Catalogue(ABC):
    """A file of messages, some of which may lack a translation."""

    source_language: str
    target_language: str
    """Each is empty if the file does not say."""

    def __init__(self, path: str, content: bytes | None = None) -> None:
        """Read the file, unless its content is given."""
        self.path = path
        if content is None:
            with open_bytes(path) as stream:
                content = stream.read(CATALOGUE_BYTES + 1)
        self.content: bytes = content
        if len(self.content) > CATALOGUE_BYTES:
            raise InputError(f"{path} is larger than {CATALOGUE_BYTES >> 20} MiB; split it up")

    @abstractmethod
    def units(self) -> Iterator[Unit]: ...

    @abstractmethod
    def sources(self) -> Iterator[str]: ...

    @abstractmethod
    def finished(self) -> Iterator[Finished]:
        """Yield its translations exactly as they are, for a memory."""

    @abstractmethod
    def filled(self, filler: Filler) -> tuple[bytes, list[Filling]]:
        """Return its content with the missing translations, and what each such entry got."""

    def merged_with(self, earlier: Self) -> Self:
        """Return a catalogue that has these messages, and what people wrote in an earlier one."""
        for role in "source_language", "target_language":
            ours, theirs = getattr(self, role), getattr(earlier, role)
            if are_different(ours, theirs):
                raise InputError(
                    f"{self.path} has {ours} where {earlier.path} has {theirs}, so the two cannot "
                    "be merged; choose another output"
                )
        merged = type(self)(earlier.path, self._merged_content(earlier))
        merged.source_language = merged.source_language or earlier.source_language
        merged.target_language = (
            merged.target_language or earlier.target_language or self.target_language
        )
        return merged

    def name_language_after(self, output: PathLike) -> None:
        """Where the file states no target language, take one from a name such as `fr.po`."""
        names = (language_of_name(name) for name in (output, self.path))
        self.target_language = self.target_language or next(filter(None, names), "")

    @abstractmethod
    def _merged_content(self, earlier: Self) -> bytes: ...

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

    def _encode(self, text: str, errors: str = "strict") -> bytes:
        """Give text the encoding and the byte-order mark that `_decode` found."""
        mark = next((mark for mark in _MARKS if self.content.startswith(mark)), b"")
        try:
            return mark + webencodings.encode(text, self._encoding, errors)
        except UnicodeEncodeError as error:
            raise InputError(
                f"{self.path} is in {self._encoding.name}, which has no {text[error.start]!r}; "
                "convert it to UTF-8 first"
            ) from error


def language_of_folder(path: PathLike) -> str:
    """Django leaves a PO file's language blank, and gettext itself goes by the folder."""
    folder = Path(path).absolute().parent
    return folder.parent.name if folder.name == "LC_MESSAGES" else ""


def language_of_name(path: PathLike) -> str:
    """Find the code in `fr.po`, `messages.pt_BR.xlf` or `fr/LC_MESSAGES/x.po`."""
    named = _CODE_IN_NAME.search(Path(path).name)
    code = named[1] if named and language_part(named[1]) in common_names() else ""
    return language_of_folder(path) or code
