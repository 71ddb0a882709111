"""What a file wants translated, and what it gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Spell = Callable[[list[str]], list[str] | None]
"""Writes the runs of a translation as a format wants them, or says that it cannot."""

Places = Sequence[tuple[int, int]]
"""The start and the end of each protected span of a text."""


@dataclass(frozen=True)
class Message:
    """A text, in which a plain tag stands in for each inline mark. Between those lie its runs."""

    text: str
    stand_ins: Sequence[str] = ()
    context: str = ""
    form: str = ""
    """Which plural form it is. A translation of another context or form needs a review."""
    key: str = ""
    """What the file knows it by, which chooses among translations of the same text."""
    keeps_lines: bool = False
    spell: Spell = list
    written: str = ""
    """Its whole entry as the file spells it, where a finished one can take that place."""

    def runs_of(self, translation: str) -> list[str] | None:
        """Cut a translation at the stand-ins, if it has them all in their order."""
        runs = []
        for stand_in in self.stand_ins:
            run, found, translation = translation.partition(stand_in)
            if not found:
                return None
            runs.append(run)
        return [*runs, translation]

    def spelled(self, translation: str) -> list[str] | None:
        runs = self.runs_of(translation)
        return runs and self.spell(runs)


class Finished(NamedTuple):
    """A translation that a person has made."""

    message: Message
    translation: str
    is_obsolete: bool = False
    written: str = ""
    """As its file spells it, with marks that the source may lack or have in another order."""


@dataclass(frozen=True)
class Filling:
    text: str
    is_recalled: bool = False
    """Whether it is from the memory, and not from the model."""
    needs_review: bool = True
    notes: Sequence[str] = ()
    """For the reviewer, a line each."""
    failed: Sequence[str] = ()
    """The names of the checks that it failed."""
    written: str = ""
    """What replaces the message's own `written`."""


def with_edges_of(source: str, translation: str) -> str:
    """Give a translation the white space that is around its source."""
    core = source.strip()
    return source.replace(core, translation.strip() or core, 1)
