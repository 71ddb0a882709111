"""Building Whisper from a published one."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from seqloom.data.holding_out import HoldingOut
from seqloom.data.layout import Indices
from seqloom.errors import InputError, log
from seqloom.formats.text import open_bytes
from seqloom.pretrained.adapters import add_lora
from seqloom.pretrained.published import Origin
from seqloom.pretrained.tuning import Shape, require_room_to_tune, tuning_for
from seqloom.settings.schema import Flat
from seqloom.tasks.builder import Bundle
from seqloom.tasks.loaded import inference
from seqloom.tasks.samples import Samples
from seqloom.tasks.speech.features import evenly_spaced
from seqloom.tasks.speech.recognition.augmentation import Augment, Augmenter
from seqloom.tasks.speech.recognition.builder import RecognitionBuilder
from seqloom.tasks.speech.recognition.corpus import EncodedCorpus, TranscribedCorpus, Transcripts
from seqloom.tasks.speech.recognition.filterbanks import FRAMES_A_SECOND
from seqloom.tasks.speech.recognition.front_ends import WhisperFilterbanks
from seqloom.tasks.speech.recognition.normalisation import Normalisation
from seqloom.tasks.speech.whisper.assets import (
    TOKENIZER_FILE,
    Generation,
    WhisperAssets,
    WhisperTokenizer,
)
from seqloom.tasks.speech.whisper.corpus import MARKERS, WhisperTranscripts
from seqloom.tasks.speech.whisper.model import Whisper
from seqloom.tasks.speech.whisper.search import WhisperListener
from seqloom.tasks.speech.whisper.settings import STEP_FRAMES, WhisperModelSettings, WhisperSettings
from seqloom.tasks.speech.whisper.task import WhisperTask

_WINDOWS_FOR_LANGUAGE = 3
_UTTERANCES_FOR_LANGUAGE = 30


class WhisperBuilder(RecognitionBuilder[WhisperSettings, WhisperAssets, Whisper]):
    settings_class = WhisperSettings
    exports = {
        "transformers": "seqloom.tasks.speech.whisper.exchange",
        "ctranslate2": "seqloom.tasks.speech.whisper.to_ctranslate2",
    }
    holding_out = HoldingOut("utterances", most=100)  # the start takes 30 s of work for each
    too_short = "of more text than Whisper can write for them"

    @classmethod
    def implied_by(cls, source: Bundle, chosen: Flat) -> Flat:
        shape = shape_of(source.settings.model, source.assets.generation.tokens)
        return tuning_for(shape, chosen, large_batch=3000, gain=0.5)  # or it forgets too much

    def learn_assets(self) -> WhisperAssets:
        raise InputError("whisper needs a start, such as train.init_from=openai/whisper-tiny")

    def adapt_assets(self, assets: WhisperAssets) -> WhisperAssets:
        """What the corpus has is no longer suppressed."""
        corpus = self.training_corpus(assets)
        texts = [corpus.written[item] for item in self.training_items]
        used = {token for tokens in assets.tokenizer.encode(texts) for token in tokens}
        suppressed = [token for token in assets.generation.suppressed if token not in used]
        generation = replace(assets.generation, suppressed=suppressed)
        return replace(assets, generation=generation, normalisation=corpus.normalisation)

    def assets_from(self, source: Bundle) -> WhisperAssets:
        assets = self.adapt_assets(source.assets)
        wanted = self.settings.data.language
        if not assets.generation.is_multilingual:
            return assets
        if not (code := assets.tokenizer.code_of(wanted)):
            code = self._detect_language(source)
            lacking = f"Whisper lacks {wanted}, so it is learned under the nearest code"
            log.info(
                "%s: data.language=%s", lacking if wanted else "by its sound, the language is", code
            )
        return replace(assets, generation=replace(assets.generation, language=code))

    def load_assets(self, folder: Path) -> WhisperAssets:
        with open_bytes(folder / TOKENIZER_FILE) as stream:
            tokenizer = WhisperTokenizer(stream.read(), folder / TOKENIZER_FILE)
        records = Generation.load(folder), Normalisation.load(folder), Origin.load(folder)
        return WhisperAssets(tokenizer, *records)

    def front_end(self, assets: WhisperAssets | None) -> WhisperFilterbanks:
        return WhisperFilterbanks(self.settings.features.bins)

    def encode(self, assets: WhisperAssets, corpus: TranscribedCorpus) -> EncodedCorpus:
        targets = assets.tokenizer.encode(corpus.written)
        frames = corpus.stored.features.lengths
        is_too_long = frames > self.settings.data.max_seconds * FRAMES_A_SECOND
        room = np.minimum(-(-frames // STEP_FRAMES), self.settings.model.context - MARKERS)
        return EncodedCorpus(
            corpus, targets, (room < [*map(len, targets)]) & ~is_too_long, is_too_long
        )

    def augmenter(self, assets: WhisperAssets, corpus: TranscribedCorpus) -> Augment:
        return Augmenter(self.settings.augment, corpus.front_end)

    def dataset(
        self,
        assets: WhisperAssets,
        encoded: EncodedCorpus,
        items: Indices,
        augment: Augment | None = None,
    ) -> WhisperTranscripts:
        """A published model's loss is taken as for English, unless the language is given."""
        language = assets.language(self.settings.data.language) or assets.language("en")
        return WhisperTranscripts(encoded, items, self.settings, augment, assets, language)

    def make_model(self, assets: WhisperAssets) -> Whisper:
        model = Whisper(assets.generation.tokens, self.settings.features.bins, self.settings.model)
        model.output.requires_grad_(not self.settings.train.freeze_words)
        return model

    def make_task(self, model: Whisper, assets: WhisperAssets) -> WhisperTask:
        return WhisperTask(model, assets, self.settings)

    def listener(self, model: Whisper, assets: WhisperAssets) -> WhisperListener:
        return WhisperListener(model, assets, self.settings)

    def samples(self, bundle: Bundle, dataset: Transcripts) -> Samples:
        corpus, items = dataset.corpus, evenly_spaced(dataset.items)
        listener = self.listener(bundle.model, bundle.assets)
        with inference(bundle.model) as lanes:
            texts = listener.texts((corpus.stored.features[item] for item in items), lanes)
        rows = [
            (corpus.clips[x].key, text, corpus.written[x])
            for x, text in zip(items, texts, strict=True)
        ]
        return Samples(("Utterance", "Heard", "Transcript"), rows)

    def add_adapters(self, model: Whisper) -> None:
        if self.settings.train.tune == "lora":
            add_lora(model, self.settings.lora.rank, self.settings.train.seed)
        require_room_to_tune(model)

    def _detect_language(self, source: Bundle) -> str:
        """Listen to a few windows, each of utterances from all through the corpus."""
        features = self.training_corpus().stored.features
        items = evenly_spaced(self.training_items, _UTTERANCES_FOR_LANGUAGE)
        groups = (items[first::_WINDOWS_FOR_LANGUAGE] for first in range(_WINDOWS_FOR_LANGUAGE))
        window = self.settings.model.window
        windows = [
            np.concatenate([features[x] for x in own])[:window] for own in groups if len(own)
        ]
        with inference(source.model):
            return WhisperListener(source.model, source.assets, source.settings).detect_language(
                windows
            )


def shape_of(model: WhisperModelSettings, tokens: int) -> Shape:
    return Shape(model.layers + model.decoder_layers, model.width, model.ffn, tokens)
