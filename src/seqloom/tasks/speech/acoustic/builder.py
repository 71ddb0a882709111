"""Building the acoustic model."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from seqloom.data import dataset
from seqloom.data.arrays import Indices
from seqloom.tasks.builder import Builder, Bundle
from seqloom.tasks.showcase import Showcase
from seqloom.tasks.speech.acoustic.assets import AcousticAssets
from seqloom.tasks.speech.acoustic.corpus import AlignedCorpus, Frames, read_aligned
from seqloom.tasks.speech.acoustic.loaded import AcousticModel
from seqloom.tasks.speech.acoustic.settings import AcousticSettings
from seqloom.tasks.speech.acoustic.showcase import show_alignments
from seqloom.tasks.speech.acoustic.task import AcousticTask
from seqloom.tasks.speech.model import Normaliser, SpeechModel


class AcousticBuilder(Builder[AcousticSettings, AcousticAssets, SpeechModel]):
    settings_class = AcousticSettings
    loaded_class = AcousticModel
    exports = {"onnx": "seqloom.tasks.speech.acoustic.to_onnx"}
    headlines = {"frame_accuracy": "frame accuracy"}

    _training_corpus: AlignedCorpus | None = None

    def learn_assets(self) -> AcousticAssets:
        corpus = self._read_training_corpus(self.settings.features.width)
        counts = corpus.class_counts(self.settings.model.classes).tolist()
        if self.settings.features.normalise == "global":
            return AcousticAssets(corpus.stored.mean, corpus.stored.deviation, counts)
        width = len(corpus.stored.mean)
        return AcousticAssets([0.0] * width, [1.0] * width, counts)

    def load_assets(self, folder: Path) -> AcousticAssets:
        return AcousticAssets.load(folder)

    def adapt_assets(self, assets: AcousticAssets) -> AcousticAssets:
        """Count the priors anew, as they must be those of the data last trained on."""
        corpus = self._read_training_corpus(len(assets.mean))
        return replace(assets, counts=corpus.class_counts(len(assets.counts)).tolist())

    def read(self, assets: AcousticAssets, path: str) -> Frames:
        corpus = read_aligned(path, self.settings, len(assets.mean))
        corpus.check_labels(len(assets.counts))
        return self._frames(corpus, np.arange(len(corpus.keys)), seed=None)

    def read_training(self, assets: AcousticAssets, hold_out: bool) -> tuple[Frames, Frames | None]:
        corpus = self._read_training_corpus(len(assets.mean))
        corpus.check_labels(len(assets.counts))
        items = np.arange(len(corpus.keys))
        valid = None
        if hold_out:
            items, held_out = dataset.hold_out(len(items), "utterances", most=1000)
            valid = self._frames(corpus, held_out, seed=None)
        return self._frames(corpus, items, self.settings.train.seed), valid

    def make_model(self, assets: AcousticAssets) -> SpeechModel:
        return SpeechModel(
            Normaliser(assets),
            len(assets.counts),
            self.settings.model,
            bidirectional=False,
            labels_frames=True,
        )

    def make_task(self, model: SpeechModel, assets: AcousticAssets) -> AcousticTask:
        return AcousticTask(model)

    def showcase(self, bundle: Bundle, dataset: Frames) -> Showcase:
        return show_alignments(bundle, dataset)

    def _read_training_corpus(self, width: int) -> AlignedCorpus:
        """Read it only once, since its tables may run commands."""
        if self._training_corpus is None:
            self._training_corpus = read_aligned(self.training_path, self.settings, width)
        return self._training_corpus

    def _frames(self, corpus: AlignedCorpus, items: Indices, seed: int | None) -> Frames:
        return Frames(corpus, items, self.settings.model.delay, self.settings.batch, seed)
