"""The lines and columns of a message. A sentence that is only wrapped counts as one line."""

from collections.abc import Callable

import regex

from seqloom.formats.messages.message import Places
from seqloom.formats.text import UNSPACED, WIDE_PUNCTUATION

_WRAP = (
    r"(?<=\S [^\s]{0,99}[^\s.!?:;] ?)\n(?=\p{Ll}(?![\w-]{0,99}+[:=]))"
    r"|(?<=[^\n]{50}[\p{Ll},] ?)\n(?=[\p{L}\d%{](?![\w-]{0,99}+[:=.)]))"
)
_BREAK = regex.compile(rf"((?!{_WRAP})\n|\r\n?|\t| {{3,}})")
_GAP = regex.compile(
    rf"(?<=[^\s\0]\0*) (?=\0*[^\s\0])"
    rf"|(?<=[{UNSPACED}{WIDE_PUNCTUATION}])(?=[\p{{Han}}\p{{Katakana}}])"
)


def lines_of(text: str) -> list[str]:
    """Cut a text into its lines or cells, and what lies between them."""
    return _BREAK.split(text)


def wrapped(text: str, lines: int, spans_of: Callable[[str], Places] = lambda _: ()) -> str:
    """Break a text into that many lines of about one length, as far as it has the words."""
    if lines < 2:
        return text
    spans = spans_of(text)
    gaps = [x.span() for x in _GAP.finditer(text) if not any(a < x.start() < b for a, b in spans)]
    wanted = (len(text) * number / lines for number in range(1, lines) if gaps)
    chosen = {min(gaps, key=lambda gap: abs(gap[0] - place)) for place in wanted}
    for start, end in sorted(chosen, reverse=True):
        text = f"{text[:start]}\n{text[end:]}"
    return text
