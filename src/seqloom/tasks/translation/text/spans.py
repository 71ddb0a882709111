"""The parts of a line that pass through translation unchanged: finding them, and putting them back.

In between, a line is `Masked`: it has one mark in the place of each span.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import NamedTuple, Self

import regex

from seqloom.data.records import running_patterns
from seqloom.search.constraints import FREE
from seqloom.tasks.translation.text.glossary import Glossary
from seqloom.tasks.translation.text.spaces import spaced
from seqloom.tasks.translation.text.span_rules import SpanRules
from seqloom.tasks.translation.text.statistics import NUMBER, CorpusStatistics

MARK = "\0"

_ALWAYS = r"(?P<controls>[\x00-\x08\x0e-\x1b]++)"  # the model can write none, and one is the mark
_UNNUMBERED = regex.compile(r"%(?!\d+\$|[({%]|L?\d+$|\w+%$).*|\{(?:[:!].*)?\}|\|")
_HOLDS_UNNUMBERED = regex.compile(r"%[-+#0]?\d{0,3}(?:\.\d{1,3})?l{0,2}[sdiuf]|\{\}")
_PERCENTAGE = regex.compile(r"%\d|(?<=\d ?)%")
_EXACT_KINDS = ("links", "emails", "placeholders", "tags")
"""One of these that the model wrote itself can only be wrong."""
_FRAGILE_KINDS = ("links", "emails", "placeholders", "numbers")
"""Text that touches one of these can change what it means."""
_SYNTAX = {"placeholders": "%{}<>", "tags": "{}<>"}
_TAG_NAME = regex.compile(r"<(/?)([\w:.-]+)[^<]*(?<!/)>")
_LETTER = regex.compile(r"\p{L}")
_CONTEXT = 200
_MOST_ENCLOSING = 8


class Span(NamedTuple):
    text: str
    """What comes out for it."""
    kind: str

    @property
    def is_tag(self) -> bool:
        return self.kind == "tags" and self.text.startswith("<")

    @property
    def is_unnumbered(self) -> bool:
        """Tell whether it is, or holds, a placeholder that is known only by its place."""
        if self.kind == "placeholders":
            return bool(_UNNUMBERED.fullmatch(self.text))
        return bool(_HOLDS_UNNUMBERED.search(self.text))


class _Place(NamedTuple):
    start: int
    end: int
    span: Span


@dataclass(frozen=True)
class Masked:
    """A text with a mark for each of its spans, in their order."""

    text: str
    spans: list[Span] = field(default_factory=list)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls("".join(x.text for x in parts), [span for x in parts for span in x.spans])

    def unwrapped(self) -> tuple[str, Self, str]:
        """Take off the pairs of tags that enclose the whole text. Return it between those."""
        inner = self
        before = after = ""
        for _ in range(_MOST_ENCLOSING):
            if not inner._is_enclosed():
                break
            first, *spans, last = inner.spans
            before, after = before + first.text, last.text + after
            inner = type(self)(inner.text.strip()[1:-1], spans)
        return before, inner, after

    def _is_enclosed(self) -> bool:
        text = self.text.strip()
        if not self.spans or not text.startswith(MARK) or not text.endswith(MARK):
            return False
        tags = [_TAG_NAME.fullmatch(span.text) if span.is_tag else None for span in self.spans]
        depth = 0
        for number, tag in enumerate(tags, 1):
            if tag and tags[0] and tag[2] == tags[0][2]:
                depth += -1 if tag[1] else 1
            if depth <= 0:
                return 1 < number == len(tags)
        return False

    def predecessors(self) -> list[int]:
        """For each span, give the number of the one that must come out before it, or `FREE`.

        Tags keep their order, and so do unnumbered placeholders. A span that is both joins the two.
        """
        tags = {number for number, span in enumerate(self.spans) if span.is_tag}
        unnumbered = {number for number, span in enumerate(self.spans) if span.is_unnumbered}
        before = [FREE] * len(self.spans)
        for chain in [tags | unnumbered] if tags & unnumbered else [tags, unnumbered]:
            for earlier, later in pairwise(sorted(chain)):
                before[later] = earlier
        return before


class SpanFinder:
    """Finds the spans of some kinds, and the terms of a glossary."""

    def __init__(
        self, kinds: Collection[str], rules: SpanRules, statistics: CorpusStatistics
    ) -> None:
        patterns = {kind: pattern for kind, pattern in rules.patterns.items() if kind in kinds}
        if "scripts" in kinds and statistics.scripts:
            patterns["scripts"] = _foreign_words(statistics.scripts)
        named = (f"(?P<{kind}>{pattern})" for kind, pattern in patterns.items())
        with running_patterns(rules.file_name):
            self._pattern = regex.compile("|".join([_ALWAYS, *named]))
            self._hint = regex.compile(rules.hint if "Latn" in statistics.scripts else "")
        self._is_on = bool(kinds)
        self._statistics = statistics

    def mask(self, line: str, glossary: Glossary | None = None) -> Masked:
        """Mask a line. A term gives way to a span, unless it has the whole of that span in it."""
        if not self._is_on and not glossary:
            return Masked(line)
        places = list(self._find(line))
        if glossary:
            found = glossary.find(line)
            terms = [_Place(start, end, Span(text, "glossary")) for start, end, text in found]
            places = _without_overlaps(terms + places)
        return _masked(line, places)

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
        if not self._is_on or not self._statistics.scripts:
            return True
        return any(map(self._statistics.rewrites_number, regex.findall(NUMBER, passage.text)))

    def restore(self, translation: Masked, source: Masked) -> str:
        """Write out a translation, without what the model wrote that would pass for a span."""
        if not self._is_on and not source.spans:
            return spaced(translation.text)
        given = set(source.spans)
        stray_signs = {x for span in given for x in _SYNTAX.get(span.kind, "")} - set(source.text)
        cleaned = (self._cleaned(x, given, stray_signs) for x in translation.text.split(MARK))
        first, *fragments = spaced(MARK.join(cleaned)).split(MARK)
        spans = translation.spans
        parts = [first]
        for number, (span, after) in enumerate(zip(spans, fragments, strict=True)):
            before = "".join(parts[-3:])
            next_span = spans[number + 1].text if number + 1 < len(spans) else ""
            parts += [self._set_apart(before, span, after or next_span), after]
        return "".join(parts).strip(" ")

    def _find(self, text: str) -> Iterator[_Place]:
        with running_patterns(SpanRules.file_name, text) as seconds:
            if not self._hint.search(text, timeout=seconds):
                return
            matches = [x for x in self._pattern.finditer(text, timeout=seconds) if x[0]]
        for match in matches:
            if match.lastgroup != "numbers" or self._statistics.keeps_number(match[0]):
                yield _Place(match.start(), match.end(), Span(match[0], match.lastgroup))

    def _cleaned(self, text: str, given: Collection[Span], stray_signs: Iterable[str]) -> str:
        """Take out spans that the model made up or repeated, and the stray signs of such."""
        is_format = any(span.kind == "placeholders" for span in given)
        for start, end, span in reversed(list(self._find(text))):
            if not is_format and _PERCENTAGE.match(text, start):  # as in Turkish %50
                continue
            if span.kind in _EXACT_KINDS or span in given:
                text = f"{text[:start]} {text[end:]}"
        return text.translate(dict.fromkeys(map(ord, stray_signs), " "))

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


def _foreign_words(scripts: Sequence[str]) -> str:
    """Match a run of words whose letters are of none of these scripts."""
    known = "".join(rf"\p{{Script={code}}}" for code in (*scripts, "Zyyy", "Zinh"))
    letter = rf"[^\P{{L}}{known}]"
    word = rf"{letter}(?:{letter}|[\p{{M}}\p{{Lm}}\u200c\u200d])*+"
    return rf"{word}(?: {word})*+"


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
