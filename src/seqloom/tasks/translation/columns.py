"""Which columns of a table are the source and the target: by their language, or by those words."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from babel import Locale, UnknownLocaleError
from babel.core import get_global

from seqloom.data.tables.header import Ambiguous, Columns, plain_name

_ROLES = {
    "source": ("source", "src", "source text", "input", "original"),
    "target": ("target", "tgt", "target text", "output", "translation"),
}
_FILLERS = {"text", "sentence", "sentences", "translation", "lang", "source", "target"}
"""Words that may stand beside a language in the name of its column, as in `text_en`."""

_LOCALE = re.compile(r"([a-z]{2,3})(?:[-_](?:[a-z]{2}|\d{3}|han[st]|latn|cyrl|arab|deva))+")
_LONGEST_NAME = 60


class PairColumns(Columns):
    """The columns of the languages that the settings name. Without those, any two languages."""

    other_form = (
        ". For a file in each language, such as train.en and train.de, give their prefix, train, "
        "and set data.source and data.target"
    )

    def __init__(self, source: str | None, target: str | None) -> None:
        super().__init__(_ROLES)
        self.languages = {"source": source, "target": target}

    def __str__(self) -> str:
        return " and ".join(
            f"the {role} ({language})" if language else f"the {role}"
            for role, language in self.languages.items()
        )

    def locate(self, names: Sequence[str]) -> list[int] | None:
        places = {role: self._find_language(role, names) for role in self.roles}
        taken = [place for place in places.values() if place is not None]
        source, target = (
            self.find(role, names, taken) if place is None else place
            for role, place in places.items()
        )
        if source is None or target is None or source == target:
            return None
        return [source, target]

    def locate_in_top_row(self, names: Sequence[str]) -> list[int] | None:
        """Here any two languages make a header, which further down could be words: `it`, `es`."""
        if places := self.locate(names):
            return places
        # The code of Indonesian is far more often the name of a column of row numbers.
        known = [
            i for i, name in enumerate(names) if self.is_known(name) and plain_name(name) != "id"
        ]
        spelled = [names[place] for place in known]
        if len(set(map(plain_name, spelled))) < 2:
            # A code alone may well be a word, but not on the other language's side.
            sides = zip(names, reversed(self.languages.values()), strict=False)
            misplaced = [name for name, other in sides if other and name.casefold() == other]
            for name in spelled:
                if (len(name) > 3 or name in misplaced) and self._is_wanted(name):
                    raise Ambiguous(f"its header has {name}, but not both {self}")
            return None
        if len(known) > 2:
            raise Ambiguous(f"its header ({', '.join(spelled)}) does not settle {self}")
        for order in known, known[::-1]:
            if all(
                self._may_be(role, names[place]) for role, place in zip(_ROLES, order, strict=True)
            ):
                return order
        raise Ambiguous(f"its header has {' and '.join(spelled)}, which are not {self}")

    def is_unmistakable(self, names: Sequence[str]) -> bool:
        """Two languages that are named in full are never each other's translation."""
        in_full = [part for part in map(_language_part, names) if len(part) > 3]
        return len({_common_names().get(part) for part in in_full} - {None}) > 1

    def is_known(self, name: str) -> bool:
        return self._is_wanted(name) or _language_part(name) in _common_names()

    def _is_wanted(self, name: str) -> bool:
        is_language = any(_is_language(name, x) for x in self.languages.values() if x)
        return is_language or super().is_known(name)

    def _find_language(self, role: str, names: Sequence[str]) -> int | None:
        """Prefer the very code that was given, so that `pt-BR` is told from `pt-PT`."""
        if not (language := self.languages[role]):
            return None
        places = [i for i, name in enumerate(names) if _is_language(name, language)]
        if len(places) > 1:  # `id` may be a row's number
            places = [i for i in places if plain_name(names[i]) != "id"] or places
        if len(places) > 1:
            places = [i for i in places if _words(names[i]) == _words(language)] or places
        if len(places) > 1:
            raise Ambiguous(f"more than one column is in {language}")
        return places[0] if places else None

    def _may_be(self, role: str, name: str) -> bool:
        """Tell whether nothing speaks against a column with that name having that role."""
        if Columns.is_known(self, name):
            return self.find(role, [name], ()) is not None
        if language := self.languages[role]:
            return _is_language(name, language)
        return not any(_is_language(name, other) for other in self.languages.values() if other)


def _is_language(name: str, language: str) -> bool:
    return plain_name(name) == plain_name(language) or _language_part(name) in _names_of(language)


def _words(name: str) -> list[str]:
    return [
        word for word in re.findall(r"[^\s_.()\[\]-]+", name.casefold()) if word not in _FILLERS
    ]


def _language_part(name: str) -> str:
    """Strip `en-US`, `English (US)` or `translation.en` down to the language."""
    if len(name) > _LONGEST_NAME or name.endswith("."):
        return ""
    name = re.sub(r"\s*\(.*\)$", "", name.rpartition(".")[2])
    locale = _LOCALE.fullmatch(name.casefold())
    return locale[1] if locale else " ".join(_words(name))


@cache
def _common_names() -> dict[str, str]:
    """Map the two-letter codes and the English names of languages to their codes."""
    english = {str(code): name for code, name in Locale("en").languages.items()}
    codes = {code: code for code in english if len(code) == 2}
    return codes | {" ".join(_words(english[code])): code for code in codes}


@cache
def _names_of(language: str) -> set[str]:
    """Collect a language's codes, and its names in English and in itself."""
    given = _language_part(language)
    aliases = get_global("language_aliases")
    code = _common_names().get(given) or aliases.get(given, given).partition("_")[0]
    names = {given, code, Locale("en").languages.get(code, code)}
    names |= {alias for alias, canonical in aliases.items() if canonical == code}
    with suppress(ValueError, UnknownLocaleError):
        names.add(Locale(code).get_language_name() or code)
    return {" ".join(_words(name)) for name in names} - {""}
