"""SRT and WebVTT. A cue keeps its times and its number of lines."""

import html
import re
from collections.abc import Iterator, Sequence
from functools import partial

from seqloom.errors import InputError
from seqloom.formats.messages.lines import wrapped
from seqloom.formats.messages.message import Spell
from seqloom.formats.translatable.base import Document
from seqloom.formats.translatable.units import InlineText, Stretch, Unit, collapsed, marks_in

_END = r"(?:\r\n|\r(?!\n)|\n)"
_TIMES = r"[ \t]*\d[\d:,.]++[ \t]*-->[^\r\n]*+"
_CUE = re.compile(rf"(?<![^\r\n]){_TIMES}((?:{_END}(?!(?:\d+{_END})?{_TIMES})[ \t]*+[^\r\n]++)*+)")
_MARK = re.compile(
    rf"(?P<DIVIDES>{_END}(?:<[a-z][^<>]{{0,200}}>)*[ \t]*(?:[-\u2013](?!\d)|>>|&gt;&gt;)"
    rf"|\{{\\[^{{}}]{{0,200}}\}}|</?v\b[^<>]{{0,200}}>)"
    r"|(?P<CLOSES></[a-zA-Z]{1,9}>)|(?P<OPENS><[a-zA-Z][^<>]{0,200}>)|(?P<ALONE><[\d:.]{1,20}>)"
)
"""A dash at the start of a line says that another person speaks."""
_SEAM = re.compile(rf"</i>{_END}<i>")
_SEAMED = re.compile(rf"(?:{_END}<i>(?![-\u2013&])[^<>{{}}\r\n]++</i>)++")
"""A cue in which each line has its own italics. Its sentence goes on over them."""


class Subtitles(Document):
    errors = "strict"

    def units(self) -> Iterator[Unit]:
        is_vtt = self.text.lstrip().startswith("WEBVTT")
        if self.text.strip() and not is_vtt and not _CUE.search(self.text):
            raise InputError(f"{self.path} has no times, as in 00:01:02,500 --> 00:01:04,000")

        def read(text: str) -> str:
            text = _SEAM.sub(" ", text)
            return collapsed(html.unescape(text) if is_vtt else text)

        text = InlineText(self.text, read, partial(self._speller, is_vtt))
        for cue in _CUE.finditer(self.text):
            marks = marks_in(self.text, _MARK, *cue.span(1))
            if _SEAMED.fullmatch(cue[1]):
                del marks[1:-1]
            yield from text.units(*cue.span(1), marks)

    def _speller(self, is_vtt: bool, places: Sequence[Stretch]) -> Spell:
        source = self.text[places[0][0] : places[-1][1]]
        seams = _SEAM.findall(source) if len(places) == 1 else []
        ends = seams or re.findall(_END, source)

        def spell(runs: list[str]) -> list[str]:
            text = wrapped("\0".join(runs).replace("-->", "\u2192"), len(ends) + 1)
            text = html.escape(text, quote=False) if is_vtt else text
            text += "</i><i>" * (len(seams) - text.count("\n"))  # for a line that it cannot fill
            return text.replace("\n", "".join(ends[:1]) or " ").split("\0")

        return spell
