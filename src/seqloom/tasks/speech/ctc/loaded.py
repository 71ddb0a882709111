"""A trained CTC model: transcribing, aligning, and samples for the report."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from seqloom.data.sequences import with_progress
from seqloom.errors import InputError, log, quoted, refuse
from seqloom.files import PathLike
from seqloom.formats.audio.corpora import ClipFinder
from seqloom.formats.audio.samples import FAULTS_IN_WORDS, Clip, Fault, Reading
from seqloom.formats.audio.transcripts import Transcript, Word
from seqloom.formats.audio.words import joined_pieces
from seqloom.formats.folders import paths_under
from seqloom.formats.kaldi.locations import InputFile
from seqloom.formats.kinds import TABLES, Kind, is_audio, kind_of
from seqloom.formats.outputs import Inputs
from seqloom.formats.text import suffix_of
from seqloom.settings.data import as_paths
from seqloom.tasks.builder import Bundle
from seqloom.tasks.loaded import LoadedModel, inference
from seqloom.tasks.samples import Picture, Samples
from seqloom.tasks.speech.ctc.assets import CTCAssets
from seqloom.tasks.speech.ctc.convolutional import CTCModel
from seqloom.tasks.speech.ctc.corpus import Transcripts
from seqloom.tasks.speech.ctc.filterbanks import filterbanks, frame_seconds
from seqloom.tasks.speech.ctc.search import Search, WordTimer, log_posteriors_of_pieces
from seqloom.tasks.speech.ctc.settings import CTCSettings
from seqloom.tasks.speech.features import Features, evenly_spaced

Report = Callable[[Transcript], None]
InputsReport = Callable[[Inputs], None]
Decode = Callable[[Clip, Iterator[Features]], tuple[str, list[Word]]]
"""Makes a clip's text and timed words from the log-posteriors of its pieces."""

_SHOWN_STEPS = 500
_SHOWN_SYMBOLS = 20


class Recognizer(LoadedModel[CTCSettings, CTCAssets, CTCModel]):
    """Turns recordings into text, and finds when each word is said.

    Each of `files` is a recording, a folder of them, or a table that lists them.
    """

    def transcribe(self, files: Iterable[PathLike]) -> list[str]:
        """Return the text of each recording."""
        transcripts = self.transcribe_with_times(files)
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
        if isinstance(files, str | Path):
            raise InputError("expected a list of files, not one")
        search = Search(self._assets, self._settings.decode)
        timer = self._timer()

        def decode(clip: Clip, pieces: Iterator[Features]) -> tuple[str, list[Word]]:
            texts = []
            words = []
            steps = 0
            for piece in pieces:
                symbols = search.symbols(piece)
                texts.append(self._assets.tokenizer.decode(symbols))
                words += timer.recognised(piece, symbols, clip.start + steps * timer.step_seconds)
                steps += len(piece)
            return joined_pieces(texts), words

        paths = (os.fspath(file) for file in files)
        return self._transcripts(paths, _recordings, decode, on_each, on_inputs)

    def align(
        self,
        data: PathLike | Sequence[PathLike],
        *,
        on_each: Report | None = None,
        on_inputs: InputsReport | None = None,
    ) -> list[Transcript]:
        """Time the words of a corpus's transcripts. The rest is as in `transcribe_with_times`."""
        normalise = self._settings.data.normalise
        timer = self._timer()

        def decode(clip: Clip, pieces: Iterator[Features]) -> tuple[str, list[Word]]:
            whole = np.concatenate(list(pieces))
            words = timer.known(whole, clip.text, normalise, clip.start)
            if lost := [word.word for word in words if not word.aligned]:
                problem = f"{len(lost):,} of its {len(words):,} words could not be aligned"
                log.warning("%s: %s, and are marked so (%s)", clip.where, problem, quoted(lost))
            return clip.text, words

        return self._transcripts(as_paths(data), ClipFinder.corpus, decode, on_each, on_inputs)

    def _timer(self) -> WordTimer:
        frame = frame_seconds(self._assets.statistics.sample_rate)
        return WordTimer(self._assets, frame * self._settings.model.stack)

    def _transcripts(
        self,
        paths: Iterable[str],
        find: Callable[[ClipFinder, str], Iterable[Clip]],
        decode: Decode,
        on_each: Report | None,
        on_inputs: InputsReport | None,
    ) -> list[Transcript]:
        """Decode each clip that `find` finds at the paths. A bad one does not stop the others."""
        settings = self._settings
        rate = self._assets.statistics.sample_rate
        transcripts = []
        with settings.data.locator() as locator:
            finder = ClipFinder(locator, settings.data.columns)
            clips = [clip for path in paths for clip in find(finder, path)]
            if on_inputs:
                files = [clip.file.name for clip in clips]
                on_inputs([*files, *locator.names, settings.decode.lm, *self._bundle.files])
            attempts = (_Attempt(Reading(clip)) for clip in clips)
            recordings = ((x, x.filterbanks(rate, settings.features.bins)) for x in attempts)
            with self._decoding(settings.decode) as lanes:
                for attempt, pieces in log_posteriors_of_pieces(
                    self._model, self._assets, settings, recordings, lanes
                ):
                    transcripts.append(attempt.transcript(decode, pieces))
                    if on_each:
                        on_each(transcripts[-1])
        return transcripts


@dataclass(eq=False)
class _Attempt:
    """Reads a clip, and keeps the error that would have ended the work on all of them."""

    reading: Reading
    error: str = ""

    def filterbanks(self, rate: int, bins: int) -> Iterator[Features]:
        reading = self.reading
        where = reading.clip.where
        try:
            seconds = with_progress(reading.blocks(rate), f"Seconds of {where}", every=10)
            yield from filterbanks(seconds, rate, bins)
            if Fault.EMPTY in reading.faults:
                raise InputError(f"{where}: it has no samples")
            for fault in reading.faults:
                log.warning("%s is %s", where, FAULTS_IN_WORDS[fault])
        except InputError as error:
            self.error = str(error)
            yield np.zeros((1, bins), np.float32)  # so that it keeps its place among the others

    def transcript(self, decode: Decode, pieces: Iterator[Features]) -> Transcript:
        clip = self.reading.clip
        try:
            text, words = decode(clip, pieces)
        except InputError as error:
            self.error = self.error or f"{clip.where}: {error}"
        names = clip.key, clip.recording or clip.key
        if self.error:
            return Transcript(clip.file.name, "", [], 0, 0, *names, error=self.error)
        end = round(clip.start + self.reading.seconds, 3)
        if words and words[-1].end > end:  # the last step may be filled up
            end = max(end, round(words[-1].start + 0.001, 3))
            words[-1] = replace(words[-1], end=end)
        start = round(clip.start, 3)
        return Transcript(clip.file.name, text, words, start, end, *names, channel=clip.channel)


def _recordings(finder: ClipFinder, path: str) -> Iterable[Clip]:
    if Path(path).is_dir():
        if not (names := [name for name in paths_under(path) if is_audio(name)]):
            raise InputError(f"{path} holds no audio files")
        return [Clip("", InputFile(name, Path(name))) for name in names]
    if kind_of(path) in (*TABLES, Kind.JSON) or suffix_of(path) == ".txt":
        return finder.recordings(path)
    return [Clip("", InputFile(path, Path(path)))]


def show_transcripts(bundle: Bundle, dataset: Transcripts) -> Samples:
    assets = bundle.assets
    items = evenly_spaced(dataset.items)
    clips = [dataset.corpus.clips[item] for item in items]
    recordings = [(None, [dataset.corpus.stored.features[item]]) for item in items]
    with inference(bundle.model) as lanes:
        recognised = log_posteriors_of_pieces(
            bundle.model, assets, bundle.settings, recordings, lanes
        )
        results = [list(pieces) for _, pieces in recognised]
    search = Search(assets, bundle.settings.decode)
    samples = [
        (clip.key, search.text(pieces), clip.text)
        for clip, pieces in zip(clips, results, strict=True)
    ]
    first_piece = results[0][0]
    likeliest = np.sort(np.argsort(-first_piece.max(0))[:_SHOWN_SYMBOLS])
    symbols = assets.tokenizer.symbols
    labels = ["blank" if token == assets.blank_id else symbols[token] for token in likeliest]
    posteriors = np.exp(first_piece[:_SHOWN_STEPS, likeliest]).T
    picture = Picture(f"Posteriors over time for {clips[0].key}", posteriors, "step", labels)
    return Samples(("Utterance", "Heard", "Transcript"), samples, picture)
