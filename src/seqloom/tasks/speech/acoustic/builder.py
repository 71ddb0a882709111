"""Building the acoustic model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from seqloom.data.arrays import Indices
from seqloom.runs.outcome import Baseline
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
    baselines = (
        Baseline(
            "frame_accuracy", "frame accuracy", "majority_accuracy", "the commonest label", True
        ),
    )
    enough_data = 30_000, "frames"

    _training_corpus: AlignedCorpus | None = None

    def learn_assets(self) -> AcousticAssets:
        corpus, items, _ = self._read_and_split(self.settings.features.width)
        counts = corpus.class_counts(self.settings.model.classes, items).tolist()
        if self.settings.features.normalise == "global":
            statistics = corpus.stored.statistics(items)
            return AcousticAssets(statistics.mean, statistics.deviation, counts)
        width = corpus.stored.features.values.shape[1]
        return AcousticAssets([0.0] * width, [1.0] * width, counts)

    def adapt_assets(self, assets: AcousticAssets) -> AcousticAssets:
        """Count the priors anew, as they must be those of the data last trained on."""
        corpus, items, _ = self._read_and_split(len(assets.mean))
        return replace(assets, counts=corpus.class_counts(len(assets.counts), items).tolist())

    def load_assets(self, folder: Path) -> AcousticAssets:
        return AcousticAssets.load(folder)

    def read(self, assets: AcousticAssets, paths: Sequence[str]) -> Frames:
        corpus = read_aligned(paths, self.settings, len(assets.mean))
        corpus.check_labels(len(assets.counts))
        return self._frames(corpus, corpus.index.items, seed=None)

    def read_training(self, assets: AcousticAssets) -> tuple[Frames, Frames | None]:
        corpus, items, held_out = self._read_and_split(len(assets.mean))
        corpus.check_labels(len(assets.counts))
        valid = None if held_out is None else self._frames(corpus, held_out, seed=None)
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

    def _read_and_split(self, width: int) -> tuple[AlignedCorpus, Indices, Indices | None]:
        """Return the training corpus, the utterances to train on, and any that are held out.

        It is read only once, since its tables may run commands.
        """
        if self._training_corpus is None:
            self._training_corpus = read_aligned(self.training_paths, self.settings, width)
        corpus = self._training_corpus
        if split := self.split(corpus.index, "utterances", most=1000):
            return corpus, split.training, split.held_out
        return corpus, corpus.index.items, None

    def _frames(self, corpus: AlignedCorpus, items: Indices, seed: int | None) -> Frames:
        return Frames(corpus, items, self.settings.model.delay, self.settings.batch, seed)
