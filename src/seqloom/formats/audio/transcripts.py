"""Transcripts with their times, and writing them as subtitles, alignments and tables."""

import csv
import html
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain, count, zip_longest
from pathlib import Path
from unicodedata import east_asian_width

from seqloom.errors import InputError
from seqloom.files import PathLike
from seqloom.formats.annotations.elan import elan_text
from seqloom.formats.annotations.textgrid import textgrid_text
from seqloom.formats.annotations.tiers import Cue, Tier
from seqloom.formats.audio.words import joined
from seqloom.formats.outputs import is_stream, writing
from seqloom.terminal import printable

_LINE_COLUMNS = 42
_LONGEST_UTTERANCE = 20.0  # seconds, as are the next four
_LONGEST_CUE = 7.0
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
    """The geometric mean, over its characters, of the model's probability for each."""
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


def _tiers(transcript: Transcript, has_utterances: bool = True) -> list[Tier]:
    """Words that were not aligned have a tier of their own."""

    def cues(groups: Iterable[Sequence[Word]]) -> list[Cue]:
        return [Cue(x[0].start, x[-1].end, joined(word.word for word in x)) for x in groups]

    words = transcript.words
    utterances = Tier("utterances", cues(_utterances(words)))
    tiers = [utterances] if has_utterances else []
    tiers.append(Tier("words", cues([word] for word in words if word.aligned)))
    unaligned = cues([word] for word in words if not word.aligned)
    return [*tiers, Tier("unaligned", unaligned)] if unaligned else tiers


def _textgrid(transcript: Transcript, has_utterances: bool = True) -> str:
    return textgrid_text(_tiers(transcript, has_utterances), transcript.start, transcript.end)


def _eaf(transcript: Transcript) -> str:
    return elan_text(_tiers(transcript), Path(transcript.file))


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
    "eaf": Format(_eaf, suffix=".eaf"),
    "srt": Format(_srt, suffix=".srt"),
    "vtt": Format(_vtt, suffix=".vtt"),
}
FORMATS_OF_ALIGNMENTS = FORMATS | {
    "textgrid": Format(partial(_textgrid, has_utterances=False), suffix=".TextGrid")
}


def _grouped(
    words: Iterable[Word], belongs: Callable[[Sequence[Word], Word], bool]
) -> list[list[Word]]:
    groups: list[list[Word]] = []
    for word in words:
        if groups and belongs(groups[-1], word):
            groups[-1].append(word)
        else:
            groups.append([word])
    return groups


def _cues(transcript: Transcript) -> Iterator[tuple[float, float, str]]:
    """Yield the start, the end and the one or two lines of each subtitle."""
    groups = _grouped(transcript.words, _has_room)
    for group, following in zip_longest(groups, groups[1:]):
        start = group[0].start
        seconds = min(max(group[-1].end + _LINGER - start, _SHORTEST_CUE), _LONGEST_CUE)
        latest = following[0].start if following else transcript.end
        yield start, min(start + seconds, latest), "\n".join(_lines(group))


def _utterances(words: Iterable[Word]) -> Iterator[list[Word]]:
    """One that would be too long ends at its longest pause."""
    for group in _grouped(words, _goes_on):
        first = 0
        for last, word in enumerate(group):
            while first < last and word.end - group[first].start > _LONGEST_UTTERANCE:
                _, cut = max((group[n + 1].start - group[n].end, n + 1) for n in range(first, last))
                yield group[first:cut]
                first = cut
        yield group[first:]


def _goes_on(group: Sequence[Word], word: Word) -> bool:
    """An utterance ends at a pause, or with a sentence."""
    last = group[-1]
    ends_sentence = _SENTENCE_END.search(last.word) and word.start - group[0].start > _SHORTEST_CUE
    return word.start - last.end < _PAUSE and not ends_sentence


def _has_room(group: Sequence[Word], word: Word) -> bool:
    fits = max(map(_columns, _lines([*group, word]))) <= _LINE_COLUMNS
    return fits and word.end - group[0].start <= _LONGEST_CUE and _goes_on(group, word)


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
