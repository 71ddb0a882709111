"""Transcripts with their times, and writing them as subtitles, alignments and tables."""

import csv
import html
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import chain, count, zip_longest
from pathlib import Path
from unicodedata import east_asian_width

from seqloom.errors import InputError
from seqloom.files import PathLike
from seqloom.formats.audio.words import joined
from seqloom.formats.outputs import is_stream, writing
from seqloom.terminal import printable

_LINE_COLUMNS = 42
_LONGEST_CUE = 7.0  # seconds, as are the next three
_SHORTEST_CUE = 1.0
_LINGER = 0.3
_PAUSE = 0.7
_SENTENCE_END = re.compile("[.!?\u3002\uff01\uff1f]$")
_FORMULA = re.compile(r"\s*(?![+-][\d.,]+%?$)[=+@-].*[\w\"]", re.DOTALL)
_LEFT_BY_JSON = re.compile("[\x7f-\x9f]")  # the control characters that it need not escape
_SRT_MARKUP = re.compile(r"[<{]|--(?=>)")


@dataclass(frozen=True)
class Word:
    word: str
    start: float
    """In seconds from the beginning of the file."""
    end: float
    confidence: float
    """The geometric mean, over its characters, of the highest posterior that each has."""
    aligned: bool = True
    """If not, the word of a given transcript was not heard, and its times are only a guess."""


@dataclass(frozen=True)
class Transcript:
    """What was recognised in a recording, or in its stretch from `start` to `end`."""

    file: str
    text: str
    words: list[Word]
    start: float = 0.0
    end: float = 0.0
    utterance: str = ""
    """Its name in a corpus."""
    recording: str = ""
    """That of the whole recording there."""
    error: str = ""
    """If there is no result, the reason."""
    channel: int | None = None
    """The one that was transcribed, from 0, if they were not mixed."""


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
        (
            _cell(transcript.file),
            f"{x.start:.3f}",
            f"{x.end:.3f}",
            _cell(x.word),
            f"{x.confidence:.4f}",
        )
        for x in transcript.words
    )
    return table.getvalue()


def _cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from taking the text for a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def _json(transcript: Transcript) -> str:
    record = asdict(transcript)
    optional = [key for key in ("utterance", "error") if record[key]]
    shown = {key: record[key] for key in ("file", *optional, "text", "words")}
    for word in shown["words"]:
        if word["aligned"]:
            del word["aligned"]
    line = json.dumps(shown, ensure_ascii=False)
    return _LEFT_BY_JSON.sub(lambda match: json.dumps(match[0]).strip('"'), line) + "\n"


def _ctm(transcript: Transcript) -> str:
    name = "_".join(transcript.recording.split())
    channel = (transcript.channel or 0) + 1
    return "".join(
        f"{name} {channel} {x.start:.3f} {x.end - x.start:.3f} {x.word} {x.confidence:.4f}\n"
        for x in transcript.words
    )


def _textgrid(transcript: Transcript) -> str:
    """Praat's long text form. Words that were not aligned have a tier of their own."""
    tiers = {"words": [word for word in transcript.words if word.aligned]}
    if unaligned := [word for word in transcript.words if not word.aligned]:
        tiers["unaligned"] = unaligned
    extent = [f"xmin = {transcript.start}", f"xmax = {transcript.end}"]
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", *extent]
    lines += ["tiers? <exists>", f"size = {len(tiers)}", "item []:"]
    for number, (name, words) in enumerate(tiers.items(), 1):
        tier = ['class = "IntervalTier"', f'name = "{name}"', *extent]
        tier += _intervals(words, transcript.start, transcript.end)
        lines += [f"    item [{number}]:", *(f"        {line}" for line in tier)]
    return "".join(f"{line}\n" for line in lines)


def _intervals(words: Sequence[Word], time: float, last: float) -> Iterator[str]:
    """Yield the lines of intervals that leave no gaps."""
    intervals = []
    for word in words:
        intervals += [(time, word.start, ""), (word.start, word.end, word.word)]
        time = word.end
    intervals = [x for x in (*intervals, (time, last, "")) if x[0] < x[1]]
    yield f"intervals: size = {len(intervals)}"
    for number, (start, end, text) in enumerate(intervals, 1):
        escaped = text.replace('"', '""')
        yield from (f"intervals [{number}]:", f"    xmin = {start}", f"    xmax = {end}")
        yield f'    text = "{escaped}"'


def _srt(transcript: Transcript) -> str:
    """It has no escapes, so an invisible character breaks up what would be read as markup."""
    return "".join(
        f"{number}\n{_clock(start, ',')} --> {_clock(end, ',')}\n"
        + _SRT_MARKUP.sub("\\g<0>\u2060", text)
        + "\n\n"
        for number, (start, end, text) in enumerate(_cues(transcript), 1)
    )


def _vtt(transcript: Transcript) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_clock(start, '.')} --> {_clock(end, '.')}\n{html.escape(text, quote=False)}\n\n"
        for start, end, text in _cues(transcript)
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


def _cues(transcript: Transcript) -> Iterator[tuple[float, float, str]]:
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


Write = Callable[[Transcript], None]


@contextmanager
def open_output(form: Format, place: PathLike, overwrite: bool) -> Iterator[Write]:
    """For a format that has a suffix, a place without it is a folder, unless it is a stream."""
    if form.suffix and Path(place).suffix.lower() != form.suffix.lower() and not is_stream(place):
        if Path(place).is_file():
            raise InputError(f"{place} is a file; give --output a folder, or a {form.suffix} file")
        yield _into_folder(form, Path(place), overwrite)
        return
    with writing(place, overwrite=overwrite) as stream:

        def put(text: str) -> None:
            stream.write(printable(text).encode(errors="surrogateescape"))
            stream.flush()

        if form.suffix:
            yield from _only_one(form, put)
        else:
            put(form.header)
            yield lambda transcript: put(form.write(transcript))


def _only_one(form: Format, put: Callable[[str], None]) -> Iterator[Write]:
    """Hold the transcript back until it is known to be the only one, and sound."""
    held: list[Transcript] = []

    def hold(transcript: Transcript) -> None:
        if held:
            raise InputError(f"each recording needs a {form.suffix} file; give --output a folder")
        if transcript.error:
            raise InputError(transcript.error)
        held.append(transcript)

    yield hold
    put("".join(map(form.write, held)))


def _into_folder(form: Format, folder: Path, overwrite: bool) -> Write:
    """Name each file after its utterance or recording. The later of two alike is numbered."""
    taken: set[str] = set()

    def write(transcript: Transcript) -> None:
        stem = re.sub(r"[/\\:]", "_", transcript.utterance or Path(transcript.file).stem)
        names = chain([stem], (f"{stem}-{number}" for number in count(2)))
        name = next(name for name in names if name.casefold() not in taken)
        taken.add(name.casefold())
        if not transcript.error:
            with writing(folder / f"{name}{form.suffix}", overwrite=overwrite) as stream:
                stream.write(printable(form.write(transcript)).encode())

    return write
