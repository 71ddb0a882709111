"""A trained model of speech: transcribing and aligning."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Generic, TypeVar

from seqloom.data.sequences import chunks, with_progress
from seqloom.errors import InputError, log, refuse
from seqloom.files import PathLike
from seqloom.formats.audio.corpora import ClipFinder
from seqloom.formats.audio.samples import FAULTS_IN_WORDS, Clip, Fault, Reading
from seqloom.formats.audio.transcripts import Transcript, Word
from seqloom.formats.folders import paths_under
from seqloom.formats.kaldi.locations import InputFile
from seqloom.formats.kinds import TABLES, Kind, is_audio, kind_of
from seqloom.formats.outputs import Inputs
from seqloom.formats.text import suffix_of
from seqloom.parallel.lanes import Lanes
from seqloom.settings.data import as_paths
from seqloom.tasks.loaded import LoadedModel
from seqloom.tasks.speech.features import Features
from seqloom.tasks.speech.recognition.front_ends import FrontEnd

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE = 32  # the clips that are opened together
_SECONDS_AHEAD = 30

Report = Callable[[Transcript], None]
InputsReport = Callable[[Inputs], None]
Decode = Callable[[Clip, Iterator[Any]], tuple[str, list[Word]]]
"""Makes a clip's text and timed words from what was heard in its pieces."""


class Listener(ABC, Generic[R]):
    """A model with its way of searching. `R` is what it hears in a piece of a recording."""

    front_end: FrontEnd

    @abstractmethod
    def hear(
        self, recordings: Iterable[tuple[T, Iterable[Features]]], lanes: Lanes
    ) -> Iterator[tuple[T, Iterator[R]]]:
        """Take each recording's blocks of frames, and hand on whatever comes with them."""

    @abstractmethod
    def transcript(self, clip: Clip, pieces: Iterator[R]) -> tuple[str, list[Word]]: ...

    def untimed(self, clip: Clip, pieces: Iterator[R]) -> tuple[str, list[Word]]:
        """Give the same text, and leave out the words if that saves time."""
        return self.transcript(clip, pieces)

    def aligner(self) -> Decode:
        raise InputError("align needs a CTC model, such as facebook/wav2vec2-base-960h")


class Recognizer(LoadedModel[Any, Any, Any]):
    """Turns recordings into text, and finds when each word is said.

    Each of `files` is a recording, a folder of them, or a table that lists them.
    """

    def transcribe(self, files: Iterable[PathLike]) -> list[str]:
        """Return the text of each recording."""
        transcripts = self._transcripts(_paths_of(files), _recordings, self._listener.untimed)
        refuse(transcript.error for transcript in transcripts if transcript.error)
        return [transcript.text for transcript in transcripts]

    def transcribe_with_times(
        self,
        files: Iterable[PathLike],
        *,
        on_each: Report | None = None,
        on_inputs: InputsReport | None = None,
    ) -> list[Transcript]:
        """Return each recording's text and words, or its `error`.

        `on_each` gets each of those at once. Before any, `on_inputs` gets the files that are read.
        """
        decode = self._listener.transcript
        return self._transcripts(_paths_of(files), _recordings, decode, on_each, on_inputs)

    def align(
        self,
        data: PathLike | Sequence[PathLike],
        *,
        on_each: Report | None = None,
        on_inputs: InputsReport | None = None,
    ) -> list[Transcript]:
        """Time the words of a corpus's transcripts. The rest is as in `transcribe_with_times`."""
        decode = self._listener.aligner()
        return self._transcripts(as_paths(data), ClipFinder.corpus, decode, on_each, on_inputs)

    @cached_property
    def _listener(self) -> Listener:
        builder: Any = self._bundle.builder
        return builder.listener(self._model, self._assets)

    def _transcripts(
        self,
        paths: Iterable[str],
        find: Callable[[ClipFinder, str], Iterable[Clip]],
        decode: Decode,
        on_each: Report | None = None,
        on_inputs: InputsReport | None = None,
    ) -> list[Transcript]:
        """Decode each clip that `find` finds at the paths. A bad one does not stop the others."""
        settings = self._settings
        listener = self._listener
        transcripts = []
        with settings.data.locator() as locator:
            finder = settings.data.finder(locator)
            clips = [clip for path in paths for clip in find(finder, path)]
            if on_inputs:
                files = [clip.file.name for clip in clips]
                language_model = getattr(settings.decode, "lm", None)
                on_inputs([*files, *locator.names, language_model, *self._bundle.files])
            begin = partial(_begun, listener.front_end)
            with self._decoding(settings.decode) as lanes:
                recordings = (x for some in chunks(clips, _AT_ONCE) for x in lanes.map(begin, some))
                for attempt, pieces in listener.hear(recordings, lanes):
                    transcripts.append(attempt.transcript(decode, pieces))
                    if on_each:
                        on_each(transcripts[-1])
        return transcripts


@dataclass(eq=False)
class _Attempt:
    """Reads a clip, and keeps the error that would have ended the work on all of them."""

    reading: Reading
    error: str = ""

    def frames(self, front_end: FrontEnd) -> Iterator[Features]:
        reading = self.reading
        try:
            yield from front_end.frames(reading.blocks(front_end.rate))
            if Fault.EMPTY in reading.faults:
                raise InputError(f"{reading.clip.where}: it has no samples")
        except InputError as error:
            self.error = str(error)
            yield from front_end.frames([])  # so that it keeps its place among the others

    def transcript(self, decode: Decode, pieces: Iterator[Any]) -> Transcript:
        clip = self.reading.clip
        try:
            text, words = decode(clip, pieces)
        except InputError as error:
            self.error = self.error or f"{clip.where}: {error}"
        for fault in self.reading.faults & ~Fault.EMPTY:
            log.warning("%s is %s", clip.where, FAULTS_IN_WORDS[fault])
        names = clip.key, clip.recording or clip.key
        if self.error:
            return Transcript(clip.file.name, "", [], 0, 0, *names, error=self.error)
        end = round(clip.start + self.reading.seconds, 3)
        if words and words[-1].end > end:  # the last step may be filled up
            end = max(end, round(words[-1].start + 0.001, 3))
            words[-1] = replace(words[-1], end=end)
        start = round(clip.start, 3)
        return Transcript(clip.file.name, text, words, start, end, *names, channel=clip.channel)


def _begun(front_end: FrontEnd, clip: Clip) -> tuple[_Attempt, Iterable[Features]]:
    """Make the frames of a clip's first seconds now, and leave any others until they are wanted."""
    attempt = _Attempt(Reading(clip))
    later = attempt.frames(front_end)
    seconds = list(islice(later, _SECONDS_AHEAD))
    if len(seconds) < _SECONDS_AHEAD:
        return attempt, seconds
    return attempt, with_progress(chain(seconds, later), f"Seconds of {clip.where}", every=10)


def _paths_of(files: Iterable[PathLike]) -> Iterator[str]:
    if isinstance(files, str | Path):
        raise InputError("expected a list of files, not one")
    return (os.fspath(file) for file in files)


def _recordings(finder: ClipFinder, path: str) -> Iterable[Clip]:
    if Path(path).is_dir():
        if not (names := [name for name in paths_under(path) if is_audio(name)]):
            raise InputError(f"{path} holds no audio files")
        return [Clip("", InputFile(name, Path(name))) for name in names]
    if kind_of(path) in (*TABLES, Kind.JSON) or suffix_of(path) == ".txt":
        return finder.recordings(path)
    return [Clip("", InputFile(path, Path(path)))]
