"""What the documents share: a translation replaces stretches of text, and nothing between them."""

import codecs
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import webencodings

from seqloom.errors import InputError, first_few, log
from seqloom.formats.messages.filler import Filler
from seqloom.formats.messages.message import Filling
from seqloom.formats.messages.plurals import plural_forms
from seqloom.formats.text import open_bytes, read_whole
from seqloom.formats.translatable.units import Stretch, Unit

DOCUMENT_BYTES = 1 << 24

Edit = tuple[int, int, str]
"""A stretch, and the text that takes its place."""

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_HEAD_BYTES = 2048


class Document(ABC):
    declaration: ClassVar[bytes] = b"(?!)"
    """Matches the name of the encoding in a file that declares one."""
    errors: ClassVar[str] = "xmlcharrefreplace"
    """What becomes of a character that the encoding lacks."""

    def __init__(self, path: str, encoding: str) -> None:
        self.path = path
        with open_bytes(path) as stream:
            head = stream.read(_HEAD_BYTES)
        declared = re.search(self.declaration, head)
        self.is_declared = bool(declared)
        if declared and (known := webencodings.lookup(declared[1].decode())):
            encoding = encoding if known.name.startswith("utf-16") else known.codec_info.name
        self.text = read_whole(path, encoding, DOCUMENT_BYTES)
        if "\0" in self.text:
            line = self.line_at(self.text.index("\0"))
            raise InputError(f"{path}, line {line}: it has a NUL character, which text never does")
        self._mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
        given = webencodings.Encoding(encoding, codecs.lookup(encoding.removesuffix("-sig")))
        self.encoding = webencodings.decode(self._mark, given)[1]

    @abstractmethod
    def units(self) -> Iterable[Unit]: ...

    def plurals(self) -> Iterable[Sequence["PluralForm"]]:
        """Yield the forms of each message that has an entry for each of them."""
        return ()

    def language_code(self, language: str) -> Edit | None:
        """Say how the document comes to state that it is in that language."""
        return None

    def numbered_units(self) -> Iterator[tuple[int, Unit]]:
        """Yield the units in their order, each after its line."""
        line, counted = 1, 0
        for unit in sorted(self.units(), key=lambda unit: unit.runs[0]):
            start = unit.runs[0][0]
            line, counted = line + self.text.count("\n", counted, start), start
            yield line, unit

    def filled(self, filler: Filler) -> tuple[bytes, list[Filling]]:
        self.text = edited(self.text, [*self._plural_edits(filler.language)])
        lines, units = [], []
        for line, unit in self.numbered_units():
            lines.append(line)
            units.append(unit)
        fillings = filler.fill([unit.message for unit in units])
        warn_of_failures(self.path, zip(lines, fillings, strict=True))
        edits: list[Edit] = []
        for (message, runs, whole), filling in zip(units, fillings, strict=True):
            if filling.written:
                edits.append((*whole, filling.written))
            elif filling.text != message.text:
                texts = message.spelled(filling.text) or ()
                edits += [(*run, text) for run, text in zip(runs, texts, strict=True)]
        if edits and filler.language and (code := self.language_code(filler.language)):
            edits.append(code)
        return self.encoded(edited(self.text, edits)), fillings

    def encoded(self, text: str) -> bytes:
        try:
            return self._mark + webencodings.encode(text, self.encoding, self.errors)
        except UnicodeEncodeError as error:
            raise InputError(
                f"{self.path} is in {self.encoding.name}, which has no {text[error.start]!r}; "
                "convert it to UTF-8 first"
            ) from error

    def line_at(self, place: int) -> int:
        return self.text.count("\n", 0, place) + 1

    def _plural_edits(self, language: str) -> Iterator[Edit]:
        """Add the entries that the language needs, as copies of `other`, and drop the needless."""
        for entries in self.plurals():
            given = {entry.name: entry for entry in entries}
            texts = {name: self.text[slice(*x.place)] for name, x in given.items()}
            forms = plural_forms(texts, language, entries[0].is_ordinal)
            added = ""
            for name, source in forms.items():
                if name not in given:
                    added += given[source].renamed(name) + given[source].separator
                elif name != source:
                    yield *given[name].place, given[source].renamed(name)
            if added:
                yield given["other"].place[0], given["other"].place[0], added
            yield from ((*x.with_separator, "") for name, x in given.items() if name not in forms)


class PluralForm(NamedTuple):
    name: str
    place: Stretch
    with_separator: Stretch
    """All that goes if the entry is dropped."""
    separator: str
    """What is to stand between it and a new entry."""
    renamed: Callable[[str], str]
    is_ordinal: bool = False


def edited(text: str, edits: Iterable[Edit]) -> str:
    parts = []
    done = 0
    for start, end, new in sorted(edits, key=lambda edit: edit[:2]):
        parts += [text[done:start], new]
        done = end
    return "".join([*parts, text[done:]])


def warn_of_failures(path: str, by_line: Iterable[tuple[int, Filling]]) -> None:
    """A file that has no place for notes gets them as warnings."""
    lines_by_check: dict[str, list[int]] = {}
    for line, filling in by_line:
        for name in filling.failed:
            lines_by_check.setdefault(name, []).append(line)
    for name, lines in sorted(lines_by_check.items()):
        log.warning(
            "%s: translations that failed the check %s: %d (line %s)",
            path,
            name,
            len(lines),
            first_few(lines),
        )
