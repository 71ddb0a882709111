"""Tiers of timed text, and telling those of transcripts from translations, glosses and notes."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import accumulate, combinations, product
from operator import sub
from typing import NamedTuple

from seqloom.errors import InputError, first_few, log, quoted
from seqloom.formats.languages import code_of
from seqloom.formats.tables.header import Chosen

_WORD = re.compile(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])")
_OF_TRANSCRIPTS = re.compile(
    r"t|tx|txt|text[eo]?|trs|trans[ck]rip.*|utt|utterances?|ort|orth.*|sentences?|speech"
)
_OF_OTHERS = re.compile(
    r"f|ft.?|free|transl.*|trad|tradu.*|\u00fcbersetz.*|vertaling|terjemahan|lit|literal|"
    r"g[en]|gl|gls|gloss.*|ps|pos|msa|mb|morph.*|lemma.*|cf|"
    r"words?|wd|phones?|phonemes?|syl|syllables?|tones?|unaligned|"
    r"nt|notes?|comments?|title|ref|id|segnum|gestures?|gaze"
)
_CODES = {"en", "eng", "es", "spa", "fr", "fra", "de", "pt", "ru", "ind", "zh"}
_MOST_TIERS = 200
_STACKED = 1.5
_AT_ONCE_SHARE = 0.5
"""Tiers that are filled at the same times for more than this are not people who take turns."""


class Role(Enum):
    TRANSCRIPT = auto()
    OTHER = auto()
    UNKNOWN = auto()


class Cue(NamedTuple):
    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Tier:
    name: str
    cues: list[Cue] = field(default_factory=list)
    participant: str = ""
    kind: str = ""
    """ELAN's linguistic type."""
    is_dependent: bool = False

    @property
    def speaker(self) -> str:
        return self.participant or self.name.partition("@")[2]

    @cached_property
    def role(self) -> Role:
        """Go by its name, or else by its type."""
        for words in _words_of(self.name), _words_of(self.kind):
            if any(map(_OF_OTHERS.fullmatch, words)):
                return Role.OTHER
            if any(map(_OF_TRANSCRIPTS.fullmatch, words)):
                return Role.TRANSCRIPT
            if self.names_language:
                break
        return Role.UNKNOWN

    @cached_property
    def names_language(self) -> bool:
        """Such a tier is most often a translation."""
        return any(x in _CODES or (len(x) > 3 and code_of(x)) for x in _words_of(self.name))


class Coverage:
    """The times at which some cues are heard."""

    def __init__(self, cues: Sequence[Cue]) -> None:
        ordered = sorted(cues)
        reached = [0.0, *accumulate((cue.end for cue in ordered), max)]
        self._starts = [max(cue.start, end) for cue, end in zip(ordered, reached, strict=False)]
        self._ends = reached[1:]
        self._totals = [0.0, *accumulate(map(sub, self._ends, self._starts))]
        self.seconds = self._totals[-1]

    def seconds_in(self, cue: Cue) -> float:
        return self._until(cue.end) - self._until(cue.start)

    def _until(self, time: float) -> float:
        begun = bisect_left(self._starts, time)
        return self._totals[begun] - max(self._ends[begun - 1] - time, 0) if begun else 0.0


def transcript_tiers(tiers: Sequence[Tier], chosen: Chosen, path: str) -> list[Tier]:
    """Return those that `data.tier` names, or else those that can only be transcripts."""
    if len(tiers) > _MOST_TIERS:
        raise InputError(f"{path} has more than {_MOST_TIERS} tiers")
    if chosen:
        numbered = enumerate(tiers, 1)
        read = [
            tier for n, tier in numbered if any(x == n or _is_called(tier, str(x)) for x in chosen)
        ]
        if not read:
            raise _undecided(f"{path} has no tier {first_few(chosen)}", tiers)
    else:
        read = [tier for tier in likely_transcripts(tiers) if tier.cues]
        if doubtful := _in_doubt(tiers, read):
            raise _undecided(f"{path}: it is not clear which tiers are transcripts", doubtful)
    for tier in read:
        if sum(cue.end - cue.start for cue in tier.cues) > _STACKED * Coverage(tier.cues).seconds:
            raise InputError(
                f"{path} has several texts for the same times; export it with its tiers' names"
            )
    if unread := [tier for tier in tiers if tier.cues and tier not in read]:
        ours, others = (quoted([tier.name for tier in own]) for own in (read, unread))
        log.info("%s: reading %s as data.tier, and not %s", path, ours or "nothing", others)
    return read


def likely_transcripts(tiers: Sequence[Tier]) -> list[Tier]:
    """Take those that are named as transcripts. Without any, tiers are named after speakers."""
    named = [tier for tier in tiers if tier.role is Role.TRANSCRIPT]
    return named or [
        x for x in tiers if x.role is Role.UNKNOWN and not x.is_dependent and not x.names_language
    ]


def _in_doubt(tiers: Sequence[Tier], read: list[Tier]) -> list[Tier]:
    """Find tiers between which only their owner can choose."""
    for first, second in combinations(read, 2):
        if _say_the_same(first, second):
            return [first, second]
    rivals = [x for x in tiers if x.role is Role.UNKNOWN and not x.is_dependent and x not in read]
    if not read:  # it is either not transcribed yet, or in a tier that does not look so
        suspects = rivals if likely_transcripts(tiers) else tiers
        return [tier for tier in suspects if tier.cues]
    seconds = Coverage([cue for tier in read for cue in tier.cues]).seconds
    speakers = tuple(tier.name for tier in read)
    for rival, tier in product(rivals, read):
        if tier.role is Role.UNKNOWN:  # beside a language's name, this may be another language's
            is_settled = not rival.names_language or rival.name.startswith(speakers)
        elif _say_the_same(tier, rival):
            is_settled = not tier.names_language
        else:
            is_settled = Coverage(rival.cues).seconds <= seconds
        if not is_settled:
            return [tier, rival]
    return []


def _words_of(label: str) -> list[str]:
    """A single letter is a speaker's, unless it is all of the name, as Toolbox's `t` is."""
    words = (word.lower() for word in _WORD.findall(label.partition("@")[0][:200]))
    return [word for word in words if len(word) > 1 or word == label]


def _is_called(tier: Tier, pattern: str) -> bool:
    names = tier.name.casefold(), tier.name.casefold().partition("@")[0]
    return pattern.casefold() in names or fnmatchcase(names[0], pattern.casefold())


def _say_the_same(first: Tier, second: Tier) -> bool:
    if first.speaker and second.speaker and first.speaker != second.speaker:
        return False
    times = Coverage(first.cues)
    shared = sum(map(times.seconds_in, second.cues))
    return shared > _AT_ONCE_SHARE * min(times.seconds, Coverage(second.cues).seconds)


def _undecided(problem: str, tiers: Sequence[Tier]) -> InputError:
    shown = (f"\n  {x.name[:40]!r}: {x.cues[0].text[:60] if x.cues else ''!r}" for x in tiers[:20])
    return InputError(
        f"{problem}; name those to learn with data.tier=NAME,NAME. It has{''.join(shown)}"
    )
