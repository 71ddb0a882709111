"""Building the CTC model."""

from pathlib import Path

import numpy as np

from seqloom.data import dataset
from seqloom.data.arrays import Indices
from seqloom.data.tokenizers import KINDS, learn_tokenizer
from seqloom.errors import InputError, first_few, log
from seqloom.tasks.builder import Builder, Bundle
from seqloom.tasks.showcase import Showcase
from seqloom.tasks.speech.ctc.assets import AudioStatistics, CTCAssets
from seqloom.tasks.speech.ctc.corpus import (
    TranscribedCorpus,
    Transcripts,
    read_transcribed,
    too_short,
)
from seqloom.tasks.speech.ctc.loaded import Recognizer
from seqloom.tasks.speech.ctc.settings import CTCSettings
from seqloom.tasks.speech.ctc.showcase import show_transcripts
from seqloom.tasks.speech.ctc.task import CTCTask
from seqloom.tasks.speech.model import Normaliser, SpeechModel


class CTCBuilder(Builder[CTCSettings, CTCAssets, SpeechModel]):
    settings_class = CTCSettings
    loaded_class = Recognizer
    headlines = {"wer": "word error rate"}

    _training_corpus: TranscribedCorpus | None = None

    def learn_assets(self) -> CTCAssets:
        corpus = self._read_training_corpus(self.settings.features.sample_rate)
        statistics = AudioStatistics(
            corpus.stored.mean, corpus.stored.deviation, corpus.sample_rate
        )
        vocab = self.settings.vocab
        texts = [clip.text for clip in corpus.clips]
        return CTCAssets(statistics, learn_tokenizer(vocab.kind, vocab.size, texts, lambda: texts))

    def load_assets(self, folder: Path) -> CTCAssets:
        return CTCAssets(AudioStatistics.load(folder), KINDS[self.settings.vocab.kind].load(folder))

    def read(self, assets: CTCAssets, path: str) -> Transcripts:
        corpus = read_transcribed(path, self.settings, assets.statistics.sample_rate)
        fate = "they count in the error rates but not in the loss"
        targets, _ = self._encode(assets, corpus, path, fate)
        return Transcripts(corpus, targets, np.arange(len(targets)), self.settings, seed=None)

    def read_training(
        self, assets: CTCAssets, hold_out: bool
    ) -> tuple[Transcripts, Transcripts | None]:
        path = self.training_path
        corpus = self._read_training_corpus(assets.statistics.sample_rate)
        fate = "they are left out; a lower model.stack may keep them"
        targets, items = self._encode(assets, corpus, path, fate)
        if not len(items):
            raise InputError(f"{path}: every utterance is too short for its transcript")
        valid = None
        if hold_out:
            training, held_out = dataset.hold_out(len(items), "utterances", most=1000)
            valid = Transcripts(corpus, targets, items[held_out], self.settings, seed=None)
            items = items[training]
        return Transcripts(corpus, targets, items, self.settings, self.settings.train.seed), valid

    def make_model(self, assets: CTCAssets) -> SpeechModel:
        settings = self.settings.model
        return SpeechModel(
            Normaliser(assets.statistics, settings.stack),
            len(assets.tokenizer),
            settings,
            bidirectional=settings.bidirectional,
            labels_frames=False,
        )

    def make_task(self, model: SpeechModel, assets: CTCAssets) -> CTCTask:
        return CTCTask(model, assets)

    def showcase(self, bundle: Bundle, dataset: Transcripts) -> Showcase:
        return show_transcripts(bundle, dataset)

    def _read_training_corpus(self, sample_rate: int) -> TranscribedCorpus:
        """Read it only once, since its tables may run commands."""
        if self._training_corpus is None:
            self._training_corpus = read_transcribed(self.training_path, self.settings, sample_rate)
        return self._training_corpus

    def _encode(
        self, assets: CTCAssets, corpus: TranscribedCorpus, path: str, fate: str
    ) -> tuple[list[list[int]], Indices]:
        """Return each utterance's ids, and which utterances are long enough for theirs.

        The warning about the others ends with their `fate`.
        """
        targets = assets.tokenizer.encode([clip.text for clip in corpus.clips])
        is_short = too_short(corpus.stored.features.lengths, targets, self.settings.model.stack)
        if keys := [corpus.clips[item].key for item in np.flatnonzero(is_short)]:
            problem = f"{len(keys)} utterances are too short for their transcripts"
            log.warning("%s: %s (%s); %s", path, problem, first_few(keys), fate)
        return targets, np.flatnonzero(~is_short)
