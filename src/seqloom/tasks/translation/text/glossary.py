"""Terms that must come out as given translations."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Self

import regex

from seqloom.errors import InputError, refuse
from seqloom.files import PathLike
from seqloom.formats.tables import read_table
from seqloom.formats.text import UNSPACED, normalise_text, single_spaced
from seqloom.tasks.translation.text.spaces import spaced

GlossaryLike = PathLike | Mapping[str, str]

_WORDS = regex.compile(rf"[^\W{UNSPACED}]++|\S")
"""What terms are made of: whole words, and single signs and characters of unspaced scripts."""


class Glossary:
    """A term in lower case matches in any case, and one with a capital only as it is written."""

    def __init__(self, entries: Iterable[tuple[str, str, str]]) -> None:
        """Each entry is a term, its translation, and where it is from."""
        self._translations: dict[str, str] = {}
        problems = []
        for *sides, where in entries:
            term, translation = map(normalise_text, sides)
            term, translation = single_spaced(term), spaced(translation)
            if not term or not translation:
                problems.append(f"{where}: a term needs both its sides")
            elif (earlier := self._translations.setdefault(term, translation)) != translation:
                problems.append(f"{where}: {term!r} is already translated as {earlier!r}")
        refuse(problems)
        self._longest: dict[str, int] = {}
        """For each first word in lower case, the most words in a term that starts with it."""
        for first, *rest in map(_WORDS.findall, self._translations):
            self._longest[first.lower()] = max(len(rest) + 1, self._longest.get(first.lower(), 0))

    @classmethod
    def open(
        cls, given: GlossaryLike, source: str | None, target: str | None, encoding: str
    ) -> Self:
        """Take a mapping, or read a table whose columns are those of these languages."""
        if isinstance(given, Mapping):
            return cls((term, text, f"the glossary, at {term!r}") for term, text in given.items())
        from seqloom.formats.tables.pairs import PairColumns  # it loads Babel's tables

        path = os.fspath(given)
        rows = list(read_table(path, encoding, PairColumns(source, target)))
        if not rows:
            raise InputError(f"{path} holds no terms")
        return cls((cells[0], cells[1], f"{path}, line {line}") for line, cells in rows)

    def find(self, text: str) -> Iterator[tuple[int, int, str]]:
        """Yield the start, the end and the translation of each term. The longest match wins."""
        words = list(_WORDS.finditer(text))
        position = 0
        for number, word in enumerate(words):
            if word.start() < position:
                continue
            for last in reversed(words[number : number + self._longest.get(word[0].lower(), 0)]):
                term = single_spaced(text[word.start() : last.end()])
                translation = self._translations.get(term) or self._translations.get(term.lower())
                if translation:
                    position = last.end()
                    yield word.start(), position, translation
                    break
