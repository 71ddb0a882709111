"""Building the CTC model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from seqloom.data.arrays import Indices
from seqloom.data.holding_out import Split, hold_out_speakers
from seqloom.data.tokenizers import KINDS, Tokenizer, learn_tokenizer
from seqloom.errors import InputError, first_few, log
from seqloom.recipes.toml import read_toml
from seqloom.runs.outcome import Baseline
from seqloom.settings.resolve import selected_by
from seqloom.settings.schema import Flat
from seqloom.tasks.builder import Builder, Bundle, extend_tokenizer
from seqloom.tasks.showcase import Showcase
from seqloom.tasks.sizing import Extent
from seqloom.tasks.speech.ctc.assets import AudioStatistics, CTCAssets
from seqloom.tasks.speech.ctc.audio import FAULTS_IN_WORDS, Fault
from seqloom.tasks.speech.ctc.augmentation import Augmenter
from seqloom.tasks.speech.ctc.convolutional import ConvolutionalModel, CTCModel
from seqloom.tasks.speech.ctc.corpus import TranscribedCorpus, read_transcribed
from seqloom.tasks.speech.ctc.dataset import EncodedCorpus, Transcripts
from seqloom.tasks.speech.ctc.filterbanks import levelled
from seqloom.tasks.speech.ctc.language_model import LanguageModel
from seqloom.tasks.speech.ctc.loaded import Recognizer
from seqloom.tasks.speech.ctc.settings import CTCSettings
from seqloom.tasks.speech.ctc.showcase import show_transcripts
from seqloom.tasks.speech.ctc.sizes import SIZES
from seqloom.tasks.speech.ctc.task import CTCTask
from seqloom.tasks.speech.model import Normaliser, SpeechModel
from seqloom.tasks.speech.statistics import FeatureStatistics

_MOST_HELD_OUT = 1000

_FOR_LSTM = {
    "model.stack": 2,
    "model.layers": 2,
    "model.width": 128,
    "model.dropout": 0.15,
    "batch.tokens": 2000,
    "optimizer.lr": 0.006,
}


class CTCBuilder(Builder[CTCSettings, CTCAssets, CTCModel]):
    settings_class = CTCSettings
    loaded_class = Recognizer
    exports = {"onnx": "seqloom.tasks.speech.ctc.to_onnx"}
    headlines = {"wer": "word error rate"}
    baselines = (Baseline("wer", "word error rate", "silence_wer", "saying nothing", False),)
    enough_data = 30_000, "frames"
    sizes = SIZES

    _training_corpus: TranscribedCorpus | None = None

    @classmethod
    def suit_recipe(cls, recipe: Flat, overrides: Flat) -> Flat:
        """The built-in recipe's shape is for convolutions, and it keeps the last weights."""
        if recipe != read_toml("ctc"):
            return recipe
        chosen = selected_by(CTCSettings, overrides) | overrides
        if str(chosen.get("model.encoder")).lower() == "lstm":
            recipe = recipe | _FOR_LSTM
        if overrides.keys() & {"train.metric", "train.patience"}:
            recipe = recipe | {"train.final": "best"}
        return recipe

    def measure_corpus(self) -> Extent:
        corpus = self._read_training_corpus(self.settings.features.sample_rate)
        frames = corpus.stored.features.lengths[self._training_items(corpus)]
        return Extent(len(frames), max(int(frames.sum()), 1))

    def learn_assets(self) -> CTCAssets:
        corpus = self._read_training_corpus(self.settings.features.sample_rate)
        items = self._training_items(corpus)
        measured = self._measure(corpus, items)
        statistics = AudioStatistics(measured.mean, measured.deviation, corpus.sample_rate)
        vocab = self.settings.vocab
        texts = [corpus.clips[item].text for item in items]
        tokenizer = learn_tokenizer(vocab.kind, vocab.size, texts, lambda: texts)
        return CTCAssets(statistics, tokenizer, self._language_model_to_store(tokenizer, texts))

    def adapt_assets(self, assets: CTCAssets) -> CTCAssets:
        corpus = self._read_training_corpus(assets.statistics.sample_rate)
        texts = [corpus.clips[item].text for item in self._training_items(corpus)]
        tokenizer = extend_tokenizer(assets.tokenizer, texts, self.settings.vocab.size)
        language_model = self._language_model_to_store(tokenizer, texts)
        return replace(assets, tokenizer=tokenizer, language_model=language_model)

    def load_assets(self, folder: Path) -> CTCAssets:
        tokenizer = KINDS[self.settings.vocab.kind].load(folder)
        load = partial(LanguageModel.load, folder, self.settings.data.normalise)
        language_model = self._language_model(tokenizer, load, prune=False)
        return CTCAssets(AudioStatistics.load(folder), tokenizer, language_model)

    def resume_assets(self, folder: Path) -> CTCAssets:
        """The run may have begun with a language model that is not pruned."""
        assets = self.load_assets(folder)
        if not assets.language_model or assets.language_model.is_pruned:
            return assets
        corpus = self._read_training_corpus(assets.statistics.sample_rate)
        texts = [corpus.clips[item].text for item in self._training_items(corpus)]
        language_model = self._language_model_to_store(assets.tokenizer, texts)
        return replace(assets, language_model=language_model)

    def shareable(self, assets: CTCAssets) -> CTCAssets:
        if not assets.language_model or assets.language_model.is_pruned:
            return assets
        if not self.settings.decode.lm:
            log.warning(
                "the model's language-model.arpa is left out, as it may give its transcripts back; "
                "for one that does not, add decode.lm=CORPUS, with the training corpus"
            )
        language_model = self._language_model(assets.tokenizer, lambda: None, prune=True)
        return replace(assets, language_model=language_model)

    def read(self, assets: CTCAssets, paths: Sequence[str]) -> Transcripts:
        sample_rate = assets.statistics.sample_rate
        corpus = read_transcribed(paths, self.settings, sample_rate, self.is_format_1)
        encoded, _ = self._encode(assets, corpus, is_for_training=False)
        return Transcripts(encoded, corpus.index.items, self.settings)

    def read_training(self, assets: CTCAssets) -> tuple[Transcripts, Transcripts | None]:
        corpus = self._read_training_corpus(assets.statistics.sample_rate)
        encoded, usable = self._encode(assets, corpus, is_for_training=True)
        if self.is_format_1:  # it chose among the usable utterances, and measured them all
            split = self.split(corpus.index.select(usable), "utterances", most=_MOST_HELD_OUT)
            split = split and Split(usable[split.training], usable[split.held_out])
            measured = corpus.index.items
        else:
            split = self._split(corpus)
            measured = self._training_items(corpus)
        items = np.intersect1d(usable, split.training) if split else usable
        if not len(items):
            raise InputError(f"{corpus.name}: no utterance is left to train on")
        augment = Augmenter(self.settings, corpus.sample_rate, self._measure(corpus, measured).mean)
        train = Transcripts(encoded, items, self.settings, augment)
        return train, Transcripts(encoded, split.held_out, self.settings) if split else None

    def make_model(self, assets: CTCAssets) -> CTCModel:
        settings = self.settings.model
        normaliser = Normaliser(assets.statistics, settings.stack)
        if settings.encoder == "convolutions":
            return ConvolutionalModel(normaliser, len(assets.tokenizer), settings)
        return SpeechModel(
            normaliser,
            len(assets.tokenizer),
            settings,
            bidirectional=settings.bidirectional,
            labels_frames=False,
        )

    def make_task(self, model: CTCModel, assets: CTCAssets) -> CTCTask:
        return CTCTask(model, assets, self.settings)

    def showcase(self, bundle: Bundle, dataset: Transcripts) -> Showcase:
        return show_transcripts(bundle, dataset)

    def _read_training_corpus(self, sample_rate: int) -> TranscribedCorpus:
        """Read it only once, since its tables may run commands."""
        if self._training_corpus is None:
            self._training_corpus = read_transcribed(
                self.training_paths, self.settings, sample_rate, self.is_format_1, True
            )
        return self._training_corpus

    def _split(self, corpus: TranscribedCorpus) -> Split | None:
        speakers = corpus.speakers_of(corpus.index.items)
        if any(speakers) and not self.settings.data.valid:
            return hold_out_speakers(corpus.index, speakers, most=_MOST_HELD_OUT)
        return self.split(corpus.index, "utterances", most=_MOST_HELD_OUT)

    def _training_items(self, corpus: TranscribedCorpus) -> Indices:
        split = self._split(corpus)
        return split.training if split else corpus.index.items

    def _measure(self, corpus: TranscribedCorpus, items: Indices) -> FeatureStatistics:
        level = self.settings.features.level
        return corpus.stored.statistics(items, partial(levelled, level=level), key=level)

    def _language_model_to_store(
        self, tokenizer: Tokenizer, transcripts: list[str]
    ) -> LanguageModel | None:
        learn = partial(LanguageModel.learn, transcripts, lambda: transcripts, prune=True)
        return self._language_model(tokenizer, learn, prune=True)

    def _language_model(
        self, tokenizer: Tokenizer, default: Callable[[], LanguageModel | None], prune: bool
    ) -> LanguageModel | None:
        """Make the one that `decode.lm` names."""
        path = self.settings.decode.lm
        if path is None or path == "none":
            return None if path else default()
        model = LanguageModel.open(path, self.settings.data, prune)
        words = sorted(model.ngrams.vocabulary)
        encoded = zip(words, tokenizer.encode(words), strict=True)
        unspellable = [word for word, symbols in encoded if tokenizer.unknown_id in symbols]
        if len(unspellable) > len(words) / 2:
            log.warning(
                "%s: the model lacks the characters for most of its words (%s); "
                "write them as the transcripts are",
                path,
                first_few(unspellable),
            )
        return model

    def _encode(
        self, assets: CTCAssets, corpus: TranscribedCorpus, is_for_training: bool
    ) -> tuple[EncodedCorpus, Indices]:
        """Encode the transcripts, name the faulty utterances, and find those fit to train on."""
        targets = assets.tokenizer.encode([clip.text for clip in corpus.clips])
        encoded = EncodedCorpus.of(corpus, targets, self.settings)
        has_words = np.array([*map(bool, targets)])
        is_unfit = encoded.is_too_short | encoded.is_too_long | corpus.has(Fault.EMPTY)
        if self.is_format_1:
            is_unfit = encoded.is_too_short
            encoded.is_too_long[:] = False
        else:
            is_unfit |= corpus.has(Fault.SILENT) & has_words

        longest = f"longer than data.max_seconds={self.settings.data.max_seconds:g}"
        faults = {words: corpus.has(fault) for fault, words in FAULTS_IN_WORDS.items()}
        faults["too short for their transcripts"] = encoded.is_too_short & ~corpus.has(Fault.EMPTY)
        faults["without a transcript"] = ~has_words & ~is_unfit & ~corpus.has(Fault.SILENT)
        faults[longest] = encoded.is_too_long
        for words, has_it in faults.items():
            if names := [corpus.clips[item].key for item in np.flatnonzero(has_it)]:
                if is_for_training:
                    fate = "are left out" if is_unfit[has_it].all() else "are used all the same"
                elif (encoded.is_too_short | encoded.is_too_long)[has_it].all():
                    fate = "count in the error rates but not in the loss"
                else:
                    fate = "count like the others"
                problem = f"{len(names)} utterances are {words} ({first_few(names)})"
                log.warning("%s: %s; they %s", corpus.name, problem, fate)
        return encoded, np.flatnonzero(~is_unfit)
