"""Transcripts as the text of subtitles, of alignments and of tables."""

import csv
import html
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import zip_longest
from unicodedata import east_asian_width

from seqloom.tasks.speech.ctc.text import joined
from seqloom.tasks.speech.ctc.timing import Transcript, Word

_LINE_COLUMNS = 42
_LONGEST_CUE = 7.0  # seconds, as are the next three
_SHORTEST_CUE = 1.0
_LINGER = 0.3
_PAUSE = 0.7
_SENTENCE_END = re.compile("[.!?\u3002\uff01\uff1f]$")
_SRT_MARKUP = re.compile(r"[<{]|--(?=>)")


@dataclass(frozen=True)
class Format:
    write: Callable[[Transcript], str]
    header: str = ""
    suffix: str = ""
    """A format that has one needs a file for each transcript."""


def _text(transcript: Transcript) -> str:
    return f"{transcript.text}\n"


def _tsv(transcript: Transcript) -> str:
    table = io.StringIO()
    csv.writer(table, delimiter="\t", lineterminator="\n").writerows(
        (transcript.file, f"{x.start:.3f}", f"{x.end:.3f}", x.word, f"{x.confidence:.4f}")
        for x in transcript.words
    )
    return table.getvalue()


def _json(transcript: Transcript) -> str:
    record = asdict(transcript)
    optional = [key for key in ("utterance", "error") if record[key]]
    shown = {key: record[key] for key in ("file", *optional, "text", "words")}
    return json.dumps(shown, ensure_ascii=False) + "\n"


def _ctm(transcript: Transcript) -> str:
    name = "_".join(transcript.recording.split())
    channel = (transcript.channel or 0) + 1
    return "".join(
        f"{name} {channel} {x.start:.3f} {x.end - x.start:.3f} {x.word} {x.confidence:.4f}\n"
        for x in transcript.words
    )


def _textgrid(transcript: Transcript) -> str:
    """Praat's long text form, with one tier whose intervals leave no gaps."""
    intervals = []
    time = transcript.start
    for word in transcript.words:
        intervals += [(time, word.start, ""), (word.start, word.end, word.word)]
        time = word.end
    intervals = [x for x in (*intervals, (time, transcript.end, "")) if x[0] < x[1]]
    extent = [f"xmin = {transcript.start}", f"xmax = {transcript.end}"]
    tier = ['class = "IntervalTier"', 'name = "words"', *extent]
    tier.append(f"intervals: size = {len(intervals)}")
    for number, (start, end, text) in enumerate(intervals, 1):
        tier += [f"intervals [{number}]:", f"    xmin = {start}", f"    xmax = {end}"]
        tier.append(f"    text = {_quoted(text)}")
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", *extent]
    lines += ["tiers? <exists>", "size = 1", "item []:", "    item [1]:"]
    return "".join(f"{line}\n" for line in (*lines, *(f"        {line}" for line in tier)))


def _srt(transcript: Transcript) -> str:
    """It has no escapes, so an invisible character breaks up what would be read as markup."""
    return "".join(
        f"{number}\n{_clock(start, ',')} --> {_clock(end, ',')}\n"
        + _SRT_MARKUP.sub("\\g<0>\u2060", text)
        + "\n\n"
        for number, (start, end, text) in enumerate(cues(transcript), 1)
    )


def _vtt(transcript: Transcript) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_clock(start, '.')} --> {_clock(end, '.')}\n{html.escape(text, quote=False)}\n\n"
        for start, end, text in cues(transcript)
    )


FORMATS = {
    "text": Format(_text),
    "tsv": Format(_tsv, header="file\tstart\tend\tword\tconfidence\n"),
    "json": Format(_json),
    "ctm": Format(_ctm),
    "textgrid": Format(_textgrid, suffix=".TextGrid"),
    "srt": Format(_srt, suffix=".srt"),
    "vtt": Format(_vtt, suffix=".vtt"),
}


def cues(transcript: Transcript) -> Iterator[tuple[float, float, str]]:
    """Yield the start, the end and the one or two lines of each subtitle."""
    groups: list[list[Word]] = []
    for word in transcript.words:
        if groups and _has_room(groups[-1], word):
            groups[-1].append(word)
        else:
            groups.append([word])
    for group, following in zip_longest(groups, groups[1:]):
        start = group[0].start
        seconds = min(max(group[-1].end + _LINGER - start, _SHORTEST_CUE), _LONGEST_CUE)
        latest = following[0].start if following else transcript.end
        yield start, min(start + seconds, latest), "\n".join(_lines(group))


def _has_room(group: Sequence[Word], word: Word) -> bool:
    last = group[-1]
    return (
        word.start - last.end < _PAUSE
        and word.end - group[0].start <= _LONGEST_CUE
        and not (_SENTENCE_END.search(last.word) and word.start - group[0].start > _SHORTEST_CUE)
        and max(map(_columns, _lines([*group, word]))) <= _LINE_COLUMNS
    )


def _lines(group: Sequence[Word]) -> list[str]:
    """Return one line if the words fit it, and otherwise the two that are most even."""
    words = [word.word for word in group]
    if len(words) == 1 or _columns(joined(words)) <= _LINE_COLUMNS:
        return [joined(words)]
    ways = ([joined(words[:cut]), joined(words[cut:])] for cut in range(1, len(words)))
    return min(ways, key=lambda lines: max(map(_columns, lines)))


def _columns(line: str) -> int:
    return len(line) + sum(east_asian_width(sign) in "WF" for sign in line if not sign.isascii())


def _clock(seconds: float, separator: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{separator}{milliseconds:03}"


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
