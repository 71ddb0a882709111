"""The parts of a line that pass through translation unchanged: finding them, and putting them back.

The CTranslate2 export has a copy of this, so it needs only `masks`, `spaces` and `regex`.
"""

import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any, NamedTuple

import regex

from seqloom.tasks.translation.text.masks import MARK, Masked, Span
from seqloom.tasks.translation.text.spaces import spaced

NUMBER = r"\d++(?:[.,:/'\u00a0\u202f-]\d++)*+"
LONG_NUMBER_DIGITS = 4

_ALWAYS = r"(?P<controls>[\x00-\x08\x0e-\x1b]++)"  # the model can write none, and one is the mark
_PERCENTAGE = regex.compile(r"%\d|(?<=\d ?)%")
_EXACT_KINDS = ("links", "emails", "placeholders", "tags", "markup")
"""One of these that the model wrote itself can only be wrong."""
_FRAGILE_KINDS = ("links", "emails", "placeholders", "numbers", "paths", "patterns")
"""Text that touches one of these can change what it means."""
_SYNTAX = {"placeholders": "%{}<>", "tags": "{}<>", "markup": "*[]"}
_LETTER = regex.compile(r"\p{L}")
_DIGIT = regex.compile(r"\d")
_CASED = regex.compile(r"\p{LC}")
_WORDS_IN_CAPITALS = regex.compile(r"\p{Lu}{4}\W++\p{Lu}|\p{Lu}\W++\p{Lu}{4}")
_SENTENCE_START = regex.compile(r"(?:^[^\w\0]*+|[.!?]\s++)\p{Ll}|\bi\b")
_SHORT_NUMBER = regex.compile(rf"(?:(?<![a-zA-Z])[a-zA-Z]{{1,30}})?{NUMBER}[A-Z]{{0,9}}")
_PLAIN_WORDS = regex.compile(r"\p{L}[\p{L}\p{M} ,.:!?'\u2019-]*+")
_OPENS_CODE = regex.compile(r"(?i)<(?:code|kbd|samp|tt|var)\b")
_CONTEXT = 200

Terms = Callable[[str], Iterable[tuple[int, int, str]]]
"""Finds the start, the end and the translation of each of a glossary's terms in a line."""


@dataclass(frozen=True)
class Protection:
    """All that decides what is protected in a model's sources."""

    patterns: dict[str, str]
    """By kind, in the order in which they are tried at one place."""
    own_patterns: Sequence[str] = ()
    """The user's, which come before those."""
    hint: str = ""
    """A line without a match has none of those kinds. It is quicker to find."""
    rewritten: Sequence[str] = ()
    """The separators of the numbers that the model writes in another way."""
    is_on: bool = True
    copies_wordless: bool = True
    keeps_digits: bool = False
    folds_capitals: bool = False
    copies_enclosed: bool = False
    """A published model tends to take the words between two sentinels for a name."""


class _Place(NamedTuple):
    start: int
    end: int
    span: Span


class SpanFinder:
    """Finds spans, and the terms of a glossary."""

    def __init__(self, protection: Protection, timed: Callable[[str], Any] | None = None) -> None:
        """`timed(text)` is a context that yields the seconds which a pattern may take."""
        self.protection = protection
        self._timed = timed or (lambda _: nullcontext())
        named = (f"(?P<{kind}>{pattern})" for kind, pattern in protection.patterns.items())
        with self._timed(""):
            self._pattern = regex.compile("|".join([_ALWAYS, *named]))
            self._hint = regex.compile(protection.hint)
            self._own = list(map(regex.compile, protection.own_patterns))
        self._is_on = protection.is_on

    def mask(self, line: str, terms: Terms | None = None, with_numbers: bool = False) -> Masked:
        """Mask a line. A term gives way to a span, unless it has the whole of that span in it.

        `with_numbers` masks the short numbers too. A sentence in capitals loses them.
        """
        if not self._is_on and not terms:
            return Masked(line)
        places = list(self._find(line))
        if terms:
            found = [_Place(start, end, Span(text, "glossary")) for start, end, text in terms(line)]
            places = _without_overlaps(found + places)
        if with_numbers:
            blanked = list(line)
            for start, end, _ in places:
                blanked[start:end] = MARK * (end - start)
            numbers = _SHORT_NUMBER.finditer("".join(blanked))
            places = sorted(
                places + [_Place(x.start(), x.end(), Span(x[0], "digits")) for x in numbers]
            )
        masked = _masked(line, places)
        text = masked.text
        if self.protection.folds_capitals and text.isupper() and _WORDS_IN_CAPITALS.search(text):
            plain = _SENTENCE_START.sub(lambda start: start[0].upper(), text.lower())
            return replace(masked, text=plain, was_in_capitals=True)
        return masked

    def places(self, text: str) -> list[tuple[int, int]]:
        return [(start, end) for start, end, _ in self._find(text)]

    def has_lost_digits(self, source: Masked, translation: Masked) -> bool:
        """Tell whether a short number is gone, of a model whose corpus keeps them."""
        return self.protection.keeps_digits and not has_digits_of(source.text, translation.text)

    def mask_pair(self, source: str, target: str, most: int) -> tuple[Masked, Masked, list[int]]:
        """Mask the spans that both sides have, up to `most`, so that none is seen to be dropped.

        The list says which of the source's spans each of the target's is.
        """
        if not self._is_on or MARK in source or MARK in target:
            return Masked(source), Masked(target), []
        in_source: list[_Place] = []
        in_target: list[_Place] = []
        rest = target
        for place in islice(self._find(source), most):
            if (start := _find_whole(place.span, rest)) >= 0:
                end = start + len(place.span.text)
                in_source.append(place)
                in_target.append(_Place(start, end, place.span))
                rest = rest[:start] + MARK * (end - start) + rest[end:]
        order = sorted(range(len(in_target)), key=in_target.__getitem__)
        return _masked(source, in_source), _masked(target, sorted(in_target)), order

    def needs_translating(self, passage: Masked) -> bool:
        """A passage without letters is copied, unless the corpus teaches what to do with such."""
        if _LETTER.search(passage.text):
            return True
        if passage.spans:
            return False
        if not self.protection.copies_wordless:
            return True
        return any(map(self._is_rewritten, regex.findall(NUMBER, passage.text)))

    def restore(self, translation: Masked, source: Masked) -> str:
        """Write out a translation, without what the model wrote that would pass for a span."""
        if not self._is_on and not source.spans:
            return spaced(translation.text)
        given = set(source.spans)
        stray_signs = {x for span in given for x in _SYNTAX.get(span.kind, "")} - set(source.text)
        cleaned = (self._cleaned(x, given, stray_signs) for x in translation.text.split(MARK))
        text = spaced(self._without_markup(MARK.join(cleaned)))
        spans = translation.spans
        first, *fragments = _clung(text.upper() if source.was_in_capitals else text, spans)
        parts = [first]
        for number, (span, after) in enumerate(zip(spans, fragments, strict=True)):
            before = "".join(parts[-3:])
            next_span = spans[number + 1].text if number + 1 < len(spans) else ""
            parts += [self._set_apart(before, span, after or next_span), after]
        return "".join(parts).strip(" ")

    def without_copies(
        self, pairs: Sequence[tuple[str, str]], translate: Callable[[list[str]], Iterable[str]]
    ) -> list[str]:
        """Return the translations. What one has copied between a pair of tags is done alone."""
        texts = [translation for _, translation in pairs]
        copies = []
        for number, (source, text) in enumerate(pairs if self.protection.copies_enclosed else ()):
            if given := {source[place] for place in self._enclosed(source)}:
                copies += [(number, x) for x in self._enclosed(text) if text[x] in given]
        words = [texts[number][place] for number, place in copies]
        found = zip(copies, words, translate(words) if words else (), strict=True)
        for (number, place), old, new in reversed(list(found)):
            new = new if old.endswith(".") else new.rstrip(". ")
            texts[number] = (
                texts[number][: place.start] + (new or old) + texts[number][place.stop :]
            )
        return texts

    def _enclosed(self, text: str) -> Iterable[slice]:
        for (_, start, opening), (end, _, closing) in pairwise(self._find(text)):
            is_pair = (opening.clings_to, closing.clings_to) == ("next", "previous")
            is_text = _PLAIN_WORDS.fullmatch(text, start, end) and not _OPENS_CODE.match(
                opening.text
            )
            if is_pair and is_text:
                yield slice(start, end)

    def _find(self, text: str) -> Iterable[_Place]:
        with self._timed(text) as seconds:
            own = [x for pattern in self._own for x in pattern.finditer(text, timeout=seconds)]
            may_have_any = self._hint.search(text, timeout=seconds)
            matches = list(self._pattern.finditer(text, timeout=seconds)) if may_have_any else []
        places = [_Place(x.start(), x.end(), self._span_of(x)) for x in matches if self._is_kept(x)]
        if not own:
            return places
        firsts = [_Place(x.start(), x.end(), Span(x[0], "patterns")) for x in own if x[0]]
        return _without_overlaps(firsts + places)

    def _is_kept(self, match: Any) -> bool:
        """A number must be a version, or long and of a form that both languages have."""
        if match.lastgroup != "numbers" or match.groupdict().get("version"):
            return bool(match[0])
        is_long = sum(map(str.isdigit, match[0])) >= LONG_NUMBER_DIGITS
        return is_long and not self._is_rewritten(match[0])

    def _is_rewritten(self, number: str) -> bool:
        return not separators_of(number).isdisjoint(self.protection.rewritten)

    def _span_of(self, match: Any) -> Span:
        span = Span(match[0], match.lastgroup)
        if not span.is_tag or "markup" not in self.protection.patterns:
            return span
        before, after = match.string[: match.start()][-1:], match.string[match.end() :][:1]
        if span.text.startswith(("</", "[/", "]")):
            return span._replace(clings_to="previous" * bool(before.strip()))
        if span.text.endswith("/>") or span.text.count("[") > 1 or span.text.count("<") > 1:
            return span  # it encloses nothing of the line
        if after.strip() and (not before.strip() or (after.isalnum() and not before.isalnum())):
            return span._replace(clings_to="next")
        return span._replace(
            clings_to="previous" * (span.text[0] in "*_~" and bool(before.strip()))
        )

    def _cleaned(self, text: str, given: Collection[Span], stray_signs: Iterable[str]) -> str:
        """Take out spans that the model made up or repeated, and the stray signs of such."""
        is_format = any(span.kind == "placeholders" for span in given)
        for start, end, span in reversed(list(self._find(text))):
            if not is_format and _PERCENTAGE.match(text, start):  # as in Turkish %50
                continue
            if span.kind in _EXACT_KINDS or span in given:
                text = f"{text[:start]} {text[end:]}"
        return text.translate(dict.fromkeys(map(ord, stray_signs), " "))

    def _without_markup(self, text: str) -> str:
        """Take out a pair of marks that the model wrote on either side of a span."""
        if MARK not in text or "markup" not in self.protection.patterns:
            return text
        for start, end, span in reversed(list(self._find(text))):
            if span.kind == "markup" and MARK not in span.text:
                text = f"{text[:start]} {text[end:]}"
        return text

    def _set_apart(self, before: str, span: Span, after: str) -> str:
        """Put a space on a side where the span would run into its neighbour."""
        if span.kind not in _FRAGILE_KINDS:
            return span.text
        before = before[-_CONTEXT:].rpartition(" ")[2]
        after = after[:_CONTEXT].partition(" ")[0]
        if not before and not after:
            return span.text
        for left, right in ("", ""), ("", " "), (" ", ""):
            start = len(before + left)
            found = self._find(before + left + span.text + right + after)
            if _Place(start, start + len(span.text), span) in found:
                return left + span.text + right
        return " " * bool(before) + span.text + " " * bool(after)


def separators_of(number: str) -> set[str]:
    return {sign for sign in number if not sign.isdecimal()} or {""}


def digits_of(text: str) -> str:
    """Take out the digits, of whatever script."""
    return "".join(str(unicodedata.decimal(sign)) for sign in text if sign.isdecimal())


def has_digits_of(source: str, target: str) -> bool:
    """Tell whether the target has each of the source's numbers, however it groups their digits."""
    return not _DIGIT.search(source) or any(
        Counter(map(digits_of, regex.findall(pattern, source)))
        <= Counter(map(digits_of, regex.findall(pattern, target)))
        for pattern in (r"\d++", r"\d++(?:[\s.,:']\d++)*+")
    )


def _clung(text: str, spans: Sequence[Span]) -> list[str]:
    """Cut at the marks. A space inside a pair of tags moves out, as Markdown allows none there."""
    fragments = text.split(MARK)
    for number, span in enumerate(spans):
        before, after = fragments[number : number + 2]
        inner = after[:1] if span.clings_to == "next" else before[-1:]
        is_apart = inner == " " or (_CASED.match(before[-1:]) and _CASED.match(after))
        if is_apart and span.clings_to == "next":
            fragments[number : number + 2] = before.rstrip(" ") + " ", after.lstrip(" ")
        elif is_apart and span.clings_to == "previous":
            gap = " " * (after[:1] not in tuple(".,"))
            fragments[number : number + 2] = before.rstrip(" "), gap + after.lstrip(" ")
    return fragments


def _find_whole(span: Span, text: str) -> int:
    """Find where the span stands in a text, or return -1. A number is not found inside another."""
    start = text.find(span.text)
    while start >= 0 and span.kind == "numbers":
        end = start + len(span.text)
        if not text[start - 1 : start].isdigit() and not text[end : end + 1].isdigit():
            break
        start = text.find(span.text, end)
    return start


def _without_overlaps(places: Iterable[_Place]) -> list[_Place]:
    """Keep the place that starts first, or else the longer, or else the one listed first."""
    kept: list[_Place] = []
    for place in sorted(places, key=lambda place: (place.start, -place.end)):
        if kept and kept[-1].span.kind == "glossary" and place.start < kept[-1].end < place.end:
            kept.pop()
        if not kept or place.start >= kept[-1].end:
            kept.append(place)
    return kept


def _masked(line: str, places: Sequence[_Place]) -> Masked:
    fragments = []
    position = 0
    for start, end, _ in places:
        fragments.append(line[position:start])
        position = end
    return Masked(MARK.join([*fragments, line[position:]]), [span for _, _, span in places])
