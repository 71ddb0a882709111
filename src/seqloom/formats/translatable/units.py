"""Making messages of a stretch of text that has inline marks in it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import chain
from typing import NamedTuple

from seqloom.formats.messages.message import Message, Spell

Stretch = tuple[int, int]

TEMPLATE_TAG = (
    r"\{\{(?:(?!</)[^\0]){0,999}?\}\}|\{%(?:(?!</)[^\0]){0,999}?%\}"
    r"|<\?(?:(?!<\?)[^\0])*?\?>|<%(?:(?!<%)[^\0])*?%>"
)
_LETTER = re.compile(r"[^\W\d_]")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f\ufffe\uffff]")
_DEEPEST = 20


class Role(Enum):
    OPENS = auto()
    CLOSES = auto()
    ALONE = auto()
    """It is like a word that is not translated, such as code or an image."""
    DIVIDES = auto()
    """No sentence goes on past it."""


class Mark(NamedTuple):
    start: int
    end: int
    role: Role


def marks_in(text: str, pattern: re.Pattern[str], start: int, end: int) -> list[Mark]:
    """Find those of a stretch, with a pattern whose groups are named after the roles."""
    return [Mark(*x.span(), Role[x.lastgroup or ""]) for x in pattern.finditer(text, start, end)]


class Unit(NamedTuple):
    message: Message
    runs: Sequence[Stretch]
    """Where each of its runs lies in the document."""
    whole: Stretch = (0, 0)
    """Where its message's `written` does."""


@dataclass(frozen=True)
class InlineText:
    """A text, and how its format spells what lies between the marks."""

    text: str
    read: Callable[[str], str]
    speller: Callable[[Sequence[Stretch]], Spell]
    """Makes what spells the runs at those places."""
    kept: re.Pattern[str] | None = None
    """What stands alone besides the marks that the parser knows. A group `divides` does that."""

    def units(self, start: int, end: int, marks: Iterable[Mark]) -> Iterator[Unit]:
        own: list[Mark] = []
        for mark in self._with_kept(start, [*marks, Mark(end, end, Role.DIVIDES)]):
            if mark.role == Role.DIVIDES:
                yield from self._sentences(start, mark.start, own, 0)
                start, own = mark.end, []
            else:
                own.append(mark)

    def _with_kept(self, start: int, marks: Sequence[Mark]) -> Iterator[Mark]:
        for mark in marks:
            for found in self.kept.finditer(self.text, start, mark.start) if self.kept else ():
                yield Mark(*found.span(), Role.DIVIDES if found.lastgroup else Role.ALONE)
            yield mark
            start = mark.end

    def _sentences(self, start: int, end: int, marks: Sequence[Mark], depth: int) -> Iterator[Unit]:
        """With no word outside the pairs of marks, as in a row of links, each stands alone."""
        edges = [start, *chain.from_iterable(mark[:2] for mark in marks), end]
        runs = list(zip(edges[::2], edges[1::2], strict=True))
        texts = [self.read(self.text[start:end]) for start, end in runs]
        pairs = _pairs_of(marks)
        outermost: list[Stretch] = []
        for first, last in sorted(pairs.items()):
            if not outermost or first > outermost[-1][1]:
                outermost.append((first, last))
        inner = {run for first, last in outermost for run in range(first + 1, last + 1)}
        if any(_LETTER.search(text) for run, text in enumerate(texts) if run not in inner):
            yield self._unit(runs, texts, pairs)
        elif depth < _DEEPEST:
            for first, last in outermost:
                inside = marks[first].end, marks[last].start, marks[first + 1 : last]
                yield from self._sentences(*inside, depth + 1)

    def _unit(self, runs: list[Stretch], texts: list[str], pairs: dict[int, int]) -> Unit:
        """The white space around it stays out of it, and so keeps its bytes."""
        first, last = (self.text[slice(*runs[run])] for run in (0, -1))
        runs[0] = runs[0][1] - len(first.lstrip()), runs[0][1]
        runs[-1] = runs[-1][0], runs[-1][1] - (len(last) - len(last.rstrip()))
        for run in 0, -1:
            texts[run] = self.read(self.text[slice(*runs[run])])
        stand_ins = [f"<x{number}/>" for number in range(1, len(runs))]
        for opening, closing in pairs.items():
            stand_ins[opening], stand_ins[closing] = f"<g{opening + 1}>", f"</g{opening + 1}>"
        text = "".join(chain(*zip(["", *stand_ins], texts, strict=True)))
        spell = partial(_spelled, pairs, texts, self.speller(runs))
        return Unit(Message(text, stand_ins, spell=spell), runs)


def collapsed(text: str) -> str:
    """Read white space as HTML does."""
    return re.sub(r"[ \t\r\n\f]+", " ", text)


def _pairs_of(marks: Sequence[Mark]) -> dict[int, int]:
    """Map the number of each mark that opens a pair to that of the one that closes it."""
    pairs, opened = {}, []
    for number, mark in enumerate(marks):
        if mark.role == Role.OPENS:
            opened.append(number)
        elif mark.role == Role.CLOSES and opened:
            pairs[opened.pop()] = number
    return pairs


def _spelled(
    pairs: dict[int, int], sources: Sequence[str], spell: Spell, runs: list[str]
) -> list[str] | None:
    """Move the spaces at the ends of a pair out of it. One that had words must still have some."""
    runs = [_CONTROLS.sub("", run) for run in runs]
    for opening in sorted(pairs, reverse=True):
        if runs[opening + 1].startswith(" ") and not sources[opening + 1].startswith(" "):
            runs[opening : opening + 2] = (
                runs[opening].rstrip(" ") + " ",
                runs[opening + 1].lstrip(" "),
            )
    for closing in sorted(pairs.values()):
        if runs[closing].endswith(" ") and not sources[closing].endswith(" "):
            runs[closing : closing + 2] = (
                runs[closing].rstrip(" "),
                " " + runs[closing + 1].lstrip(" "),
            )
    runs[0] = runs[0] if sources[0].startswith(" ") else runs[0].lstrip(" ")
    runs[-1] = runs[-1] if sources[-1].endswith(" ") else runs[-1].rstrip(" ")
    for first, last in (-1, len(runs) - 1), *pairs.items():
        had, has = ("".join(texts[first + 1 : last + 1]).strip() for texts in (sources, runs))
        if had and not has:
            return None
    return spell(runs)
