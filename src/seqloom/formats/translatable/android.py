"""Android's `strings.xml`: strings, their arrays, and plurals."""

import html
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from xml.parsers import expat

from seqloom.errors import InputError
from seqloom.formats.translatable.base import Document, PluralForm
from seqloom.formats.translatable.units import InlineText, Role, Stretch, Unit, collapsed, marks_in

_TAG = re.compile(r"""<(?:"[^"]*+"|'[^']*+'|[^'">])*+>""")
_MARK = re.compile(
    r"(?s)(?P<DIVIDES><!\[CDATA\[.*?\]\]>)"
    r"""|(?P<ALONE><!--.*?-->|<\?.*?\?>|<(?:"[^"]*+"|'[^']*+'|[^'">])*+(?<=/)>|<xliff:g\b.*?</xliff:g\s*>"""
    r"|\\u00(?:20|[aA]0)|&(?!amp;|lt;|gt;|quot;|apos;|#)[^;]++;)"
    rf"|(?P<CLOSES></[^>]*+>)|(?P<OPENS>{_TAG.pattern})"
)
_QUOTED = re.compile(r'(?s)\s*"((?:[^"\\]|\\.)*+)"\s*')
_ESCAPE = re.compile(r'(?s)\\(?:u((?![dD][89a-fA-F])[0-9a-fA-F]{4})|(.))|"')
_ESCAPED = {"n": "\n", "t": "\t"}
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", '"': '\\"', "\n": "\\n", "\t": "\\t"})
_SURROGATES = re.compile(r"(?:\\u[dD][89a-fA-F]\w\w)+")
_REFERENCE = re.compile(r"\A(\s*)([@?])")
_QUANTITY = re.compile(r"""(?<=quantity=["'])\w+""")
_HOLDERS = {("string",), ("string-array", "item"), ("plurals", "item")}


@dataclass(frozen=True)
class _Entry:
    name: str
    quantity: str
    number: int
    place: Stretch
    content: Stretch


class AndroidStrings(Document):
    declaration = rb"""<\?xml\s[^<>]*encoding\s*=\s*["']([\w-]+)"""

    def units(self) -> Iterator[Unit]:
        for entry in self._entries():
            start, end = entry.content
            if _REFERENCE.match(self.text[start:end]):
                continue
            if quoted := _QUOTED.fullmatch(self.text, start, end):
                start, end = quoted.span(1)
            marks = marks_in(self.text, _MARK, start, end)
            units = [*self._inline(bool(quoted), is_xml=True).units(start, end, marks)]
            for section in (mark for mark in marks if mark.role == Role.DIVIDES):
                inside = section.start + len("<![CDATA["), section.end - len("]]>")
                units += self._inline(bool(quoted), is_xml=False).units(
                    *inside, marks_in(self.text, _MARK, *inside)
                )
            written = self.text[slice(*entry.content)] if len(units) == 1 else ""
            for part, (message, runs, _) in enumerate(units):
                key = f"{entry.name} {entry.quantity or entry.number} {part}"
                own = replace(
                    message, form=entry.quantity, key=key, keeps_lines=True, written=written
                )
                yield Unit(own, runs, entry.content)

    def plurals(self) -> Iterator[Sequence[PluralForm]]:
        groups = defaultdict(list)
        for entry in self._entries():
            if entry.quantity:
                start, end = entry.place
                before = self.text[max(start - 200, 0) : start]
                indent = before[len(before.rstrip()) :]
                renamed = partial(_QUANTITY.sub, string=self.text[start:end], count=1)
                groups[entry.name].append(
                    PluralForm(
                        entry.quantity, entry.place, (start - len(indent), end), indent, renamed
                    )
                )
        return iter(groups.values())

    def _inline(self, is_quoted: bool, is_xml: bool) -> InlineText:
        def read(text: str) -> str:
            text = html.unescape(text) if is_xml else text
            return _ESCAPE.sub(_unescaped, text if is_quoted else collapsed(text))

        def spell(runs: list[str]) -> list[str]:
            runs = [_REFERENCE.sub(r"\1\\\2", run.translate(_ESCAPES)) for run in runs]
            if is_xml:
                return [html.escape(run, quote=False) for run in runs]
            return [re.sub(r"\](?=\]|\Z)", r"\\u005D", run) for run in runs]

        return InlineText(self.text, read, lambda _: spell, _SURROGATES)

    def _entries(self) -> list[_Entry]:
        """Find what is to be translated. Expat, unlike lxml, tells where each element stands."""
        content = self.text.encode()
        parser = expat.ParserCreate("utf-8")
        entries: list[_Entry] = []
        around: list[tuple[str, dict[str, str], int]] = []
        known = [0, 0]  # a place in the bytes, and in the text
        numbers: defaultdict[str, int] = defaultdict(int)

        def place() -> int:
            index = parser.CurrentByteIndex
            known[:] = index, known[1] + len(content[known[0] : index].decode())
            return known[1]

        def start(name: str, attributes: dict[str, str]) -> None:
            if not around and name != "resources":
                raise InputError(
                    f"{self.path} is XML that holds <{name}>, but translate reads only Android's "
                    "<resources>; convert the file to PO or XLIFF"
                )
            around.append((name, attributes, place()))

        def end(_: str) -> None:
            names = (x.get("type", name) if name == "item" else name for name, x, _ in around[1:4])
            is_holder = tuple(names) in _HOLDERS
            is_wanted = is_holder and all(x.get("translatable") != "false" for _, x, _ in around)
            _, attributes, first = around[-1]
            opening = _TAG.match(self.text, first)
            if is_wanted and opening and not opening[0].endswith("/>"):
                name, last = around[1][1].get("name", "") + around[1][1].get("product", ""), place()
                numbers[name] += 1
                whole = first, self.text.index(">", last) + 1
                entries.append(
                    _Entry(
                        name,
                        attributes.get("quantity", ""),
                        numbers[name],
                        whole,
                        (opening.end(), last),
                    )
                )
            around.pop()

        parser.StartElementHandler, parser.EndElementHandler = start, end
        parser.DefaultHandler = len  # with such a handler, it leaves entities as they are
        try:
            parser.Parse(content, True)
        except expat.ExpatError as error:
            problem = expat.ErrorString(error.code)
            raise InputError(
                f"{self.path}, line {error.lineno}: not valid XML: {problem}"
            ) from error
        return entries


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 16)) if escape[1] else _ESCAPED.get(escape[2], escape[2] or "")
