"""Which columns of a table are the source and the target: by their language, or by those words."""

from collections.abc import Sequence
from contextlib import suppress

from seqloom.formats.languages import code_of, common_names, is_language, language_part, name_words
from seqloom.formats.names import SOURCES, TARGETS, is_usual
from seqloom.formats.tables.header import Ambiguous, Columns
from seqloom.formats.text import plain_name

_ROLES = {
    "source": ("source", "src", "source text", "input", "original"),
    "target": ("target", "tgt", "target text", "output", "translation"),
}
_OTHER_SIDE = {"source": TARGETS.split(), "target": SOURCES.split()}
_ROW_NUMBER = "id"  # far more often than it is the code of Indonesian


class PairColumns(Columns):
    """The columns of the languages that the settings name. Without those, any two languages."""

    other_form = (
        ". For a file in each language, such as train.en and train.de, give their prefix, train, "
        "and set data.source and data.target"
    )

    def __init__(self, source: str | None, target: str | None) -> None:
        super().__init__(_ROLES)
        self.languages = {"source": source, "target": target}
        self.found_target_language = False
        """Whether a header has been seen that names it."""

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
        self.found_target_language = places["target"] is not None
        return [source, target]

    def locate_in_top_row(self, names: Sequence[str]) -> list[int] | None:
        """Here any two languages make a header, which further down could be words: `it`, `es`."""
        if places := self.locate(names):
            return places
        languages = _languages_in(names)
        plain = [
            f"text {languages[i]}" if i in languages and not self.is_known(name) else name
            for i, name in enumerate(names)
        ]
        if places := self.locate(plain):
            return places
        known = [i for i, x in enumerate(names) if i in languages or self._is_telling(x)]
        spelled = [names[place] for place in known]
        if len(set(map(plain_name, spelled))) > 1:
            with suppress(Ambiguous):
                return self.in_order(plain, known)
            raise Ambiguous(f"its header ({', '.join(spelled)}) does not settle {self}")
        names_language = not all(Columns.is_known(self, name) for name in spelled)
        if not names_language and (places := super().locate_in_top_row(names)):
            return places
        # A code alone may well be a word, but not on the other language's side.
        sides = zip(names, reversed(self.languages.values()), strict=False)
        misplaced = [name for name, other in sides if other and name.casefold() == other]
        for name in spelled:
            if (len(name) > 3 or name in misplaced) and self._is_wanted(name):
                raise Ambiguous(f"its header has {name}, but not both {self}")
        return None

    def are_names(self, cells: Sequence[str]) -> bool:
        return super().are_names(cells) or len(_languages_in(cells)) == len(cells)

    def is_unmistakable(self, names: Sequence[str]) -> bool:
        """Two languages that are named in full are never each other's translation."""
        in_full = [part for part in map(language_part, names) if len(part) > 3]
        return len({common_names().get(part) for part in in_full} - {None}) > 1

    def is_known(self, name: str) -> bool:
        return self._is_wanted(name) or language_part(name) in common_names()

    def _is_telling(self, name: str) -> bool:
        return self.is_known(name) and plain_name(name) != _ROW_NUMBER

    def _is_wanted(self, name: str) -> bool:
        names_one = any(is_language(name, x) for x in self.languages.values() if x)
        return names_one or super().is_known(name)

    def _find_language(self, role: str, names: Sequence[str]) -> int | None:
        """Prefer the very code that was given, so that `pt-BR` is told from `pt-PT`."""
        if not (language := self.languages[role]):
            return None
        places = [i for i, name in enumerate(names) if is_language(name, language)]
        if len(places) > 1:
            places = [i for i in places if plain_name(names[i]) != _ROW_NUMBER] or places
        if len(places) > 1:
            places = [i for i in places if name_words(names[i]) == name_words(language)] or places
        if len(places) > 1:
            raise Ambiguous(f"more than one column is in {language}")
        return places[0] if places else None

    def may_be(self, role: str, name: str) -> bool:
        if Columns.is_known(self, name) or is_usual(name) or name.isdecimal():
            return plain_name(name) not in _OTHER_SIDE[role] and super().may_be(role, name)
        if language := self.languages[role]:
            return is_language(name, language)
        return not any(is_language(name, other) for other in self.languages.values() if other)


def _languages_in(names: Sequence[str]) -> dict[int, str]:
    """Map places to the languages that they mention. A text and its translation mention one."""
    codes = {i: code_of(name) for i, name in enumerate(names) if plain_name(name) != _ROW_NUMBER}
    codes = {place: code for place, code in codes.items() if code}
    return codes if len(set(codes.values())) > 1 else {}
