"""Building the CTC model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from seqloom.data.corpora import ExampleIndex
from seqloom.data.holding_out import HoldingOut, Split, hold_out_speakers
from seqloom.data.layout import Indices
from seqloom.data.tokenizers import KINDS, Tokenizer, learn_tokenizer
from seqloom.errors import InputError, first_few, log, quoted
from seqloom.formats.audio.samples import FAULTS_IN_WORDS, Fault
from seqloom.runs.outcome import Baseline
from seqloom.tasks.builder import Builder, Bundle, extend_tokenizer
from seqloom.tasks.samples import Samples
from seqloom.tasks.sizing import CorpusSize
from seqloom.tasks.speech.ctc.assets import AudioStatistics, CTCAssets
from seqloom.tasks.speech.ctc.augmentation import Augmenter
from seqloom.tasks.speech.ctc.convolutional import ConvolutionalModel, CTCModel
from seqloom.tasks.speech.ctc.corpus import (
    EncodedCorpus,
    TranscribedCorpus,
    Transcripts,
    read_transcribed,
)
from seqloom.tasks.speech.ctc.filterbanks import FRAMES_A_SECOND, levelled
from seqloom.tasks.speech.ctc.language_model import LanguageModel
from seqloom.tasks.speech.ctc.loaded import Recognizer, show_transcripts
from seqloom.tasks.speech.ctc.normalisation import Normalisation
from seqloom.tasks.speech.ctc.settings import SIZES, CTCSettings
from seqloom.tasks.speech.ctc.task import CTCTask
from seqloom.tasks.speech.features import FeatureStatistics
from seqloom.tasks.speech.model import Normaliser, SpeechModel

_UNTRANSCRIBED = "without a transcript"
_CUT_UP = (
    "list a long recording's sentences in a table with the columns path, start, end and text, "
    "whose times `seqloom align` can find with another model, or raise data.max_seconds"
)


class CTCBuilder(Builder[CTCSettings, CTCAssets, CTCModel]):
    settings_class = CTCSettings
    loaded_class = Recognizer
    exports = {"onnx": "seqloom.tasks.speech.ctc.to_onnx"}
    headlines = {"wer": "word error rate"}
    baselines = (Baseline("wer", "word error rate", "silence_wer", "saying nothing", False),)
    enough_data = 30_000, "frames"
    sizes = SIZES
    holding_out = HoldingOut("utterances", most=1000)

    _training_corpus: TranscribedCorpus | None = None

    @property
    def training_examples(self) -> ExampleIndex:
        return self._read_training_corpus().index

    @property
    def training_items(self) -> Indices:
        return self._read_training_corpus().transcribed(super().training_items)

    def choose_held_out(self, examples: ExampleIndex) -> Split:
        items = self._read_training_corpus().transcribed(examples.items)
        split = self.choose_among(examples.select(items))
        return Split(items[split.training], items[split.held_out])

    def choose_among(self, examples: ExampleIndex) -> Split:
        """Hold some out, whether they have transcripts or not."""
        speakers = self._read_training_corpus().speakers_of(examples.items)
        if any(speakers):
            return hold_out_speakers(examples, speakers, self.holding_out)
        return super().choose_held_out(examples)

    def measure_corpus(self) -> CorpusSize:
        frames = self._read_training_corpus().stored.features.lengths[self.training_items]
        return CorpusSize(len(frames), max(int(frames.sum()), 1))

    def learn_assets(self) -> CTCAssets:
        corpus = self._read_training_corpus()
        measured = self._measure(corpus)
        statistics = AudioStatistics(measured.mean, measured.deviation, corpus.sample_rate)
        vocab = self.settings.vocab
        texts = self._transcripts(corpus)
        tokenizer = learn_tokenizer(vocab.kind, vocab.size, texts, lambda: texts)
        assets = CTCAssets(statistics, tokenizer, corpus.normalisation, None)
        return self._with_language_model_of(texts, assets)

    def adapt_assets(self, assets: CTCAssets) -> CTCAssets:
        texts = self._transcripts(self._read_training_corpus(assets))
        tokenizer = extend_tokenizer(assets.tokenizer, texts, self.settings.vocab.size)
        return self._with_language_model_of(texts, replace(assets, tokenizer=tokenizer))

    def load_assets(self, folder: Path) -> CTCAssets:
        tokenizer = KINDS[self.settings.vocab.kind].load(folder)
        assets = CTCAssets(
            AudioStatistics.load(folder), tokenizer, Normalisation.load(folder), None
        )
        rules = assets.normalisation if self.settings.data.normalise else None
        load = partial(LanguageModel.load, folder, rules)
        return self._with_language_model(assets, load, prune=False)

    def resume_assets(self, assets: CTCAssets) -> CTCAssets:
        """The run may have begun with a language model that is not pruned."""
        if not assets.language_model or assets.language_model.is_pruned:
            return assets
        texts = self._transcripts(self._read_training_corpus(assets))
        return self._with_language_model_of(texts, assets)

    def shareable(self, assets: CTCAssets) -> CTCAssets:
        if not assets.language_model or assets.language_model.is_pruned:
            return assets
        if not self.settings.decode.lm:
            log.warning(
                "the model's language-model.arpa is left out, as it may give its transcripts back; "
                "for one that does not, add decode.lm=CORPUS, with the training corpus"
            )
        return self._with_language_model(assets, lambda: None, prune=True)

    def read(self, assets: CTCAssets, paths: Sequence[str]) -> Transcripts:
        sample_rate = assets.statistics.sample_rate
        corpus = read_transcribed(paths, self.settings, sample_rate, assets.normalisation)
        encoded, _ = self._encode(assets, corpus, is_for_training=False)
        return Transcripts(encoded, corpus.transcribed(corpus.index.items), self.settings)

    def read_training(self, assets: CTCAssets) -> tuple[Transcripts, Transcripts | None]:
        corpus = self._read_training_corpus(assets)
        encoded, usable = self._encode(assets, corpus, is_for_training=True)
        items = np.intersect1d(usable, self.training_items)
        if not len(items):
            causes = " or ".join(x for x, has in self._faults(encoded).items() if has.any())
            raise InputError(
                f"{corpus.name}: no utterance is left to train on, as they are {causes}"
            )
        # Masks are filled with this corpus's mean, which a fine-tuned model's assets do not have.
        statistics = self._measure(corpus) if self.settings.train.init_from else assets.statistics
        augment = Augmenter(self.settings, corpus.sample_rate, statistics.mean)
        valid = None
        if self.split:
            valid = Transcripts(encoded, corpus.transcribed(self.split.held_out), self.settings)
        return Transcripts(encoded, items, self.settings, augment), valid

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

    def samples(self, bundle: Bundle, dataset: Transcripts) -> Samples:
        return show_transcripts(bundle, dataset)

    def _read_training_corpus(self, assets: CTCAssets | None = None) -> TranscribedCorpus:
        """Read it for those assets or for new ones, and once, since its tables may run commands."""
        if self._training_corpus is None:
            rate = assets.statistics.sample_rate if assets else self.settings.features.sample_rate
            normalisation = assets.normalisation if assets else None
            corpus = read_transcribed(
                self.training_paths, self.settings, rate, normalisation, is_for_training=True
            )
            _refuse_if_all_too_long(corpus, self.settings.data.max_seconds)
            self._training_corpus = corpus
        return self._training_corpus

    def _transcripts(self, corpus: TranscribedCorpus) -> list[str]:
        return [corpus.clips[item].text for item in self.training_items]

    def _measure(self, corpus: TranscribedCorpus) -> FeatureStatistics:
        level = self.settings.features.level
        prepare = partial(levelled, level=level)
        return corpus.stored.statistics(self.training_items, prepare, key=level)

    def _with_language_model_of(self, transcripts: list[str], assets: CTCAssets) -> CTCAssets:
        learn = partial(LanguageModel.learn, transcripts, lambda: transcripts, prune=True)
        return self._with_language_model(assets, learn, prune=True)

    def _with_language_model(
        self, assets: CTCAssets, default: Callable[[], LanguageModel | None], prune: bool
    ) -> CTCAssets:
        """Give the assets the one that `decode.lm` names."""
        path = self.settings.decode.lm
        if path is None or path == "none":
            return replace(assets, language_model=None if path else default())
        model = LanguageModel.open(path, self.settings.data, assets.normalisation, prune)
        words = sorted(model.ngrams.vocabulary)
        encoded = zip(words, assets.tokenizer.encode(words), strict=True)
        unspellable = [word for word, symbols in encoded if Tokenizer.unknown_id in symbols]
        if len(unspellable) > len(words) / 2:
            log.warning(
                "%s: the model lacks the characters for most of its words (%s); "
                "write them as the transcripts are",
                path,
                first_few(unspellable),
            )
        return replace(assets, language_model=model)

    def _encode(
        self, assets: CTCAssets, corpus: TranscribedCorpus, is_for_training: bool
    ) -> tuple[EncodedCorpus, Indices]:
        """Encode the transcripts, name the faulty utterances, and find those fit to train on."""
        targets = assets.tokenizer.encode([clip.text for clip in corpus.clips])
        encoded = EncodedCorpus.of(corpus, targets, self.settings)
        if corpus.dropped:
            commonest = quoted([mark for mark, _ in corpus.dropped.most_common()])
            log.info("%s: data.normalise drops %s from the transcripts", corpus.name, commonest)
        has_words = np.array([*map(bool, targets)])
        is_unfit = encoded.is_too_short | encoded.is_too_long | corpus.has(Fault.EMPTY)
        is_unfit |= (corpus.has(Fault.SILENT) & has_words) | ~corpus.is_transcribed
        for words, has_it in self._faults(encoded).items():
            if names := [corpus.clips[item].name for item in np.flatnonzero(has_it)]:
                if is_unfit[has_it].all() if is_for_training else words == _UNTRANSCRIBED:
                    fate = "are left out"
                elif is_for_training:
                    fate = "are used all the same"
                elif (encoded.is_too_short | encoded.is_too_long)[has_it].all():
                    fate = "count in the error rates but not in the loss"
                else:
                    fate = "count like the others"
                if is_for_training and has_it is encoded.is_too_long:
                    fate += f". To use them, {_CUT_UP}"
                problem = f"{len(names)} utterances are {words} ({first_few(names)})"
                log.warning("%s: %s; they %s", corpus.name, problem, fate)
        return encoded, np.flatnonzero(~is_unfit)

    def _faults(self, encoded: EncodedCorpus) -> dict[str, NDArray[np.bool_]]:
        corpus = encoded.corpus
        return {
            **{words: corpus.has(fault) for fault, words in FAULTS_IN_WORDS.items()},
            "too short for their transcripts": encoded.is_too_short & ~corpus.has(Fault.EMPTY),
            _UNTRANSCRIBED: ~corpus.is_transcribed,
            f"longer than data.max_seconds={self.settings.data.max_seconds:g}": encoded.is_too_long,
        }


def _refuse_if_all_too_long(corpus: TranscribedCorpus, most: float) -> None:
    """This comes before holding out, which would ask for more of them."""
    shortest = corpus.stored.features.lengths[corpus.is_transcribed].min() / FRAMES_A_SECOND
    if shortest > most:
        raise InputError(
            f"{corpus.name}: no utterance is left to train on, as even the shortest, of "
            f"{shortest:,.0f} s, is longer than data.max_seconds={most:g}; {_CUT_UP}"
        )
