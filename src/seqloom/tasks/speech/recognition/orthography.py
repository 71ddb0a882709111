"""The rules that a new model gets for its transcripts, which depend on how its corpus spells.

What is listed here as an event or as punctuation is dropped. All else spells a word, and stays.
"""

from collections import Counter
from collections.abc import Sequence

import regex

from seqloom.formats.text import UNSPACED
from seqloom.tasks.speech.recognition.normalisation import Normalisation

_LETTER = r"[\p{L}\p{M}\p{N}]"
_SPACED = rf"(?![{UNSPACED}]){_LETTER}"
_SPAN = "{0,300}"  # of characters between two marks; without a limit the time is quadratic

_SOUNDS = (
    "(?i:applau|breath|chuckl|cough|crosstalk|inaudible|indistinct|laugh|music|noise|paus|sigh|"
    "silen|sneez|throat|unclear|unintelligible)"
)
_NAME = rf"(?:(?![{UNSPACED}])[\p{{L}}\p{{M}}_-])+"
_IN_ROUND_BRACKETS = (
    rf"(?!\p{{Lu}}+\)){_NAME}(?: {_NAME})?|"  # one or two words, but not an acronym
    rf"[{UNSPACED}]{{1,4}}|"
    rf"(?=(?:\w+ ){{0,3}}{_SOUNDS})[^()\s]+(?: [^()\s]+){{0,3}}|"
    r"\d*\.[\d.]*|\?+"  # a pause, or doubt
)
"""The events there. Anything else is an aside that is read aloud."""
_EVENTS = [
    rf"\[[^\[\]]*\]|<[^<>\s][^<>]*>|\{{[^{{}}]*\}}|\u3010[^\u3011]{_SPAN}\u3011|\(\([^()]*\)\)",
    rf"(?<!{_SPACED})\((?:{_IN_ROUND_BRACKETS})\)(?!{_SPACED})|\uff08(?:{_IN_ROUND_BRACKETS})\uff09",
    r"^[(\uff08][^()\uff08\uff09]{0,40}[)\uff09]$",
    rf"\*(?:\w+ )?{_SOUNDS}[^*]{{0,40}}\*|\+\+\w+\+\+|[\u2669-\u266c]+",
]

_IN_A_WORD = (
    rf'(?<={_SPACED})\(\p{{L}}+\)|\(\p{{L}}+\)(?={_SPACED})|(?<=\p{{Hebrew}})"(?=\p{{Hebrew}})'
)
_NEVER_IN_A_WORD = (
    r"\.\.+|--+|>>+|(?!['\u2018\u2019])\p{Quotation_Mark}|(?![.,:!?])\p{Terminal_Punctuation}|"
    r"[\p{Ps}\p{Pe}\p{Cc}\u00a1\u00bf\u055d\u0f0b\u0f0c\u200b\u2012-\u2015\u2022\u2026\u30fb\uff65]"
)
_STOPS = (
    rf"[.,:!?](?!'?{_SPACED})|(?<=[{UNSPACED}])[.,:!?\u00b7]|(?<!\d),|,(?!\d)|"
    rf"(?<=\p{{Ll}})[.!?](?=\p{{Lu}}\p{{Ll}})|(?<!{_LETTER})\.(?!\d)"
)
"""The marks that may also be inside a word, as in `3.5`, `ta:ta` and `!xoo`, where they are not."""
_UNREAD = (
    r"^\s*-(?=\p{L})|(?<!\S)-(?=\p{Lu})|(?<!\S)[*_]+(?=\p{L})|(?<=\p{L})[*_]+(?!\S)|"
    r"(?<!\S)(?:(?![#%&@\u00a7\u2030])\p{P})+(?!\S)"
)
"""A speaker's dash, emphasis, and the marks that stand alone and are not read aloud."""
_INSIDE_WORDS = r"[()\u055b\u055c\u055e\u00ad\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069]"
"""What goes without leaving a space: brackets, Armenian's marks of tone, and invisible marks."""

_WORD = regex.compile(rf"{_LETTER}+(?:'{_LETTER}+)*")
_FEWEST_WORDS = 3
_PAIRED_SHARE = 0.8
_DOTLESS_SHARE = 0.2  # Turkish has about 0.6


def normalisation_for(transcripts: Sequence[str]) -> Normalisation:
    text = "\n".join(transcripts)
    letters = "".join(mark for mark in ":?!" if _is_a_letter(mark, text))
    punctuation = [
        *_quotation_marks(text),
        _except(_IN_A_WORD, _NEVER_IN_A_WORD),
        _except(rf"(?<={_SPACED})[{letters}]", _STOPS) if letters else _STOPS,
        _UNREAD,
    ]
    dotless = "I" if _has_dotless_i(text) else r"I(?=\p{L}{0,30}[\u0131\u011f\u011e])"
    before = [("\u0130", "i"), (dotless, "\u0131")]
    return Normalisation(before, [("\u2019", "'"), (_INSIDE_WORDS, "")], _EVENTS, punctuation)


def _except(kept: str, dropped: str) -> str:
    return f"(?:{kept})(*SKIP)(*FAIL)|{dropped}"


def _is_a_letter(mark: str, text: str) -> bool:
    """Tell whether so many words have it inside that it must be a letter at their ends too."""
    words = regex.findall(rf"(?<!\S)\p{{L}}*+[{mark}]\p{{Ll}}\p{{L}}*", text)
    ends = regex.findall(rf"(?m)[{mark}](?:$| \p{{Lu}})", text)
    return len(set(words)) >= _FEWEST_WORDS and 2 * len(words) > len(ends)


def _quotation_marks(text: str) -> list[str]:
    """Tell single quotation marks from the apostrophes that begin and end words, as in `'ama ba'`.

    A pair quotes if it closes after a stop, or opens with a capital inside a sentence. Other pairs
    do if the corpus nearly always pairs them and, for straight ones, mostly has their words bare.
    """
    either = "['\u2018]", "['\u2019]"
    pairs = [(either[0], rf"(?<=[.,!?]){either[1]}"), (r"(?<=[^.!?] )'(?=\p{Lu})", "'")]
    for opening, closing in ("\u2018", "\u2019"), ("'", "'"):
        first, inside, last = _quotation(opening, closing)
        quoted = regex.findall(f"{first}({inside}){last}", text)
        is_paired = len(quoted) >= _PAIRED_SHARE * len(regex.findall(first, text))
        if is_paired and (opening != closing or _are_mostly_bare(quoted, text)):
            pairs.append((opening, closing))
    parts = (_quotation(opening, closing) for opening, closing in pairs)
    return [f"{a}(?={inside}{b})|(?={b})(?<={a}{inside})." for a, inside, b in parts]


def _quotation(opening: str, closing: str) -> tuple[str, str, str]:
    inside = rf"(?:[^'\u2018\u2019\n]|(?<={_LETTER})['\u2019](?={_LETTER})){_SPAN}"
    return rf"(?<!{_LETTER}){opening}(?={_LETTER})", inside, rf"(?<=\S){closing}(?!{_LETTER})"


def _are_mostly_bare(quoted: list[str], text: str) -> bool:
    marked = Counter(_WORD.findall(x.lower())[end] for x in quoted for end in (0, -1))
    everywhere = Counter(_WORD.findall(text.lower() if marked else ""))
    return 2 * sum(everywhere[word] > 2 * count for word, count in marked.items()) > len(marked)


def _has_dotless_i(text: str) -> bool:
    own = text.count("\u0131") + text.count("\u0130")
    return own > _DOTLESS_SHARE * (text.count("i") + text.count("I"))
