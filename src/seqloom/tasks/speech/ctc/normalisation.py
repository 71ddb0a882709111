"""How transcripts are normalised. A model stores these rules, and goes on with its own."""

from dataclasses import dataclass
from typing import Annotated

import regex
from pydantic import Field

from seqloom.data.records import Pattern, Record, running_patterns
from seqloom.formats.text import normalise_text, single_spaced

Substitutions = list[tuple[Pattern, Annotated[str, Field(max_length=100)]]]


@dataclass(frozen=True)
class Normalisation(Record):
    """Puts text in lower case, with patterns that are replaced before that and after it."""

    file_name = "normalisation.json"

    before: Substitutions
    after: Substitutions

    def __call__(self, text: str) -> str:
        lower = normalise_text(self._replaced(text, self.before).lower())
        return single_spaced(self._replaced(lower, self.after))

    def _replaced(self, text: str, substitutions: Substitutions) -> str:
        longest = 10 * len(text)  # a stranger's rules must not make it grow without end
        with running_patterns(self.file_name, text) as seconds:
            for pattern, replacement in substitutions:
                literal = replacement.replace("\\", "\\\\")
                text = regex.sub(pattern, literal, text, timeout=seconds)[:longest]
        return text


CURRENT_NORMALISATION = Normalisation(
    before=[("\u0130", "i")],
    after=[("\u2019", "'"), (r"(?!(?<=[\p{L}\p{M}])'\p{L})\p{P}", " ")],
)
"""What a new model gets: a space for all punctuation but an apostrophe inside a word."""
