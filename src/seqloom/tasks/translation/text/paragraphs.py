"""Cutting a line into passages like those that a model has seen, and joining them again."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import regex

from seqloom.formats.text import UNSPACED, WIDE_PUNCTUATION
from seqloom.tasks.translation.text.masks import MARK, Masked
from seqloom.tasks.translation.text.statistics import CorpusStatistics, sentence_ends

_SHORTEST_CUT = 100  # a sentence is never cut into passages of fewer characters than this
_CLAUSE_END = regex.compile(rf"(?r)[,;:.!?)\u060c\u2013\u2014]\s++|[{WIDE_PUNCTUATION}]")
_WORD_END = regex.compile(r"(?r)\s++")
_NEEDS_NO_SPACE = regex.compile(rf"[\p{{Han}}\p{{Hiragana}}\p{{Katakana}}{WIDE_PUNCTUATION}]")
_STANDS_FOR_SPACE = regex.compile(rf"[\s{UNSPACED}{WIDE_PUNCTUATION}]")


@dataclass(frozen=True)
class Splitter:
    """Cuts lines so that no passage has too many spans, nor with `by_sentence` too much text."""

    statistics: CorpusStatistics
    language: str | None
    most_spans: int
    by_sentence: bool

    def split(self, line: Masked) -> list[Masked]:
        """Return passages that add up to the line."""
        cuts = [0]
        ends = sorted({*self._sentence_groups(line), *line.around_bars()})
        for start, end in pairwise([0, *ends]):
            cuts += self._forced_cuts(line, start, end)
        return line.cut_at(cuts)

    def _sentence_groups(self, line: Masked) -> Iterator[int]:
        """Yield the end of each run of sentences that the corpus would have on one line."""
        ends = sentence_ends(_as_prose(line), self.language) if self.by_sentence else []
        start = 0
        count = 0
        for end, next_end in pairwise(ends):
            count += 1
            if count == self.statistics.sentences or next_end - start > self.statistics.characters:
                yield end
                start = end
                count = 0
        yield len(line.text)

    def _forced_cuts(self, line: Masked, start: int, end: int) -> Iterator[int]:
        """Yield where to cut a stretch that is still too much, and then its end."""
        text = line.text
        longest = max(self.statistics.characters, _SHORTEST_CUT) if self.by_sentence else len(text)
        while True:
            limit = min(start + longest, end)
            if line.spans:
                limit = _before_mark(text, start, limit, self.most_spans)
            if limit == end:
                break
            middle = (start + limit + 1) // 2
            gap = _CLAUSE_END.search(text, middle, limit) or _WORD_END.search(text, middle, limit)
            start = gap.end() if gap else limit
            yield start
        yield end


def gap_after(source: Masked, translation: Masked) -> Masked:
    """Return what goes between a passage's translation and the next one."""
    had_gap = _STANDS_FOR_SPACE.match(source.text[-1:])
    return Masked(" " if had_gap and not _NEEDS_NO_SPACE.match(translation.text[-1:]) else "")


def _as_prose(line: Masked) -> str:
    """Put a capital for each span, or a space for one that belongs to the end of a sentence."""
    if not line.spans:
        return line.text
    first, *fragments = line.text.split(MARK)
    stand_ins = (" " if span.text.startswith("</") else "X" for span in line.spans)
    return first + "".join(x + text for x, text in zip(stand_ins, fragments, strict=True))


def _before_mark(text: str, start: int, end: int, most: int) -> int:
    """Shorten a stretch of the text so that it has at most that many marks."""
    for _ in range(most + 1):
        start = text.find(MARK, start, end) + 1
        if not start:
            return end
    return start - 1
