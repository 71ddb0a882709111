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
from pathlib import Path
from typing import Any, NamedTuple

from seqloom.errors import InputError, first_few, log, refuse
from seqloom.formats.audio.annotated import annotated_clips, is_annotation
from seqloom.formats.audio.listings import LIBRISPEECH, listings_in, text_beside
from seqloom.formats.audio.ljspeech import read_ljspeech
from seqloom.formats.audio.samples import Clip, rate_of, seconds_of
from seqloom.formats.audio.segments import RECORDING, TRANSCRIPT, ClipColumns, parse_stretch
from seqloom.formats.kaldi.archives import find_table
from seqloom.formats.kaldi.locations import InputFile, Locator
from seqloom.formats.kinds import SUFFIXES, Kind, is_audio
from seqloom.formats.tables import read_table
from seqloom.formats.tables.header import Chosen
from seqloom.formats.text import normalise_text, read_lines, single_spaced

_TIMES: dict[str, Sequence[str]] = {"start": (), "end": ()}  # `data.columns` may go on to these

_ELSEWHERE = ("clips/{}", "clips/{}.mp3", "wavs/{}", "wavs/{}.wav")  # Common Voice, and LJSpeech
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
    tiers: Chosen = None

    def corpus(self, path: str, is_for_training: bool = False) -> list[Clip]:
        """List the clips of a file, of a folder, or of all that a pattern matches."""
        parts = listings_in(path, is_for_training, self.locator.encoding, self.columns)
        annotations = dict.fromkeys(x for x in parts if is_annotation(x, self.locator.encoding))
        annotated = annotated_clips(annotations, self.locator, self.tiers, is_for_training)
        taken = {x.resolve().with_suffix("") for x in annotated}  # a video may be beside its sound
        recordings = [
            x
            for x in parts
            if is_audio(x) and not (taken and Path(x).resolve().with_suffix("") in taken)
        ]
        listings = [x for x in parts if not is_audio(x) and x not in annotations]
        clips = [clip for part in listings for clip in self._listed_in(part)]
        clips += self._beside_their_texts(recordings, path)
        clips += [clip for own in annotated.values() for clip in own]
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
        chosen = self.columns
        if chosen:  # the transcript's column may be left out
            chosen = [chosen[0], *(chosen[-2:] if len(chosen) > 2 else ())]
        try:
            return self._rows(table, RECORDING, chosen)
        except InputError:
            with suppress(InputError):
                return self._table_rows(table)
            raise

    def _listed_in(self, part: str) -> list[Clip]:
        listing = Path(part)
        if listing.is_dir():
            listing /= "wav.scp"
            rows: Iterable[_ListedClip] = self._kaldi_rows(listing.parent)
        elif part.lower().endswith(LIBRISPEECH):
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
        roles = RECORDING | TRANSCRIPT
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
            if columns.has_unknown_pair or (chosen and not columns.names):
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
            if found := text_beside(recording):
                text_file = self.locator.find(str(found), None, "the data")
                text = " ".join(read_lines(text_file.path, self.locator.encoding))
                clips.append(Clip(recording.stem, file, single_spaced(text)))
            else:
                alone.append(recording.name)
        if alone:
            problem = f"skipped {len(alone)} recordings that have no transcript beside them"
            log.warning("%s: %s (%s)", corpus, problem, first_few(alone))
        return clips


def _refuse_if_segments(rows: list[_ListedClip], table: str) -> None:
    """Several rows for each recording suggest times, in columns that were not recognised."""
    different = {(row.location, row.text or row.where) for row in rows}
    if rows and len(different) >= 2 * len({row.location for row in rows}):
        raise InputError(
            f"{table} has several rows for a recording. If they are its segments, name the "
            "recording, any transcript, the start and the end, as in data.columns=1,4,2,3; "
            "if each is all of it, remove the other columns"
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
