"""Markdown, as CommonMark has it, with GitHub's tables and strikethrough."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from markdown_it import MarkdownIt, rules_inline
from markdown_it.common.utils import unescapeAll
from markdown_it.token import Token

from seqloom.formats.messages.message import Spell
from seqloom.formats.translatable.base import Document, edited
from seqloom.formats.translatable.html import html_units
from seqloom.formats.translatable.units import (
    TEMPLATE_TAG,
    InlineText,
    Mark,
    Role,
    Stretch,
    Unit,
    collapsed,
)

_FRONT_MATTER = re.compile(
    r"(?ms)\A(---|\+\+\+)[ \t]*\r?\n(?=[\w#\"'\[]|\s*[\w-]+ ?[:=]).*?^(?:\1|\.\.\.)[ \t]*\r?$"
)
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|\Z)")
_KEPT = re.compile(
    r"(?m)(?P<divides>\A\[[ xX]\] |\A\[![A-Z]+\]\s*|^\[\^[^\]\s]+\]:|\s*\{[#:.][^{}\n]*\}$"
    r"|\n?^[ \t]*(?::::|!!!|\?\?\?).*\n?)|\\[{}$]"
    r"|\[\^[^\]\s]{1,99}\]|\[\[[^\]\n]{1,200}\]\]|\$\$[^$]{1,9999}\$\$|\$(?!\s)[^$\n]{1,300}(?<!\s)\$(?!\d)"
    rf"|(?<!\w):[a-z0-9_+-]{{2,40}}:|https?://[^\s<]*[^\s<.,:;!?)]|{TEMPLATE_TAG}"
)
"""The common additions to it: tasks, alerts, footnotes, attributes, admonitions, wiki links,
mathematics, emoji, bare links and templates."""
_SPECIAL = re.compile(r"[\\`*\[\]<|]|~(?=~)|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)|#(?=#*\Z)|!\Z")
_STARTS_BLOCK = re.compile(r"\A(\d+(?=[.)](?: |\Z))|(?=[-+=#>~]))")
_VERBATIM = re.compile(
    r"""(?i)<(code|kbd|samp|var|tt|\w+(?=[^>]*(?:translate=["']?no|notranslate)))\b"""
)
_RULES = ["autolink", "backticks", "entity", "escape", "html_inline", "image", "link", "newline"]


def _noting_end(rule: Any, state: Any, silent: bool) -> bool:
    """The parser keeps no places within a line, so each rule is made to note where it stopped."""
    count = len(state.tokens)
    has_matched = rule(state, silent)
    if has_matched and len(state.tokens) > count:
        state.tokens[-1].meta["end"] = state.pos
    return bool(has_matched)


_PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"]).disable("text_join")
for _name in _RULES:
    _rule = getattr(rules_inline, "backtick" if _name == "backticks" else _name)
    _PARSER.inline.ruler.at(_name, partial(_noting_end, _rule))


class MarkdownText(Document):
    def units(self) -> Iterator[Unit]:
        front = _FRONT_MATTER.match(self.text)
        skipped = front.end() if front else 0
        line_starts = list(accumulate(map(len, _LINE.findall(self.text, skipped)), initial=skipped))
        references: dict[str, Any] = {}
        tokens = _PARSER.parse(self.text[skipped:], references)
        place = hidden_until = 0
        for before, token in zip([tokens[:1], *([x] for x in tokens)], tokens, strict=False):
            if token.type not in ("inline", "html_block") or not token.map or not token.content:
                continue
            holder = before[0].tag if token.type == "inline" else ""
            starts = line_starts[token.map[0] : token.map[1] + 1]
            if not (located := self._locate(token.content, starts, place, holder in ("th", "td"))):
                continue
            if located(0) < hidden_until:
                continue
            if not holder and (name := _VERBATIM.match(token.content)):  # it may span blocks
                closing = self.text.find(f"</{name[1]}>", located(0))
                hidden_until = closing + 1
            own: Iterable[Unit] = (
                html_units(token.content, self.path)
                if not holder
                else (
                    _inline_units(token.content, token.children or [], 0, references, holder == "p")
                )
            )
            for message, runs, _ in own:
                yield Unit(message, [(located(start), located(end)) for start, end in runs])
            place = located(len(token.content.rstrip()))

    def _locate(
        self, content: str, line_starts: Sequence[int], earliest: int, is_cell: bool
    ) -> Callable[[int], int] | None:
        """Map the places in a block's content, whose lines lack their prefixes, to the file."""
        shifts = []
        offset = 0
        for line, start, end in zip(
            content.split("\n"), line_starts, line_starts[1:], strict=False
        ):
            pieces = line.replace("|", "\0|").split("\0") if is_cell else [line]
            written = line.strip().replace("|", "\\|") if is_cell else line.strip()
            find = self.text.find if is_cell else self.text.rfind
            found = find(written, max(start, earliest), end) if written else start
            if found < 0:
                return None
            shift = found - offset - (len(line) - len(line.lstrip()))
            for number, piece in enumerate(pieces):  # a cell's bars have lost their backslashes
                shifts.append((offset + bool(number), shift + number))
                offset += len(piece)
            offset += 1
        offsets = [offset for offset, _ in shifts]
        return lambda place: place + shifts[bisect_right(offsets, place) - 1][1]


def _inline_units(
    content: str, tokens: Sequence[Token], start: int, references: Any, is_paragraph: bool
) -> Iterator[Unit]:
    """The tokens are those of a block or, from `start` on, of an image's description."""
    marks: list[Mark] = []
    opened: list[int] = []
    place = start
    hidden_until = 0
    for token in tokens:
        width = len(token.markup or token.content) if token.type != "link_open" else 1
        mark = Mark(
            place,
            start + token.meta["end"] if "end" in token.meta else place + width,
            _role_of(token),
        )
        place = mark.end
        if token.type == "link_open":
            opened.append(len(marks))
        if token.type == "link_close" and (first := opened.pop()) < len(marks):
            is_own_address = content[mark.start : mark.end] in ("]", "][]") or token.markup
            if is_own_address:
                marks[first:] = [Mark(marks[first].start, mark.end, Role.ALONE)]
                continue
        if mark.start < hidden_until or token.type in ("text", "text_special", "softbreak"):
            continue
        if token.type == "html_inline" and (name := _VERBATIM.match(token.content)):
            closing = content.find(f"</{name[1]}>", mark.end)
            hidden_until = mark.end if closing < 0 else closing + len(name[1]) + 3
            mark = Mark(mark.start, hidden_until, Role.ALONE)
        if token.type == "image" and content[
            mark.start + 3 + len(token.content) : mark.end
        ] not in ("", "[]"):
            yield from _inline_units(
                content, token.children or [], mark.start + 2, references, False
            )
        marks.append(mark)
    speller = partial(_speller, content, references, is_paragraph)
    yield from InlineText(content, _read, speller, _KEPT).units(start, place, marks)


def _role_of(token: Token) -> Role:
    if token.type == "hardbreak":
        return Role.DIVIDES
    return {1: Role.OPENS, -1: Role.CLOSES}.get(token.nesting, Role.ALONE)


def _read(text: str) -> str:
    return collapsed(unescapeAll(text))


def _speller(content: str, references: Any, is_paragraph: bool, places: Sequence[Stretch]) -> Spell:
    """Whether a mark counts as one depends on its neighbours, so the result is parsed again."""
    start, end = places[0][0], places[-1][1]

    def marks_of(text: str) -> list[Any]:
        tokens = _PARSER.parseInline(text, references)[0].children or []
        marks = (x for x in tokens if x.type not in ("text", "text_special", "softbreak"))
        return [(mark.type, mark.attrs, mark.content) for mark in marks]

    def spell(runs: list[str]) -> list[str] | None:
        runs = [_SPECIAL.sub(r"\\\g<0>", run) for run in runs]
        if is_paragraph:
            runs[0] = _STARTS_BLOCK.sub(r"\1\\", runs[0])
        edits = [(a - start, b - start, run) for (a, b), run in zip(places, runs, strict=True)]
        before, after = content[max(start - 1, 0) : start], content[end : end + 1]
        old, new = content[start:end], edited(content[start:end], edits)
        is_inside = (before.strip() and not new[0].isalnum() and old[0].isalnum()) or (
            after.strip() and not new[-1].isalnum() and old[-1].isalnum()
        )
        if is_inside:  # the marks around it may depend on its ends
            old, new = content, content[:start] + new + content[end:]
        is_block = is_paragraph and len(_PARSER.parse(new)) != len(_PARSER.parse(old))
        return runs if marks_of(old) == marks_of(new) and not is_block else None

    return spell
