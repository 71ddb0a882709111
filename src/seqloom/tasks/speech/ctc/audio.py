"""Recordings with transcripts, and their log mel filterbanks."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqloom.data.tables import Columns, read_table
from seqloom.data.tables.format_1 import read_format_1_table
from seqloom.data.tables.header import Chosen
from seqloom.data.text import normalise_text
from seqloom.errors import InputError, first_few, import_extra, log, refuse
from seqloom.tasks.speech.kaldi.archives import find_table
from seqloom.tasks.speech.kaldi.locations import InputFile, Locator
from seqloom.tasks.speech.kaldi.records import FRAME_LIMIT

_FORMAT_1_PATHS = ("path", "audio", "file", "filename", "file_name", "wav", "audio_path")
_FORMAT_1_TEXTS = ("text", "transcript", "transcription", "sentence", "label")
_COLUMNS = Columns(
    {
        "recording": ("path", "audio path", "file name", "filename", "file", "wav", "audio"),
        "transcript": ("text", "transcript", "transcription", "sentence", "label"),
    }
)
_FRAMES_A_SECOND = 100
_OVERRUN = 0.5  # the seconds by which Kaldi lets a segment end after its recording


@dataclass(frozen=True)
class Clip:
    """Pairs a recording, or the part of it from `start` to `end` in seconds, with its text."""

    key: str
    file: InputFile
    text: str = ""
    start: float = 0.0
    end: float | None = None

    @property
    def where(self) -> str:
        """Name the file and any utterance, for messages."""
        return f"{self.file.name}, utterance {self.key}" if self.key else self.file.name

    def samples(self) -> tuple[NDArray[np.float32], int]:
        """Return mono samples, on the scale of 16-bit integers as in Kaldi, and their rate."""
        soundfile = import_extra("soundfile", "speech")
        try:
            with soundfile.SoundFile(self.file.path) as file:
                rate = file.samplerate
                seconds = file.frames / rate
                end = seconds if self.end is None else self.end
                if end > seconds + _OVERRUN or self.start >= min(end, seconds):
                    raise InputError(
                        f"{self.where}: it has {seconds:.2f} s of audio, "
                        f"and {self.start:g} to {end:g} s is wanted"
                    )
                if (end - self.start) * _FRAMES_A_SECOND > FRAME_LIMIT:
                    raise InputError(
                        f"{self.where}: longer than {FRAME_LIMIT // _FRAMES_A_SECOND:,} s; "
                        "cut it into segments"
                    )
                first = round(self.start * rate)
                file.seek(first)
                channels = file.read(round(end * rate) - first, "float32", always_2d=True)
        except soundfile.SoundFileError as error:
            raise InputError(f"{self.where}: cannot read it as WAV or FLAC ({error})") from error
        if not np.isfinite(channels).all():
            raise InputError(f"{self.where}: some samples are NaN or infinite")
        return channels.mean(1) * 32768, rate

    def filterbanks(self, sample_rate: int, bins: int) -> NDArray[np.float32]:
        """Compute (frames, bins) features, 10 ms apart, as Kaldi does without dither.

        They match those of `compute-fbank-feats`. A clip shorter than a frame is padded to one.
        """
        samples, rate = self.samples()
        if rate != sample_rate:
            raise InputError(
                f"{self.where}: "
                f"its sample rate is {rate} Hz, but the model's is {sample_rate}; resample it"
            )
        fbank = import_extra("kaldi_native_fbank", "speech")
        options = fbank.FbankOptions()
        options.frame_opts.samp_freq = rate
        options.frame_opts.dither = 0
        options.mel_opts.num_bins = bins
        bank = fbank.OnlineFbank(options)
        frame_samples = math.ceil(rate * options.frame_opts.frame_length_ms / 1000)
        padding = max(frame_samples - len(samples), 0)
        bank.accept_waveform(rate, np.pad(samples, (0, padding)).tolist())
        bank.input_finished()
        frames = [bank.get_frame(index) for index in range(bank.num_frames_ready)]
        return np.array(frames, np.float32)


def find_clips(
    path: str, locator: Locator, columns: Chosen = None, is_format_1: bool = False
) -> list[Clip]:
    """List the clips in a Kaldi data folder, or in a table of paths and text.

    A folder has `wav.scp`, `text` and perhaps `segments`.
    """
    if Path(path).is_dir():
        rows = _folder_rows(Path(path), locator)
    else:
        rows = _table_rows(path, locator, columns, is_format_1)
    clips = []
    problems = []
    for row in rows:
        try:
            recording = locator.find(row.location, row.listing, row.where)
            text = " ".join(normalise_text(row.text).split())
            clips.append(Clip(row.key, recording, text, row.start, row.end))
        except InputError as error:
            problems.append(str(error))
    refuse(problems)
    if not any(clip.text for clip in clips):
        raise InputError(f"{path} has no recording with a transcript")
    return clips


class _Row(NamedTuple):
    """Describes a clip as it is listed, before its recording has been located."""

    key: str
    text: str
    location: str
    listing: Path
    where: str
    start: float = 0.0
    end: float | None = None


def _table_rows(path: str, locator: Locator, columns: Chosen, is_format_1: bool) -> list[_Row]:
    locator.find(path, None, "the data")
    if is_format_1:
        rows = read_format_1_table(path, locator.encoding, _FORMAT_1_PATHS, _FORMAT_1_TEXTS)
    else:
        table = read_table(path, locator.encoding, _COLUMNS, columns)
        rows = ((number, audio, text) for number, (audio, text) in table)
    return [
        _Row(Path(audio).stem, text, audio, Path(path), f"{path}, line {number}")
        for number, audio, text in rows
    ]


def _folder_rows(folder: Path, locator: Locator) -> list[_Row]:
    def table(name: str) -> dict[str, tuple[str, str]]:
        source = locator.find(find_table(folder, name), None, "the data")
        return {key: (rest, where) for key, rest, where in locator.table(source)}

    recordings = table("wav.scp")
    transcripts = table("text")
    if (folder / "segments").exists():
        segments = table("segments")
    else:  # each recording is one segment; an end of -1 stands for the recording's own
        segments = {key: (f"{key} 0 -1", "") for key in recordings}
    if unmatched := sorted(segments.keys() ^ transcripts.keys()):
        log.warning(
            f"{folder}: "
            f"skipped {len(unmatched)} utterances that lack audio or text ({first_few(unmatched)})"
        )
    listing = folder / "wav.scp"
    rows = []
    for key, (segment, where) in segments.items():
        try:
            recording, start_text, end_text = segment.split()
            start = float(start_text)
            end = float(end_text)
            if not 0 <= start < math.inf or not (end == -1 or start < end):
                raise ValueError(segment)
            location, recording_where = recordings[recording]
        except (ValueError, KeyError) as error:
            raise InputError(
                f"{where}: "
                "expected an utterance, a recording of wav.scp, a start and a later end in seconds"
            ) from error
        if key in transcripts:
            text, _ = transcripts[key]
            clip_end = None if end == -1 else end
            rows.append(_Row(key, text, location, listing, recording_where, start, clip_end))
    return rows
