"""Listing the clips of a corpus, whichever form it has."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from seqloom.errors import InputError, first_few, log, refuse
from seqloom.formats.audio.ljspeech import read_ljspeech
from seqloom.formats.audio.samples import Clip
from seqloom.formats.folders import paths_under
from seqloom.formats.kaldi.archives import find_table
from seqloom.formats.kaldi.locations import InputFile, Locator, find_parts
from seqloom.formats.kinds import SUFFIXES, TABLES, Kind, is_audio, kind_of
from seqloom.formats.tables import Columns, read_table
from seqloom.formats.tables.header import Chosen
from seqloom.formats.text import normalise_text, read_lines, single_spaced

_PATHS = ("path", "audio path", "file name", "filename", "file", "wav", "audio")
_RECORDING = {"recording": (*_PATHS, "audio filepath", "wav filename")}
_TRANSCRIPT = {"transcript": ("text", "transcript", "transcription", "sentence", "label")}
_FURTHER_COLUMNS = [("speaker", "speaker id", "client id"), ("offset",), ("duration",)]

_COLUMNS = Columns(_RECORDING | _TRANSCRIPT, _FURTHER_COLUMNS)
_ELSEWHERE = ("clips/{}", "clips/{}.mp3", "wavs/{}", "wavs/{}.wav")  # Common Voice, and LJSpeech
_COMMON_VOICE_SPLITS = ("train.tsv", "dev.tsv", "test.tsv")
_LIBRISPEECH = ".trans.txt"
_TEXT_SUFFIXES = (".txt", ".TXT", ".lab")
_IN_ARCHIVE = re.compile(r"(.+):(\d{1,18})")


class _ListedClip(NamedTuple):
    """A clip as it is listed, before its recording has been located."""

    key: str
    location: str
    where: str
    text: str
    details: dict[str, Any]
    """The other fields of its `Clip`."""


class _RecordingColumn(Columns):
    """A cell such as `a.wav` is a recording, though it could pass for the nested field `wav`."""

    def locate(self, names: Sequence[str]) -> list[int] | None:
        return None if any(map(is_audio, names)) else super().locate(names)

    def is_known(self, name: str) -> bool:
        return not is_audio(name) and super().is_known(name)


@dataclass(frozen=True)
class ClipFinder:
    locator: Locator
    columns: Chosen = None

    def corpus(self, path: str, is_for_training: bool = False) -> list[Clip]:
        """List the clips of a file, of a folder, or of all that a pattern matches."""
        parts = _parts_of(path, is_for_training)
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
        columns = _RecordingColumn(_RECORDING, _FURTHER_COLUMNS)
        chosen = self.columns[:1] if self.columns else None
        try:
            cells = list(read_table(table, self.locator.encoding, columns, chosen))
        except InputError:
            return list(self._table_rows(table))
        rows = []
        for line, (name, _, offset, duration) in cells:
            where = f"{table}, line {line}"
            rows.append(_ListedClip("", name, where, "", _stretch(offset, duration, where)))
        return rows

    def _listed_in(self, part: str) -> list[Clip]:
        listing = Path(part)
        if listing.is_dir():
            listing /= "wav.scp"
            rows = self._kaldi_rows(listing.parent)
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

    def _table_rows(self, path: str) -> Iterator[_ListedClip]:
        self.locator.find(path, None, "the data")
        encoding = self.locator.encoding
        if not self.columns and (spoken := read_ljspeech(Path(path), encoding, _COLUMNS)):
            for line, (name, text) in spoken:
                yield _ListedClip(Path(name).stem, name, f"{path}, line {line}", text, {})
            return
        for line, cells in read_table(path, encoding, _COLUMNS, self.columns):
            name, text, speaker, offset, duration = cells
            where = f"{path}, line {line}"
            details = {"speaker": speaker, **_stretch(offset, duration, where)}
            yield _ListedClip(Path(name).stem, name, where, text, details)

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
            texts = (recording.with_suffix(suffix) for suffix in _TEXT_SUFFIXES)
            if found := next(filter(Path.is_file, texts), None):
                text_file = self.locator.find(str(found), None, "the data")
                text = " ".join(read_lines(text_file.path, self.locator.encoding))
                clips.append(Clip(recording.stem, file, single_spaced(text)))
            else:
                alone.append(recording.name)
        if alone:
            problem = f"skipped {len(alone)} recordings that have no .txt file beside them"
            log.warning("%s: %s (%s)", corpus, problem, first_few(alone))
        return clips


def _parts_of(path: str, is_for_training: bool) -> list[str]:
    """List the recordings, the tables and the Kaldi folders that a path stands for."""
    parts = _common_voice_split(Path(path), is_for_training)
    parts = parts or find_parts(path, ["wav.scp"], _is_listing)
    if parts == [path] and Path(path).is_dir():
        return find_parts(path, ["wav.scp"], is_audio)
    if parts == [path] and not Path(path).exists():  # a pattern that matches nothing but folders
        folders = (name for name in paths_under(path) if Path(name).is_dir())
        return [part for name in folders for part in _parts_of(name, is_for_training)] or parts
    recordings = (Path(part) for part in parts if is_audio(part))
    texts = {recording.with_suffix(x) for recording in recordings for x in _TEXT_SUFFIXES}
    return [part for part in parts if Path(part) not in texts]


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


def _stretch(offset: str, duration: str, where: str) -> dict[str, float | None]:
    """Read NeMo's way to name a part of a recording. Without an offset, all of it is meant."""
    if not offset:
        return {}
    with suppress(ValueError):
        start, length = (float(cell.replace(",", ".") or 0) for cell in (offset, duration))
        if 0 <= start < math.inf and 0 <= length < math.inf:
            return {"start": start, "end": start + length if length else None}
    raise InputError(f"{where}: the offset and the duration must be numbers of seconds, from 0")


def _parse_segment(segment: str) -> dict[str, Any]:
    recording, start_text, end_text, *channels = segment.split()
    start = float(start_text)
    end = None if float(end_text) == -1 else float(end_text)
    (channel,) = map(int, channels) if channels else (None,)
    if not 0 <= start < (math.inf if end is None else end) or end == math.inf or (channel or 0) < 0:
        raise ValueError(segment)
    return {"recording": recording, "start": start, "end": end, "channel": channel}
