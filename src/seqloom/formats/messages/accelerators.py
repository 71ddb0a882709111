"""The `&` or `_` before the letter that opens a menu, which no model should have to place."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import regex

from seqloom.formats.messages.message import Places
from seqloom.formats.text import UNSPACED

_LONGEST_LABEL = 120
_BEFORE, _AFTER = r"""(?<![^\s("'>/-])""", r"(?![\w=;(&]|\.\w)"
_CERTAIN = regex.compile(
    rf"{_BEFORE}(?:(?!\p{{Lu}}+&\p{{Lu}}+\b)\p{{L}}*+(?P<mark>&)[^\W_]++"
    rf"|(?P<mark>_)\p{{Lu}}\p{{L}}*+|\p{{Lu}}\p{{Ll}}*+(?P<mark>_)\p{{Ll}}++){_AFTER}"
)
_DOUBTFUL = regex.compile(rf"{_BEFORE}\p{{Ll}}*+(?P<mark>_)\p{{Ll}}++{_AFTER}")
"""It may as well be a name in a program."""
_CODE = regex.compile(
    r"<[^<>]*+>|\{[^{}]*+\}|`[^`]*+`|(?<![^\s<>])[^\s<>]*?(?:[%$=\\]|://|--|/[^\s<>]*[/.]\w)[^\s<>]*+"
)
"""Tags, placeholders, flags, paths and links have no accelerator in them."""
_APPENDED = regex.compile(r" ?\([&_]\w\)")
_ENDING = regex.compile(r"(?r)[\s.:\u2026\uff1a]*\Z")
_KEY = regex.compile(rf"[^\W_{UNSPACED}\p{{Hangul}}]")
_UNSPACED = regex.compile(rf"[{UNSPACED}\p{{Hangul}}]")


@dataclass(frozen=True)
class Accelerators:
    """How one catalogue marks them."""

    has_underscores: bool

    @classmethod
    def among(cls, texts: Iterable[str]) -> Self:
        labels = [text for text in texts if "_" in text and len(text) <= _LONGEST_LABEL]
        certain = sum(_mark_in(text, _CERTAIN, "_") >= 0 for text in labels)
        return cls(2 * certain > sum(_mark_in(text, _DOUBTFUL, "_") >= 0 for text in labels))

    def take(self, text: str) -> tuple[str, str]:
        """Return the text without its mark, and the mark with its letter if it had one."""
        if len(text) > _LONGEST_LABEL:
            return text, ""
        place = _mark_in(text, _CERTAIN, "&")
        if place < 0 and self.has_underscores:
            place = max(_mark_in(text, pattern, "_") for pattern in (_CERTAIN, _DOUBTFUL))
        if place < 0:
            return text, ""
        return text[:place] + text[place + 1 :], text[place : place + 2]

    def without(self, source: str, target: str) -> tuple[str, str]:
        """Take them out of a pair that is to be trained on."""
        source, key = self.take(source)
        if not key:
            return source, target
        target, count = _APPENDED.subn("", target, 1)
        mark = None if count else regex.search(rf"{key[0]}(?=[^\W_])", _without_code(target))
        return source, target[: mark.start()] + target[mark.end() :] if mark else target


def put_back(key: str, text: str, spans: Places) -> str:
    """Mark the same letter, if possible at the start of a word, or else the first letter.

    A script that is not typed letter by letter gets the key in brackets, as in `(&F)`.
    """
    mark, letter = key[0], key[1]
    text = regex.sub(
        rf"(?<!{mark}){mark}(?=[^\W_])",
        lambda stray: stray[0] if _is_inside(stray.start(), spans) else " ",
        text,
    )
    places = [x.start() for x in _KEY.finditer(text) if not _is_inside(x.start(), spans)]
    if not places or _UNSPACED.search(text):
        end = _ENDING.search(text).start()
        return f"{text[:end]}({mark}{letter.upper()}){text[end:]}"
    same = [place for place in places if text[place].lower() == letter.lower()]
    place = min(same, key=lambda place: text[place - 1 : place].isalpha(), default=places[0])
    return text[:place] + mark + text[place:]


def _mark_in(text: str, pattern: regex.Pattern[str], mark: str) -> int:
    """Find the mark of a text that has only one, or return -1."""
    text = _without_code(text)
    if text.replace(2 * mark, "").count(mark) != 1:
        return -1
    return next((x.start("mark") for x in pattern.finditer(text) if x["mark"] == mark), -1)


def _without_code(text: str) -> str:
    return _CODE.sub(lambda code: " " * len(code[0]), text)


def _is_inside(place: int, spans: Places) -> bool:
    return any(start <= place < end for start, end in spans)
