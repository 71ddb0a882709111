"""Listing the clips of a corpus, whichever form it has."""

import math
import os
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from seqloom.errors import InputError, first_few, log, refuse
from seqloom.formats.audio.ljspeech import read_ljspeech
from seqloom.formats.audio.samples import Clip, rate_of, seconds_of
from seqloom.formats.audio.segments import ClipColumns, parse_stretch
from seqloom.formats.folders import paths_under
from seqloom.formats.kaldi.archives import find_table
from seqloom.formats.kaldi.locations import InputFile, Locator, find_parts
from seqloom.formats.kinds import SUFFIXES, TABLES, Kind, is_audio, kind_of
from seqloom.formats.tables import read_table
from seqloom.formats.tables.header import Chosen
from seqloom.formats.text import normalise_text, read_lines, single_spaced

_PATHS = ("path", "audio path", "file name", "filename", "file", "wav", "audio")
_RECORDING = {"recording": (*_PATHS, "audio filepath", "wav filename")}
_TRANSCRIPT = {"transcript": ("text", "transcript", "transcription", "sentence", "label")}
_TIMES: dict[str, Sequence[str]] = {"start": (), "end": ()}  # `data.columns` may go on to these

_ELSEWHERE = ("clips/{}", "clips/{}.mp3", "wavs/{}", "wavs/{}.wav")  # Common Voice, and LJSpeech
_COMMON_VOICE_SPLITS = ("train.tsv", "dev.tsv", "test.tsv")
_LIBRISPEECH = ".trans.txt"
_TEXT_SUFFIXES = (".txt", ".TXT", ".lab")
_SAMPLE_ROWS = 20
_SLACK = 0.1  # seconds
_IN_ARCHIVE = re.compile(r"(.+):(\d{1,18})")


class _ListedClip(NamedTuple):
    """A clip as it is listed, before its recording has been located."""

    key: str
    location: str
    where: str
    text: str
    details: dict[str, Any]
    """The other fields of its `Clip`."""


@dataclass(frozen=True)
class ClipFinder:
    locator: Locator
    columns: Chosen = None

    def corpus(self, path: str, is_for_training: bool = False) -> list[Clip]:
        """List the clips of a file, of a folder, or of all that a pattern matches."""
        parts = self._parts_of(path, is_for_training)
        clips = [clip for part in parts if not is_audio(part) for clip in self._listed_in(part)]
        clips += self._beside_their_texts([part for part in parts if is_audio(part)], path)
        if not any(clip.text for clip in clips):
            raise InputError(f"{path} has no recording with a transcript")
        return clips

    def recordings(self, table: str) -> Iterator[Clip]:
        """List a table's clips, which need no transcripts. A missing file fails when it is read."""
        for row in self._recording_rows(table):
            file = InputFile(row.location, Path(row.location))
            with suppress(InputError):
                file = self._locate(row, Path(table))
            yield Clip("", file, **row.details)

    def _recording_rows(self, table: str) -> list[_ListedClip]:
        """Where nothing marks out the recordings' column, the table is read as for training."""
        chosen = self.columns and [self.columns[0], *self.columns[2:]]
        try:
            list(
                read_table(
                    table, self.locator.encoding, ClipColumns(_RECORDING), chosen and chosen[:1]
                )
            )
        except InputError:
            return self._table_rows(table)
        return self._rows(table, _RECORDING, chosen)

    def _listed_in(self, part: str) -> list[Clip]:
        listing = Path(part)
        if listing.is_dir():
            listing /= "wav.scp"
            rows: Iterable[_ListedClip] = self._kaldi_rows(listing.parent)
        elif part.lower().endswith(_LIBRISPEECH):
            rows = self._librispeech_rows(part)
        else:
            rows = self._table_rows(part)
        clips = []
        problems = []
        for row in list(rows):
            try:
                text = single_spaced(normalise_text(row.text))
                clips.append(Clip(row.key, self._locate(row, listing), text, **row.details))
            except InputError as error:
                problems.append(str(error))
        refuse(problems)
        return clips

    def _locate(self, row: _ListedClip, listing: Path) -> InputFile:
        # Kaldi's paths start from the working folder. A table's own files have the first claim.
        if listing.name != "wav.scp":
            with suppress(OSError, ValueError):
                if not (beside := listing.parent / row.location).samefile(row.location):
                    return self.locator.find(str(beside), listing, row.where)
        try:
            return self.locator.find(row.location, listing, row.where, defer=True)
        except InputError:
            for place in _ELSEWHERE:
                if os.path.isfile(path := listing.parent / place.format(row.location)):  # noqa: PTH113
                    return self.locator.find(str(path), listing, row.where)
            raise

    def _table_rows(self, path: str) -> list[_ListedClip]:
        self.locator.find(path, None, "the data")
        roles = _RECORDING | _TRANSCRIPT
        if not self.columns and (
            spoken := read_ljspeech(Path(path), self.locator.encoding, ClipColumns(roles))
        ):
            return [
                _ListedClip(Path(name).stem, name, f"{path}, line {line}", text, {})
                for line, (name, text) in spoken
            ]
        return self._rows(path, roles, self.columns)

    def _rows(
        self, path: str, roles: Mapping[str, Sequence[str]], chosen: Chosen
    ) -> list[_ListedClip]:
        """Read the recordings, the transcripts if those are among the roles, and any segments."""
        has_times = len(chosen or ()) == len(roles) + len(_TIMES)
        columns = ClipColumns({**roles, **(_TIMES if has_times else {})})
        rate = cache(lambda name: rate_of(self._whole(name, path)))
        rows = []
        for line, cells in read_table(path, self.locator.encoding, columns, chosen):
            where = f"{path}, line {line}"
            *own, speaker = cells[:-3]
            times, names = cells[-3:], columns.names_of_times
            if has_times:
                times, names = [*own[-2:], ""], [*(columns.found_names[-2:] or ["", ""]), ""]
            start, end = parse_stretch(times, names, partial(rate, own[0]), where)
            details = {"speaker": speaker, "start": start, "end": end}
            text = own[1] if len(roles) > 1 else ""
            rows.append(_ListedClip(Path(own[0]).stem, own[0], where, text, details))
        if not any(row.details["start"] or row.details["end"] for row in rows):
            if len(columns.names) > 3 or (chosen and not columns.names):
                _refuse_if_segments(rows, path)
            return rows
        if self._are_cut_already(rows, path):
            log.info("%s: each recording is as long as its segment, and is read whole", path)
            return [row._replace(details={"speaker": row.details["speaker"]}) for row in rows]
        if not any(row.details["end"] for row in rows):
            _end_at_next_start(rows)
        return rows

    def _whole(self, name: str, table: str) -> Clip:
        return Clip("", self._locate(_ListedClip("", name, table, "", {}), Path(table)))

    def _are_cut_already(self, rows: list[_ListedClip], table: str) -> bool:
        """Tell whether the times are those in some longer recording, which the files are from."""
        last = max(rows, key=lambda row: row.details["start"])
        start, end = last.details["start"], last.details["end"]
        if end and start > _SLACK and len({row.location for row in rows}) == len(rows):
            with suppress(InputError):  # it is named when it is read
                return abs(seconds_of(self._whole(last.location, table)) - (end - start)) < _SLACK
        return False

    def _librispeech_rows(self, path: str) -> Iterator[_ListedClip]:
        """Each line has a key, SPEAKER-CHAPTER-NUMBER, which is the name of a file beside it."""
        for key, text, where in self.locator.table(self.locator.find(path, None, "the data")):
            stem = Path(path).absolute().parent / key
            names = (f"{stem}{suffix}" for suffix in SUFFIXES[Kind.AUDIO].split())
            location = next(filter(os.path.isfile, names), f"{stem}.flac")
            yield _ListedClip(key, location, where, text, {"speaker": key.split("-")[0]})

    def _kaldi_rows(self, folder: Path) -> Iterator[_ListedClip]:
        def table(name: str) -> dict[str, tuple[str, str]]:
            source = self.locator.find(find_table(folder, name), None, "the data")
            return {key: (rest, where) for key, rest, where in self.locator.table(source)}

        if not any(folder.glob("wav.scp*")):
            raise InputError(f"{folder} has no wav.scp, no table of recordings, and no audio files")
        recordings = table("wav.scp")
        transcripts = table("text")
        if (folder / "segments").exists():
            segments = table("segments")
        else:  # each recording is one segment; an end of -1 stands for the recording's own
            segments = {key: (f"{key} 0 -1", "") for key in recordings}
        speakers = table("utt2spk") if (folder / "utt2spk").exists() else {}
        if unmatched := sorted(segments.keys() ^ transcripts.keys()):
            problem = f"skipped {len(unmatched)} utterances that lack audio or text"
            log.warning("%s: %s (%s)", folder, problem, first_few(unmatched))
        for key, (segment, segment_where) in segments.items():
            try:
                details = _parse_segment(segment)
                location, where = recordings[details["recording"]]
            except (ValueError, KeyError) as error:
                raise InputError(
                    f"{segment_where}: expected an utterance, a recording of wav.scp, "
                    "a start and a later end in seconds, and perhaps a channel from 0"
                ) from error
            if in_archive := _IN_ARCHIVE.fullmatch(location):
                location, details["offset"] = in_archive[1], int(in_archive[2])
            if key in transcripts:
                details["speaker"] = speakers[key][0] if key in speakers else ""
                yield _ListedClip(key, location, where, transcripts[key][0], details)

    def _beside_their_texts(self, recordings: list[str], corpus: str) -> list[Clip]:
        """Pair each x.wav with its x.txt."""
        clips = []
        alone = []
        for recording in map(Path, recordings):
            file = self.locator.find(str(recording), None, "the data")
            if found := _text_beside(recording):
                text_file = self.locator.find(str(found), None, "the data")
                text = " ".join(read_lines(text_file.path, self.locator.encoding))
                clips.append(Clip(recording.stem, file, single_spaced(text)))
            else:
                alone.append(recording.name)
        if alone:
            problem = f"skipped {len(alone)} recordings that have no .txt file beside them"
            log.warning("%s: %s (%s)", corpus, problem, first_few(alone))
        return clips

    def _parts_of(self, path: str, is_for_training: bool) -> list[str]:
        """List the recordings, the tables and the Kaldi folders that a path stands for."""
        if split := _common_voice_split(Path(path), is_for_training):
            return split
        parts = find_parts(path, ["wav.scp"], _is_listing)
        if parts == [path] and Path(path).is_dir():
            return find_parts(path, ["wav.scp"], is_audio)
        if parts == [path] and not Path(path).exists():  # a pattern that matches only folders
            folders = (name for name in paths_under(path) if Path(name).is_dir())
            return [x for name in folders for x in self._parts_of(name, is_for_training)] or parts
        return parts if parts == [path] else self._without_other_tables(parts, path)

    def _without_other_tables(self, parts: list[str], path: str) -> list[str]:
        """Leave out the tables of speakers and the like, and the texts that go with recordings.

        Unless its header has a transcript, a table must name a recording that has none otherwise.
        """
        recordings = [name for name in paths_under(path) if is_audio(name)]
        texts = {text: name for name in recordings if (text := _text_beside(Path(name)))}
        parts = [part for part in parts if Path(part) not in texts]
        if not texts and len(parts) == 1:
            return parts
        listed = {x: self._named_under_header(x) for x in parts if kind_of(x) in TABLES}
        transcribed = {
            Path(x).name for own in (texts.values(), *listed.values()) for x in own or ()
        }
        others = [
            table
            for table, own in listed.items()
            if own is None and transcribed >= _recordings_named_in(table, self.locator.encoding)
        ]
        if not (kept := [x for x in parts if x not in others] or (recordings if texts else [])):
            return parts  # for their reader to say what is wrong
        if others:
            names = first_few([Path(table).name for table in others])
            log.info("%s: not reading what lists no transcripts of recordings (%s)", path, names)
        return kept

    def _named_under_header(self, table: str) -> list[str] | None:
        """List the recordings of a table, if its header or its layout says that it has clips."""
        encoding = self.locator.encoding
        columns = ClipColumns(_RECORDING | _TRANSCRIPT)
        names = []
        with suppress(InputError):
            if spoken := read_ljspeech(Path(table), encoding, columns):
                return [f"{row.cells[0]}.wav" for row in spoken]
            rows = read_table(table, encoding, columns, self.columns and self.columns[:2])
            names = [row.cells[0] for row in rows]
        return names if columns.found_names else None


def _recordings_named_in(table: str, encoding: str) -> set[str]:
    """Look at the start of a table that may well be faulty."""
    cells: list[str] = []
    with suppress(InputError):
        if kind_of(table) in (Kind.WORKBOOK, Kind.PARQUET):
            rows = read_table(table, encoding, ClipColumns(_RECORDING), [1])
            cells += (row.cells[0] for row in islice(rows, _SAMPLE_ROWS))
        else:
            lines = islice(read_lines(table, encoding), _SAMPLE_ROWS)
            cells += (cell for line in lines for cell in re.split(r'[\t,;|"]', line))
    return {Path(cell.strip()).name for cell in cells if is_audio(cell.strip())}


def _text_beside(recording: Path) -> Path | None:
    names = (f"{x}{suffix}" for x in (recording.stem, recording.name) for suffix in _TEXT_SUFFIXES)
    return next(filter(Path.is_file, map(recording.with_name, names)), None)


def _is_listing(path: str) -> bool:
    name = Path(path).name.lower()
    is_nemo_manifest = "manifest" in name and kind_of(name) == Kind.JSON
    return kind_of(name) in TABLES or is_nemo_manifest or name.endswith(_LIBRISPEECH)


def _common_voice_split(folder: Path, is_for_training: bool) -> list[str]:
    """Choose one table of a Common Voice folder, whose others repeat it or are for testing."""
    if not (folder / "clips").is_dir() or (folder / "wav.scp").exists():
        return []
    splits = [name for name in _COMMON_VOICE_SPLITS if (folder / name).is_file()]
    if len(splits) > 1 and not (is_for_training and splits[0] == "train.tsv"):
        raise InputError(f"{folder} has {' and '.join(splits)}; name one of them")
    if splits:
        log.info("%s: reading %s, and no other table", folder, splits[0])
    return [str(folder / name) for name in splits[:1]]


def _refuse_if_segments(rows: list[_ListedClip], table: str) -> None:
    """Several transcripts for each recording suggest times, in columns that were not recognised."""
    recordings = len({row.location for row in rows})
    if rows and len({(row.location, row.text) for row in rows}) >= 2 * recordings:
        raise InputError(
            f"{table} has several transcripts for a recording. If they are of its segments, name "
            "the recording, the transcript, the start and the end, as in data.columns=1,4,2,3; "
            "if each is of all of it, remove the other columns"
        )


def _end_at_next_start(rows: list[_ListedClip]) -> None:
    starts = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.details["start"]):
        starts[row.location].append(row.details["start"])
    for row in rows:
        own = starts[row.location]
        following = bisect_right(own, row.details["start"])
        row.details["end"] = own[following] if following < len(own) else None


def _parse_segment(segment: str) -> dict[str, Any]:
    recording, start_text, end_text, *channels = segment.split()
    start = float(start_text)
    end = None if float(end_text) == -1 else float(end_text)
    (channel,) = map(int, channels) if channels else (None,)
    if not 0 <= start < (math.inf if end is None else end) or end == math.inf or (channel or 0) < 0:
        raise ValueError(segment)
    return {"recording": recording, "start": start, "end": end, "channel": channel}
