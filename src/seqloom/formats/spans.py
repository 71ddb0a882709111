"""The one rule that cuts raw text into words, and the placing of labelled spans on those."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from seqloom.formats.text import UNSPACED, normalise_text

_RUN = rf"[\pL\d--{UNSPACED}\u30fc][\pL\d\pM\xad\u200c\u200d--{UNSPACED}]*+"
_GRAPHEME = regex.compile(r"\p{Regional_Indicator}{1,2}|\X")  # \X is slow on a row of flags
_WORD = regex.compile(
    rf"""https?://[!-~]*[a-zA-Z\d/]
    | (?:\p{{Lu}}\pM*\.){{2,9}}(?!\w)                       # U.S.
    | \p{{Lu}}\pM*\.(?=\s\p{{Lu}})                          # J. Smith
    | ['\u2019](?:\p{{Ll}}{{1,2}}|S)(?!\w)                  # the end of Acme's
    | (?:(?<!\w)[@\#]|[DMNO]['\u2019](?=\p{{Lu}}))?         # @acme, O'Brien
      (?P<capital>(?=\p{{Lu}}))? {_RUN}
      (?:(?: [&_] | (?<=\d)[,:](?=\d)                       # AT&T, 1,500
           | \.(?!(?<=[\p{{Ll}}\pM]\.)\p{{Lu}})             # acme.com, but not Oslo.Then
           | -(?(capital)(?!\p{{Ll}})|(?!\p{{Lu}}))         # Jean-Paul, but not Oslo-based
      ) {_RUN}){{0,20}}
    | (?![\s\p{{Cc}}\p{{Cf}}])(?:{_GRAPHEME.pattern})""",
    regex.VERBOSE | regex.VERSION1,
)
"""It joins what corpora of tokens join, since their models learn only where a word begins."""
_COUNTED_VARIOUSLY = regex.compile(r"[\r\pM\p{Cf}\u1100-\u11ff\U00010000-\U0010ffff]")

COUNTINGS = (
    "characters",
    "UTF-16 units",
    "characters, with CR LF as one",
    "UTF-16 units, with CR LF as one",
    "grapheme clusters",
)
"""What offsets may count, the commonest first. No file says which."""

Offsets = NDArray[np.int64]


class Span(NamedTuple):
    start: int
    end: int
    label: str
    quote: str
    """Its text, if the file repeats that."""


class Placed(NamedTuple):
    words: range
    is_widened: bool
    is_odd: bool
    """Whether it has anything but a whole word of letters or digits at either end."""


def cut_words(text: str) -> Iterator[str]:
    """Cut at white space and punctuation, and after each character of a script without spaces."""
    return (word[0] for word in _WORD.finditer(text))


def word_bounds(text: str) -> Offsets:
    """Return the start and the end of each of those words, as (words, 2)."""
    return np.fromiter((x.span() for x in _WORD.finditer(text)), np.dtype((np.int64, 2)))


def place_spans(text: str, spans: Sequence[Span]) -> dict[str, list[Placed | None]]:
    """Place the spans by each counting that may matter. One that cannot be so counted is None."""
    starts, ends = word_bounds(text).T.copy()

    def place(span: Span, places: Offsets) -> Placed | None:
        if not span.start <= span.end < len(places):
            return None
        start, end = places[span.start], places[span.end]
        if span.quote and _bare(span.quote) != _bare(text[start:end]):
            return None
        words = range(ends.searchsorted(start, "right"), starts.searchsorted(end))
        if not words or start == end:
            return Placed(range(0), False, True)
        is_widened = starts[words[0]] < start or ends[words[-1]] > end
        are_plain = all(text[starts[x]].isalnum() for x in (words[0], words[-1]))
        return Placed(words, is_widened, is_widened or not are_plain)

    return {
        counting: [place(span, places) for span in spans]
        for counting, places in zip(COUNTINGS, _places_in(text), strict=False)
    }


def _places_in(text: str) -> Iterator[Offsets]:
    """Yield, for each counting, the character at which each offset is."""
    characters = np.arange(len(text) + 1)
    yield characters
    if _COUNTED_VARIOUSLY.search(text):
        codes = np.frombuffer(f"{text} ".encode("utf-32-le"), "<u4")
        is_pair = codes > 0xFFFF
        ends_crlf = (codes == ord("\n")) & (np.roll(codes, 1) == ord("\r"))
        for widths in 1 + is_pair, 1 - ends_crlf, 1 + is_pair - ends_crlf:
            yield characters.repeat(widths)
        yield np.array([0, *accumulate(map(len, _GRAPHEME.findall(text)))])


def _bare(text: str) -> str:
    """Label Studio's quotations lose white space, and spell a line break with a backslash."""
    return "".join(normalise_text(text).replace("\\n", "").split())
