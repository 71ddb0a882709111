"""Signs that a translation is wrong, which need no knowledge of its language."""

from collections import Counter

import regex

from seqloom.tasks.translation.text.spans import SpanFinder, has_digits_of

_ENDINGS = {
    "...": r"\.\.\.|\u2026",
    ".": r"[.\u3002\u0964\u06d4\u0589\u1362]",
    "?": r"[?\uff1f\u061f;]",
    "!": r"[!\uff01]",
    ":": r"[:\uff1a]",
}
_AT_END = {name: regex.compile(f"(?:{signs})$") for name, signs in _ENDINGS.items()}
_REPEATED = regex.compile(r"(\p{L}.{1,40}?)(?:\W?\1){2}")
_WORD = regex.compile(r"\p{L}{3,}")
_BRACKETS = ("()", "[]", "{}")
_LENGTH_RATIO = 3
_SLACK = 10


def failed_checks(finder: SpanFinder, source: str, translation: str) -> list[str]:
    before, after = finder.mask(source), finder.mask(translation)
    spans = Counter(span.text for span in before.spans)
    has_failed = {
        "spans": any(translation.count(text) < count for text, count in spans.items())
        or any(x.kind == "placeholders" and x.text not in source for x in after.spans),
        "numbers": not has_digits_of(source, translation),
        "punctuation": _ending(source) != _ending(translation),
        "brackets": any(_unclosed(source, x) != _unclosed(translation, x) for x in _BRACKETS),
        "length": _is_much_longer(source, translation) or _is_much_longer(translation, source),
        "repetition": bool(_REPEATED.search(after.text)) and not _REPEATED.search(before.text),
        "untranslated": source == translation and len(_WORD.findall(before.text)) > 1,
    }
    return [name for name, failed in has_failed.items() if failed]


def _ending(text: str) -> str:
    tail = text.rstrip()[-3:]
    return next((name for name, ending in _AT_END.items() if ending.search(tail)), "")


def _unclosed(text: str, brackets: str) -> int:
    return text.count(brackets[0]) - text.count(brackets[1])


def _is_much_longer(text: str, other: str) -> bool:
    """A script whose characters say more also takes more bytes for them."""
    return len(text) > _LENGTH_RATIO * len(other.encode()) + _SLACK
