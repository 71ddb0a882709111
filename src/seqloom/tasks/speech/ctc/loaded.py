"""A trained CTC model: transcribing, aligning, and samples for the report."""

from collections.abc import Iterable, Iterator

import numpy as np

from seqloom.errors import log, quoted
from seqloom.formats.audio.samples import Clip
from seqloom.formats.audio.transcripts import Word
from seqloom.formats.audio.words import joined_pieces
from seqloom.parallel.lanes import Lanes
from seqloom.tasks.builder import Bundle
from seqloom.tasks.loaded import inference
from seqloom.tasks.samples import Picture, Samples
from seqloom.tasks.speech.ctc.assets import CTCAssets, front_end_of
from seqloom.tasks.speech.ctc.search import CTCModel, Search, WordTimer, log_posteriors_of_pieces
from seqloom.tasks.speech.ctc.settings import CTCSettings
from seqloom.tasks.speech.features import Features, evenly_spaced
from seqloom.tasks.speech.recognition.corpus import Transcripts
from seqloom.tasks.speech.recognition.filterbanks import frame_seconds
from seqloom.tasks.speech.recognition.loaded import Decode, Listener, T

_SHOWN_STEPS = 500
_SHOWN_SYMBOLS = 20


class CTCListener(Listener[Features]):
    """It hears log-posteriors."""

    def __init__(self, model: CTCModel, assets: CTCAssets, settings: CTCSettings) -> None:
        self.front_end = front_end_of(settings, assets)
        self._model = model
        self._assets = assets
        self._settings = settings
        self._search = Search(assets, settings.decode)
        self._timer = WordTimer(assets, frame_seconds(self.front_end.rate) * settings.model.stack)

    def hear(
        self, recordings: Iterable[tuple[T, Iterable[Features]]], lanes: Lanes
    ) -> Iterator[tuple[T, Iterator[Features]]]:
        return log_posteriors_of_pieces(
            self._model, self._assets, self._settings, recordings, lanes
        )

    def transcript(self, clip: Clip, pieces: Iterator[Features]) -> tuple[str, list[Word]]:
        timer = self._timer
        texts = []
        words = []
        steps = 0
        for piece in pieces:
            symbols = self._search.symbols(piece)
            texts.append(self._assets.tokenizer.decode(symbols))
            words += timer.recognised(piece, symbols, clip.start + steps * timer.step_seconds)
            steps += len(piece)
        return joined_pieces(texts), words

    def untimed(self, clip: Clip, pieces: Iterator[Features]) -> tuple[str, list[Word]]:
        return self._search.text(pieces), []

    def aligner(self) -> Decode:
        return self._aligned

    def _aligned(self, clip: Clip, pieces: Iterator[Features]) -> tuple[str, list[Word]]:
        whole = np.concatenate(list(pieces))
        words = self._timer.known(whole, clip.text, self._settings.data.normalise, clip.start)
        if lost := [word.word for word in words if not word.aligned]:
            problem = f"{len(lost):,} of its {len(words):,} words could not be aligned"
            log.warning("%s: %s, and are marked so (%s)", clip.where, problem, quoted(lost))
        return clip.text, words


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
