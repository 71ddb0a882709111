"""Messages by key in JSON, as i18next, browser extensions, FormatJS and Flutter keep them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from seqloom.errors import InputError
from seqloom.formats.messages.message import Message
from seqloom.formats.messages.plurals import CATEGORIES
from seqloom.formats.text import has_surrogate
from seqloom.formats.translatable.base import Document, Edit, PluralForm
from seqloom.formats.translatable.units import Stretch, Unit

_TOKEN = re.compile(r'("(?:[^"\\]++|\\.)*+")(\s*:)?|[{}\[\],]')
_PLURAL_KEY = re.compile(rf"(?s)(.*_)({'|'.join(CATEGORIES)})")
_TEXT_KEYS = {"message", "defaultMessage"}
_ABOUT_TEXT = {"description", "placeholders", "id"}
"""Beside one of those keys, these are for translators and programs."""
_COUNT = re.compile(r"\{\s*count\b")
_COMMA = re.compile(r"\s*,\s*")


class _Value(NamedTuple):
    path: tuple[str, ...]
    text: str
    place: Stretch
    key: Stretch


class JsonMessages(Document):
    def units(self) -> Iterator[Unit]:
        values = [x for x in self._values() if not any(y.startswith(("@", "$")) for y in x.path)]
        described = {x.path[:-1] for x in values if len(x.path) > 1 and x.path[-1] in _TEXT_KEYS}
        is_ascii = not self.encoding.name.startswith("utf") or (
            self.text.isascii() and "\\u" in self.text
        )

        def spell(runs: list[str]) -> list[str]:
            return [json.dumps(runs[0], ensure_ascii=is_ascii)]

        is_catalogue = all(x.path[:1] in described for x in values)
        for path, text, place, _ in values:
            if not is_catalogue or _ABOUT_TEXT.isdisjoint(path[1:2]):
                plural = _PLURAL_KEY.fullmatch("".join(path[-1:]))
                form = plural[2] if plural else ""
                yield Unit(Message(text, (), "", form, ".".join(path), True, spell), [place])

    def plurals(self) -> Iterator[Sequence[PluralForm]]:
        """Keys such as `size_few` may be no plurals, unless a text shows the count."""
        groups: defaultdict[tuple[str, ...], dict[str, _Value]] = defaultdict(dict)
        for value in self._values():
            if value.key != value.place and (plural := _PLURAL_KEY.fullmatch(value.path[-1])):
                groups[*value.path[:-1], plural[1]][plural[2]] = value
        for forms in groups.values():
            if forms.keys() == {"one", "other"} or any(
                _COUNT.search(x.text) for x in forms.values()
            ):
                yield [self._form(value, name) for name, value in forms.items()]

    def language_code(self, language: str) -> Edit | None:
        stated = (value.place for value in self._values() if value.path == ("@@locale",))
        return next(((*place, json.dumps(language.replace("-", "_"))) for place in stated), None)

    def _form(self, value: _Value, name: str) -> PluralForm:
        start, end = value.key[0], value.place[1]
        before = self.text[max(start - 200, 0) : start]
        indent = before[len(before.rstrip()) :]
        comma = _COMMA.match(self.text, end)
        whole = (start, comma.end()) if comma else (self.text.rfind(",", 0, start), end)
        stem = self.text[start : value.key[1] - len(name) - 1]
        rest = self.text[value.key[1] - 1 : end]
        is_ordinal = stem.endswith("_ordinal_")
        return PluralForm(
            name, (start, end), whole, f",{indent}", lambda new: stem + new + rest, is_ordinal
        )

    def _values(self) -> Iterator[_Value]:
        try:
            json.loads(self.text, parse_int=str)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{self.path}, line {error.lineno}: not valid JSON: {error.msg}"
            ) from error
        except RecursionError as error:
            raise InputError(f"{self.path} is nested too deeply") from error
        path: list[str | int] = []
        key = 0, 0
        for token in _TOKEN.finditer(self.text):
            if token[2]:
                path[-1], key = json.loads(token[1]), token.span(1)
            elif token[1]:
                if has_surrogate(text := json.loads(token[1])):
                    raise InputError(
                        f"{self.path}, line {self.line_at(token.start())}: half a surrogate pair"
                    )
                has_key = path and isinstance(path[-1], str)
                yield _Value(
                    tuple(map(str, path)), text, token.span(), key if has_key else token.span()
                )
            elif token[0] in "{[":
                path.append("" if token[0] == "{" else 0)
            elif token[0] != ",":
                path.pop()
            elif isinstance(path[-1], int):
                path[-1] += 1
