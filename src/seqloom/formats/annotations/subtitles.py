"""SRT and WebVTT, as tiers of what is said."""

import html
import re
from collections import defaultdict

from seqloom.errors import InputError, import_extra
from seqloom.formats.annotations.tiers import Cue, Tier

_TIMES = {"srt": "00:01:02,500 --> 00:01:04,000", "vtt": "01:02.500 --> 01:04.000"}
_CLOCK = re.compile(r"\d:\d|->")
_ARROW = re.compile(r"\s*\d[\s\d:,.]*-+>")
_AFTER_CUE = re.compile(r"\n[ \t]*\n")
_WORD_TIME = re.compile(r"<[\d:.]{1,20}>")
_VOICE = re.compile(r"<v(?:\.[\w.]{1,100})? ([^<>]{1,100})>")
_MARKUP = re.compile(
    r"<rt>[^<>]*</rt>|</?(?:[bcisuv]|font|lang|ruby|rt)\b[^<>]{0,200}>|\{\\[^{}]{0,200}\}|\u2060",
    re.IGNORECASE,
)
_TURN = re.compile(
    r"^[ \t]*(?:(?:[-\u2013]|>>)[ \t]*(?!\d))?(?:[A-Z][A-Z .\d]{1,30}: )?", re.MULTILINE
)
"""A dash, or a name in capitals, that says who speaks."""


def read_subtitles(content: str, path: str) -> list[Tier]:
    """Return a tier for each voice."""
    form = "vtt" if content.lstrip().startswith("WEBVTT") else "srt"
    parse = import_extra("pysubs2", "speech").SSAFile.from_string
    lines = _WORD_TIME.sub("", content).splitlines()
    for number, line in enumerate(lines, 1):
        # The library would take faulty times for more text of the cue before.
        try:
            is_faulty = bool(_CLOCK.search(line) and not parse(line, form) and _ARROW.match(line))
        except ValueError:
            is_faulty = True
        if is_faulty:
            raise InputError(f"{path}, line {number}: expected times as in {_TIMES[form]}")
    events = parse("\n".join(lines), form, keep_html_tags=True)
    voices = defaultdict(list)
    is_rolling, shown = "\nKind: captions" in content[:100], ""
    for event in events:
        # The library takes a note, and the name of the next cue, for more of the text.
        text = event.text.replace("\\N", "\n")
        text = _AFTER_CUE.split(text)[0] if form == "vtt" else text
        voice = _VOICE.search(text)
        said = _TURN.sub("", html.unescape(_MARKUP.sub("", text))).strip()
        if is_rolling:  # each cue begins with the line that the one before ended with
            said, shown = said.removeprefix(shown).strip(), said.rpartition("\n")[2]
        if said:
            voices[voice[1].strip() if voice else ""].append(
                Cue(event.start / 1000, event.end / 1000, said)
            )
    return [Tier("text", cues, voice) for voice, cues in voices.items()]
