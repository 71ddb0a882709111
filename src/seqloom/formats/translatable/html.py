"""HTML: the text of its elements, and of the attributes that readers see."""

import html
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from html.parser import HTMLParser
from itertools import accumulate
from typing import NamedTuple

from seqloom.errors import InputError
from seqloom.formats.messages.message import Spell
from seqloom.formats.translatable.base import Document, Edit
from seqloom.formats.translatable.units import (
    TEMPLATE_TAG,
    InlineText,
    Mark,
    Role,
    Stretch,
    Unit,
    collapsed,
)

_INLINE = {
    "a", "abbr", "b", "bdi", "bdo", "big", "br", "cite", "code", "data", "del", "dfn", "em", "font",
    "i", "img", "input", "ins", "kbd", "mark", "math", "q", "s", "samp", "small", "span", "strong",
    "sub", "sup", "svg", "time", "tt", "u", "var", "wbr",
}  # fmt: skip
_VOID = {
    "area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "param", "source",
    "track", "wbr",
}  # fmt: skip
_UNTRANSLATED = {
    "code", "kbd", "listing", "math", "pre", "samp", "script", "style", "svg", "textarea", "tt",
    "var", "xmp",
}  # fmt: skip
_ENDED_BY = {
    **dict.fromkeys(["dd", "dt"], ("dd", "dt")),
    **dict.fromkeys(["td", "th"], ("td", "th", "tr")),
    **{name: (name,) for name in ("li", "option", "tr")},
}
"""The elements whose end tags may be left out. Any block ends a `p`."""
_SHOWN = ["alt", "aria-description", "aria-label", "label", "placeholder", "title"]
_DESCRIBING = re.compile(r"(?:og:|twitter:)?(?:description|title)")
_ATTRIBUTE = re.compile(r"""[\s/"']([^\s/>="']++)\s*=\s*(?:"([^"]*+)"|'([^']*+)'|([^\s>]*+))""")
_LANGUAGE = re.compile(r"""(?i)<html\b[^<>]{0,999}?\slang=["']?([\w-]+)""")
_KEPT = re.compile(TEMPLATE_TAG)


class HtmlPage(Document):
    declaration = rb"""(?i)<(?:meta\s[^<>]*charset|\?xml\s[^<>]*encoding)\s*=\s*["']?([\w-]+)"""

    def units(self) -> Iterable[Unit]:
        return html_units(self.text, self.path)

    def language_code(self, language: str) -> Edit | None:
        stated = _LANGUAGE.search(self.text)
        return (*stated.span(1), html.escape(language.replace("_", "-"))) if stated else None

    def encoded(self, text: str) -> bytes:
        """A browser would have to guess the encoding of a whole page that never needed one."""
        if not self.is_declared and self.text.isascii() and re.search(r"(?i)<html\b", self.text):
            text = text.encode("ascii", self.errors).decode()
        return super().encoded(text)


def html_units(text: str, path: str) -> list[Unit]:
    tags = _Tags(text, path)
    body = InlineText(text, _read, lambda _: _spell_text, _KEPT)
    return [*body.units(0, tags.end, tags.marks), *tags.attributes]


def _read(text: str) -> str:
    return collapsed(html.unescape(text))


def _spell_text(runs: list[str]) -> list[str]:
    return [html.escape(run, quote=False).replace("\xa0", "&nbsp;") for run in runs]


class _Open(NamedTuple):
    name: str
    is_translated: bool


class _Tags(HTMLParser):
    """Finds the marks of a page. All of an element that is not translated is one mark."""

    def __init__(self, text: str, path: str) -> None:
        super().__init__(convert_charrefs=True)
        self.marks: list[Mark] = []
        self.attributes: list[Unit] = []
        self._written = text
        # The signs inside a template's tags are none of the page's.
        self._text = text = _KEPT.sub(lambda tag: re.sub("[<>\"']", "_", tag[0]), text)
        self._line_starts = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]
        self._open = [_Open("", True)]
        self._counts: Counter[str] = Counter()
        try:
            self.feed(text)
        except AssertionError as error:  # as it reports a faulty declaration
            raise InputError(f"{path}, line {self.getpos()[0]}: not valid HTML: {error}") from error
        # What it has not taken is text that might end in a reference, or else a tag without an end.
        is_text = "<" not in text[self._place :] and self._open[-1].is_translated
        self.end = len(text) if is_text else self._place
        self._hide_up_to(self.end)

    @property
    def _place(self) -> int:
        line, column = self.getpos()
        return self._line_starts[line - 1] + column

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._start(tag, attrs, is_empty=tag in _VOID)

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._start(tag, attrs, is_empty=True)

    def handle_endtag(self, tag: str) -> None:
        is_open = self._counts[tag] > 0
        self._add(
            self._text.find(">", self._place) + 1, tag, Role.CLOSES if is_open else Role.ALONE
        )
        while is_open and self._close() != tag:
            pass

    def handle_comment(self, data: str) -> None:
        start = self._text.find(data, self._place + 2) + len(data)
        self._add(self._text.find(">", start) + 1, "span", Role.ALONE)

    def handle_decl(self, decl: str) -> None:
        start = self._place + len(decl)
        self._add(self._text.find(">", start) + 1, "", Role.DIVIDES)

    handle_pi = unknown_decl = handle_decl  # type: ignore[assignment]

    def _start(self, tag: str, attrs: list[tuple[str, str | None]], is_empty: bool) -> None:
        values = {name: (value or "").lower() for name, value in attrs}
        self._hide_up_to(self._place)
        while tag in _ENDED_BY.get(last := self._open[-1].name, ()) or (
            last == "p" and tag not in _INLINE
        ):
            self._close()
        is_wanted = self._open[-1].is_translated or values.get("translate") in ("", "yes")
        is_wanted &= values.get("translate") != "no" and "notranslate" not in values.get(
            "class", ""
        )
        end = self._place + len(self.get_starttag_text() or "")
        if is_wanted:
            self.attributes += self._attribute_units(tag, values, end)
        is_translated = is_wanted and tag not in _UNTRANSLATED
        self._add(end, tag, Role.OPENS if is_translated and not is_empty else Role.ALONE)
        if not is_empty:
            self._open.append(_Open(tag, is_translated))
            self._counts[tag] += 1

    def _close(self) -> str:
        name = self._open.pop().name
        self._counts[name] -= 1
        return name

    def _add(self, end: int, tag: str, role: Role) -> None:
        if not self._hide_up_to(end):
            self.marks.append(Mark(self._place, end, role if tag in _INLINE else Role.DIVIDES))

    def _hide_up_to(self, end: int) -> bool:
        if is_hidden := not self._open[-1].is_translated:
            self.marks[-1] = self.marks[-1]._replace(end=end)
        return is_hidden

    def _attribute_units(self, tag: str, values: dict[str, str], end: int) -> Iterator[Unit]:
        shown = list(_SHOWN)
        if tag == "input" and values.get("type") in ("button", "reset", "submit"):
            shown += ["value"] * ("name" not in values)  # or else a form would send it
        if tag == "meta" and _DESCRIBING.fullmatch(
            values.get("name") or values.get("property", "")
        ):
            shown.append("content")
        for attribute in _ATTRIBUTE.finditer(self._text, self._place, end):
            if attribute[1].lower() in shown and (group := attribute.lastindex):
                quote = {2: '"', 3: "'"}.get(group, "")
                text = InlineText(self._written, _read, _attribute_speller(quote), _KEPT)
                yield from text.units(*attribute.span(group), ())


def _attribute_speller(quote: str) -> Callable[[Sequence[Stretch]], Spell]:
    ending = re.compile(quote or r"""[\s"'=`]""")
    return lambda _: (
        lambda runs: [ending.sub(lambda x: f"&#{ord(x[0])};", run) for run in _spell_text(runs)]
    )
