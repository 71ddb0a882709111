"""Building the CTC model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from seqloom.data.layout import Indices
from seqloom.data.tokenizers import KINDS, Tokenizer, learn_tokenizer
from seqloom.errors import InputError, first_few, log
from seqloom.pretrained.adapters import add_lora
from seqloom.pretrained.published import Origin
from seqloom.pretrained.tuning import is_english, require_room_to_tune, tuning_for
from seqloom.search.ctc import steps_needed
from seqloom.settings.schema import Flat
from seqloom.tasks.builder import Bundle, extend_tokenizer
from seqloom.tasks.samples import Samples
from seqloom.tasks.sizing import CorpusSize
from seqloom.tasks.speech.ctc.assets import AudioStatistics, CTCAssets, front_end_of
from seqloom.tasks.speech.ctc.convolutional import ConvolutionalModel
from seqloom.tasks.speech.ctc.corpus import CTCTranscripts
from seqloom.tasks.speech.ctc.language_model import LanguageModel
from seqloom.tasks.speech.ctc.loaded import CTCListener, show_transcripts
from seqloom.tasks.speech.ctc.search import CTCModel
from seqloom.tasks.speech.ctc.settings import SIZES, CTCSettings
from seqloom.tasks.speech.ctc.task import CTCTask
from seqloom.tasks.speech.ctc.wav2vec import Wav2Vec2, shape_of
from seqloom.tasks.speech.features import FeatureStatistics
from seqloom.tasks.speech.model import Normaliser, SpeechModel
from seqloom.tasks.speech.recognition.augmentation import Augment, Augmenter, augmented_samples
from seqloom.tasks.speech.recognition.builder import RecognitionBuilder
from seqloom.tasks.speech.recognition.corpus import EncodedCorpus, TranscribedCorpus, Transcripts
from seqloom.tasks.speech.recognition.filterbanks import FRAMES_A_SECOND
from seqloom.tasks.speech.recognition.front_ends import FrontEnd
from seqloom.tasks.speech.recognition.normalisation import Normalisation
from seqloom.tasks.speech.recognition.orthography import normalisation_for

_START = "facebook/wav2vec2-base-960h"


class CTCBuilder(RecognitionBuilder[CTCSettings, CTCAssets, CTCModel]):
    settings_class = CTCSettings
    exports = {
        "onnx": "seqloom.tasks.speech.ctc.to_onnx",
        "transformers": "seqloom.tasks.speech.ctc.exchange",
    }
    sizes = SIZES
    cut_up = f"{RecognitionBuilder.cut_up}, or raise data.max_seconds"

    @classmethod
    def implied_by(cls, source: Bundle, chosen: Flat) -> Flat:
        implied = {"data.normalise": source.settings.data.normalise}
        if not source.assets.config:
            return implied
        tuning = tuning_for(shape_of(source.assets.config), chosen, large_batch=3000)
        del tuning["train.freeze_words"]
        return implied | tuning | {"model.encoder": "wav2vec2"}

    def measure_corpus(self) -> CorpusSize:
        frames = self.training_corpus().stored.features.lengths[self.training_items]
        return CorpusSize(len(frames), max(int(frames.sum()), 1))

    def learn_assets(self) -> CTCAssets:
        if self.settings.model.encoder == "wav2vec2":
            raise InputError(f"model.encoder=wav2vec2 needs a start, as train.init_from={_START}")
        corpus = self.training_corpus()
        measured = self._measure(corpus)
        statistics = AudioStatistics(measured.mean, measured.deviation, corpus.front_end.rate)
        vocab = self.settings.vocab
        texts = self._transcripts(corpus)
        tokenizer = learn_tokenizer(vocab.kind, vocab.size, texts, lambda: texts)
        assets = CTCAssets(statistics, tokenizer, corpus.normalisation, None)
        return self._with_language_model_of(texts, assets)

    def adapt_assets(self, assets: CTCAssets) -> CTCAssets:
        corpus = self.training_corpus(assets)
        texts = self._transcripts(corpus)
        tokenizer = extend_tokenizer(assets.tokenizer, texts, self.settings.vocab.size)
        adapted = replace(assets, tokenizer=tokenizer, normalisation=corpus.normalisation)
        return self._with_language_model_of(texts, adapted)

    def as_published(self, assets: CTCAssets) -> CTCAssets:
        """A published model has no language model but that of `decode.lm`."""
        return self._with_language_model(assets, lambda: None, prune=False)

    def load_assets(self, folder: Path) -> CTCAssets:
        tokenizer = KINDS[self.settings.vocab.kind].load(folder)
        origin = Origin.load(folder) if self.settings.model.encoder == "wav2vec2" else None
        if origin and (origin.config or {}).get("model_type") != "wav2vec2":
            raise InputError(f"{folder / origin.file_name} is damaged: it is not of wav2vec 2.0")
        statistics = AudioStatistics.load(folder)
        assets = CTCAssets(statistics, tokenizer, Normalisation.load(folder), None, origin)
        rules = assets.normalisation if self.settings.data.normalise else None
        load = partial(LanguageModel.load, folder, rules)
        return self._with_language_model(assets, load, prune=False)

    def resume_assets(self, assets: CTCAssets) -> CTCAssets:
        """The run may have begun with a language model that is not pruned."""
        if not assets.language_model or assets.language_model.is_pruned:
            return assets
        texts = self._transcripts(self.training_corpus(assets))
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

    def front_end(self, assets: CTCAssets | None) -> FrontEnd:
        return front_end_of(self.settings, assets)

    def encode(self, assets: CTCAssets, corpus: TranscribedCorpus) -> EncodedCorpus:
        targets = assets.tokenizer.encode([clip.text for clip in corpus.clips])
        frames = corpus.stored.features.lengths
        is_too_short = -(-frames // self.settings.model.stack) < [*map(steps_needed, targets)]
        is_too_long = frames > self.settings.data.max_seconds * FRAMES_A_SECOND
        return EncodedCorpus(corpus, targets, is_too_short, is_too_long)

    def augmenter(self, assets: CTCAssets, corpus: TranscribedCorpus) -> Augment:
        if assets.config:
            return partial(augmented_samples, self.settings.augment, corpus.front_end)
        # Masks are filled with this corpus's mean, which a fine-tuned model's assets do not have.
        statistics = self._measure(corpus) if self.settings.train.init_from else assets.statistics
        return Augmenter(self.settings.augment, corpus.front_end, statistics.mean)

    def dataset(
        self,
        assets: CTCAssets,
        encoded: EncodedCorpus,
        items: Indices,
        augment: Augment | None = None,
    ) -> CTCTranscripts:
        return CTCTranscripts(encoded, items, self.settings, augment)

    def make_model(self, assets: CTCAssets) -> CTCModel:
        settings = self.settings.model
        if assets.config:
            return Wav2Vec2(assets.config, len(assets.tokenizer), settings.dropout)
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

    def listener(self, model: CTCModel, assets: CTCAssets) -> CTCListener:
        if not assets.has_alphabet:
            raise InputError("this model has no alphabet yet; it can only be a train.init_from")
        return CTCListener(model, assets, self.settings)

    def add_adapters(self, model: CTCModel) -> None:
        if isinstance(model, Wav2Vec2):
            settings = self.settings
            if settings.train.tune == "lora":
                add_lora(model.body.encoder.layers, settings.lora.rank, settings.train.seed)
            require_room_to_tune(model)

    def can_do_task(self, source: Bundle, assets: CTCAssets) -> bool:
        return source.assets.has_alphabet

    def suggest_start(self) -> str:
        if is_english(self._transcripts(self.training_corpus())):
            return _START
        return "openai/whisper-small in the recipe whisper"

    def _transcripts(self, corpus: TranscribedCorpus) -> list[str]:
        return [corpus.clips[item].text for item in self.training_items]

    def _measure(self, corpus: TranscribedCorpus) -> FeatureStatistics:
        level = self.settings.features.level
        return corpus.stored.statistics(self.training_items, corpus.front_end.prepared, key=level)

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
        rules = assets.normalisation or normalisation_for([])
        model = LanguageModel.open(path, self.settings.data, rules, prune)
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
