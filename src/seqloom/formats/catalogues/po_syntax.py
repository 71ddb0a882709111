"""The entries of a PO file, each with the lines that it lies on.

The libraries for this format rewrap what they write and keep no positions, so with them a file
could not be added to and otherwise left as it is.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from seqloom.errors import InputError

OBSOLETE = re.compile(r"\s*#~ ?")

_STRING = re.compile(r'"((?:[^"\\]|\\.)*+)"')
_KEYWORD = re.compile(
    r"\s*(?:(msgctxt|msgid_plural|msgid|msgstr)\b(?:(?<=msgstr)\s*\[\s*(\d{1,2})\s*\])?)?"
)
_STRINGS = re.compile(rf"(?:\s*{_STRING.pattern})*+\s*")
_ESCAPE = re.compile(r'((?:\\(?:[0-7]{1,3}|x[0-9a-fA-F]{1,2})"*+)++)|\\(.)|"')
_ESCAPED = dict(zip("ntrvbf\\\"a'?", "\n\t\r\v\b\f\\\"\a'?", strict=True))
_ESCAPES = {code: f"\\{code:03o}" for code in (*range(32), 127)}
_ESCAPES |= {ord(_ESCAPED[letter]): f"\\{letter}" for letter in 'ntr\\"'}
_FORM = "msgstr[N]"
_FOLLOWERS = {
    "": ("msgid", "msgctxt"),
    "msgctxt": ("msgid",),
    "msgid": ("msgstr", "msgid_plural"),
    "msgid_plural": (_FORM,),
    "msgstr": (),
    _FORM: (_FORM,),
}
"""The keywords that may come after each within one entry."""


class Field(NamedTuple):
    text: str
    lines: slice


@dataclass
class Entry:
    """A message, with its lines counted from 0."""

    first_line: int
    """That of its first comment, if it has any."""
    flags: list[str] = field(default_factory=list)
    fields: dict[str, Field] = field(default_factory=dict)
    """By keyword, such as `msgid` or `msgstr[1]`, in the order of the file."""
    is_obsolete: bool = False

    def text(self, keyword: str) -> str:
        return self.fields[keyword].text if keyword in self.fields else ""

    @property
    def key(self) -> tuple[str | None, str]:
        return self.text("msgctxt") if "msgctxt" in self.fields else None, self.text("msgid")

    @property
    def start(self) -> int:
        """Its first line that is no comment."""
        return next(iter(self.fields.values())).lines.start

    @property
    def lines(self) -> slice:
        return slice(self.first_line, max(x.lines.stop for x in self.fields.values()))

    @property
    def is_plural(self) -> bool:
        return "msgid_plural" in self.fields

    @property
    def forms(self) -> list[str]:
        """Its translation, or those of its plural forms."""
        if not self.is_plural:
            return [self.text("msgstr")]
        numbers = [int(keyword[7:-1]) for keyword in self.fields if keyword.endswith("]")]
        return [self.text(f"msgstr[{number}]") for number in range(max(numbers, default=0) + 1)]

    @property
    def is_finished(self) -> bool:
        return all(self.forms) and "fuzzy" not in self.flags

    @property
    def fault(self) -> str:
        """Say what part it lacks, if any, and on which line."""
        keywords = list(self.fields)
        first, last = keywords[0], keywords[-1]
        if _kind(first) not in _FOLLOWERS[""]:
            return f"line {self.start + 1}: this {_kind(first)} has no msgid of its own"
        if not last.startswith("msgstr"):
            line = self.fields[last].lines.start + 1
            return f"line {line}: this {last} has no {_FOLLOWERS[last][0]} after it"
        return ""


def parse_entries(lines: Sequence[str], encoding: str, path: str) -> Iterator[Entry]:
    """Yield every entry, the header included. Escaped bytes are in the file's `encoding`."""
    entry: Entry | None = None
    pieces: dict[str, list[tuple[int, str]]] = {}

    def finish() -> Iterator[Entry]:
        if entry and pieces:
            for keyword, own in pieces.items():
                text = _unescaped([piece for _, piece in own], encoding)
                entry.fields[keyword] = Field(text, slice(own[0][0], own[-1][0] + 1))
            yield entry

    for number, line in enumerate(lines):
        if not line.strip():
            continue
        obsolete = OBSOLETE.match(line)
        keyword, strings = _parse_line(line[obsolete.end() :] if obsolete else line)
        last = next(reversed(pieces), "")
        if strings is not None and not keyword and last:
            pieces[last] += [(number, string) for string in strings]
            continue
        if not keyword and not line.lstrip().startswith("#"):
            is_unclosed = re.sub(r"\\.", "", line).count('"') % 2
            problem = "a string has no closing quote" if is_unclosed else "this is not valid"
            raise InputError(f"{path}, line {number + 1}: {problem} in a PO file")
        if not entry or (last and (_kind(keyword) not in _FOLLOWERS[_kind(last)])):
            yield from finish()
            entry, pieces = Entry(number), {}
        if keyword in pieces:
            raise InputError(f"{path}, line {number + 1}: this entry already has a {keyword}")
        if keyword:
            entry.is_obsolete = bool(obsolete)
            pieces[keyword] = [(number, string) for string in strings or [""]]
        elif line.lstrip().startswith("#,"):
            entry.flags += line.replace(",", " ").split()[1:]
    yield from finish()


def string_literal(text: str) -> str:
    return f'"{text.translate(_ESCAPES)}"'


def _parse_line(line: str) -> tuple[str, list[str] | None]:
    """Return a line's keyword, if any, and its strings, or None if it is no line of strings."""
    keyword = _KEYWORD.match(line)
    assert keyword is not None
    strings = _STRINGS.match(line, keyword.end())
    assert strings is not None
    found = _STRING.findall(strings[0])
    rest = line[strings.end() :]
    if (rest and not (found and rest.startswith("#"))) or not (found or keyword[1]):
        return "", None
    return (keyword[1] or "") + (f"[{int(keyword[2])}]" if keyword[2] else ""), found


def _kind(keyword: str) -> str:
    return _FORM if keyword.endswith("]") else keyword


def _unescaped(strings: Sequence[str], encoding: str) -> str:
    """Join strings. The escaped bytes of one character may lie in two of them."""

    def resolved(escape: re.Match[str]) -> str:
        if escape[0] == '"':
            return ""
        if not escape[1]:
            return _ESCAPED.get(escape[2], escape[0])
        codes = escape[1].replace('"', "").split("\\")[1:]
        content = bytes(int(x[1:], 16) if x[0] == "x" else int(x, 8) & 255 for x in codes)
        return content.decode(encoding, "replace")

    return _ESCAPE.sub(resolved, '"'.join(strings))
