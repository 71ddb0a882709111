"""Building the CTC model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from seqloom.data.arrays import Indices
from seqloom.data.holding_out import Split
from seqloom.data.tokenizers import KINDS, learn_tokenizer
from seqloom.errors import InputError, first_few, log
from seqloom.tasks.builder import Builder, Bundle, extend_tokenizer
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

_MOST_HELD_OUT = 1000


class CTCBuilder(Builder[CTCSettings, CTCAssets, SpeechModel]):
    settings_class = CTCSettings
    loaded_class = Recognizer
    headlines = {"wer": "word error rate"}

    _training_corpus: TranscribedCorpus | None = None

    def learn_assets(self) -> CTCAssets:
        corpus = self._read_training_corpus(self.settings.features.sample_rate)
        items = self._training_items(corpus)
        measured = corpus.stored.statistics(items)
        statistics = AudioStatistics(measured.mean, measured.deviation, corpus.sample_rate)
        vocab = self.settings.vocab
        texts = [corpus.clips[item].text for item in items]
        return CTCAssets(statistics, learn_tokenizer(vocab.kind, vocab.size, texts, lambda: texts))

    def adapt_assets(self, assets: CTCAssets) -> CTCAssets:
        corpus = self._read_training_corpus(assets.statistics.sample_rate)
        texts = [corpus.clips[item].text for item in self._training_items(corpus)]
        tokenizer = extend_tokenizer(assets.tokenizer, texts, self.settings.vocab.size)
        return CTCAssets(assets.statistics, tokenizer)

    def load_assets(self, folder: Path) -> CTCAssets:
        return CTCAssets(AudioStatistics.load(folder), KINDS[self.settings.vocab.kind].load(folder))

    def read(self, assets: CTCAssets, paths: Sequence[str]) -> Transcripts:
        sample_rate = assets.statistics.sample_rate
        corpus = read_transcribed(paths, self.settings, sample_rate, self.is_format_1)
        fate = "they count in the error rates but not in the loss"
        targets, _ = self._encode(assets, corpus, fate)
        return Transcripts(corpus, targets, corpus.index.items, self.settings, seed=None)

    def read_training(self, assets: CTCAssets) -> tuple[Transcripts, Transcripts | None]:
        corpus = self._read_training_corpus(assets.statistics.sample_rate)
        fate = "they are left out; a lower model.stack may keep them"
        targets, usable = self._encode(assets, corpus, fate)
        if self.is_format_1:  # it chose among the usable utterances, and measured them all
            split = self.split(corpus.index.select(usable), "utterances", most=_MOST_HELD_OUT)
            split = split and Split(usable[split.training], usable[split.held_out])
            measured = corpus.index.items
        else:
            split = self.split(corpus.index, "utterances", most=_MOST_HELD_OUT)
            measured = self._training_items(corpus)
        items = np.intersect1d(usable, split.training) if split else usable
        if not len(items):
            raise InputError(f"{corpus.name}: every utterance is too short for its transcript")
        mean = corpus.stored.statistics(measured).mean
        train = Transcripts(corpus, targets, items, self.settings, self.settings.train.seed, mean)
        if split is None:
            return train, None
        return train, Transcripts(corpus, targets, split.held_out, self.settings, seed=None)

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
        return CTCTask(model, assets, self.settings.decode)

    def showcase(self, bundle: Bundle, dataset: Transcripts) -> Showcase:
        return show_transcripts(bundle, dataset)

    def _read_training_corpus(self, sample_rate: int) -> TranscribedCorpus:
        """Read it only once, since its tables may run commands."""
        if self._training_corpus is None:
            self._training_corpus = read_transcribed(
                self.training_paths, self.settings, sample_rate, self.is_format_1
            )
        return self._training_corpus

    def _training_items(self, corpus: TranscribedCorpus) -> Indices:
        split = self.split(corpus.index, "utterances", most=_MOST_HELD_OUT)
        return split.training if split else corpus.index.items

    def _encode(
        self, assets: CTCAssets, corpus: TranscribedCorpus, fate: str
    ) -> tuple[list[list[int]], Indices]:
        """Return each utterance's ids, and which utterances are long enough for theirs.

        The warning about the others ends with their `fate`.
        """
        targets = assets.tokenizer.encode([clip.text for clip in corpus.clips])
        is_short = too_short(corpus.stored.features.lengths, targets, self.settings.model.stack)
        if keys := [corpus.clips[item].key for item in np.flatnonzero(is_short)]:
            problem = f"{len(keys)} utterances are too short for their transcripts"
            log.warning("%s: %s (%s); %s", corpus.name, problem, first_few(keys), fate)
        return targets, np.flatnonzero(~is_short)
