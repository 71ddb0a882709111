"""How transcripts are normalised. A model stores these rules, and goes on with its own."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, NamedTuple

import regex
from pydantic import Field

from seqloom.data.records import Pattern, Record, running_patterns
from seqloom.formats.text import normalise_text, single_spaced

Substitutions = list[tuple[Pattern, Annotated[str, Field(max_length=100)]]]


class Speech(NamedTuple):
    text: str
    """A transcript with spaces for what was dropped, so that its words keep their places."""
    events: list[str]
    punctuation: list[str]


@dataclass(frozen=True)
class Normalisation(Record):
    """Drops events and then punctuation, and puts the rest in lower case."""

    file_name = "normalisation.json"

    before: Substitutions
    """What is replaced before the case is lowered."""
    after: Substitutions
    events: list[Pattern] = field(default_factory=list)
    punctuation: list[Pattern] = field(default_factory=list)

    def __call__(self, text: str) -> str:
        return self.spelled(self.speech_in(text).text)

    def speech_in(self, text: str) -> Speech:
        events: list[str] = []
        punctuation: list[str] = []
        with running_patterns(self.file_name, text) as seconds:
            for patterns, dropped in (self.events, events), (self.punctuation, punctuation):
                for pattern in patterns:
                    text = regex.sub(pattern, partial(_blank, dropped), text, timeout=seconds)
        return Speech(text, events, punctuation)

    def without_events(self, text: str) -> str:
        """Keep its case and its punctuation."""
        spoken = replace(self, punctuation=[]).speech_in(text).text
        return single_spaced(regex.sub(r"(?<! ) {2,}+(?=[.,:;!?](?: |$))", "", spoken))

    def spelled(self, speech: str) -> str:
        return single_spaced(self._replaced(self.lowered(speech), self.after))

    def lowered(self, text: str) -> str:
        return normalise_text(self._replaced(text, self.before).lower())

    def _replaced(self, text: str, substitutions: Substitutions) -> str:
        longest = 10 * len(text)  # a stranger's rules must not make it grow without end
        with running_patterns(self.file_name, text) as seconds:
            for pattern, replacement in substitutions:
                literal = replacement.replace("\\", "\\\\")
                text = regex.sub(pattern, literal, text, timeout=seconds)[:longest]
        return text


def _blank(dropped: list[str], match: regex.Match[str]) -> str:
    dropped.append(match[0].strip())
    return " " * len(match[0])
