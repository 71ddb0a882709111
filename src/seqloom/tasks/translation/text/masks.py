"""A line that has one mark in the place of each span. The CTranslate2 export has a copy of this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple, Self

import regex

MARK = "\0"
_FREE = -1

_UNNUMBERED = regex.compile(r"%(?!\d+\$|[({%]|L?\d+$|\w+%$).*|\{(?:[:!].*)?\}|\|")
_HOLDS_UNNUMBERED = regex.compile(r"%[-+#0]?\d{0,3}(?:\.\d{1,3})?l{0,2}[sdiuf]|\{\}")
_TAG_NAME = regex.compile(r"<(/?)([\w:.-]+)[^<]*(?<!/)>")
_BARS = ("|", ";;")
_MOST_ENCLOSING = 8


class Span(NamedTuple):
    text: str
    """What comes out for it."""
    kind: str
    clings_to: str = ""
    """For a tag that opens or closes a stretch of text: the `next` word, or the `previous` one."""

    @property
    def is_tag(self) -> bool:
        return self.kind == "markup" or (self.kind == "tags" and self.text.startswith("<"))

    @property
    def is_unnumbered(self) -> bool:
        """Tell whether it is, or holds, a placeholder that is known only by its place."""
        if self.kind == "placeholders":
            return bool(_UNNUMBERED.fullmatch(self.text))
        return bool(_HOLDS_UNNUMBERED.search(self.text))


@dataclass(frozen=True)
class Masked:
    """A text with a mark for each of its spans, in their order."""

    text: str
    spans: list[Span] = field(default_factory=list)
    was_in_capitals: bool = False

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls("".join(x.text for x in parts), [span for x in parts for span in x.spans])

    def cut_at(self, cuts: Sequence[int]) -> list[Self]:
        """Return the stretches between those places, of which the first is 0."""
        parts = []
        taken = 0
        for start, end in pairwise(cuts):
            count = self.text.count(MARK, start, end) if self.spans else 0
            parts.append(type(self)(self.text[start:end], self.spans[taken : taken + count]))
            taken += count
        return parts

    def around_bars(self) -> Iterator[int]:
        """Yield both sides of each bar between plural forms or filters, which nothing may cross."""
        position = 0
        for span in self.spans:
            position = self.text.index(MARK, position) + 1
            if span.text in _BARS:
                yield from (position - 1, position) if position > 1 else (position,)

    def unwrapped(self) -> tuple[str, Self, str]:
        """Take off the pairs of tags that enclose the whole text. Return it between those."""
        inner = self
        before = after = ""
        for _ in range(_MOST_ENCLOSING):
            if not inner._is_enclosed():
                break
            first, *spans, last = inner.spans
            before, after = before + first.text, last.text + after
            inner = replace(self, text=inner.text.strip()[1:-1], spans=spans)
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
        """For each span, give the number of the one that must come out before it, or -1.

        Tags keep their order, and so do unnumbered placeholders. A span that is both joins the two.
        """
        tags = {number for number, span in enumerate(self.spans) if span.is_tag}
        unnumbered = {number for number, span in enumerate(self.spans) if span.is_unnumbered}
        before = [_FREE] * len(self.spans)
        for chain in [tags | unnumbered] if tags & unnumbered else [tags, unnumbered]:
            for earlier, later in pairwise(sorted(chain)):
                before[later] = earlier
        return before
