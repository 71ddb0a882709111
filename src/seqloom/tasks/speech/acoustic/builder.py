"""Building the acoustic model, and its loss."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from seqloom.data.corpora import ExampleIndex
from seqloom.data.holding_out import HoldingOut
from seqloom.data.layout import Indices
from seqloom.data.sequences import count_ids
from seqloom.kernels.devices import take
from seqloom.parallel.micro_batches import Sums
from seqloom.runs.outcome import Baseline
from seqloom.tasks.builder import Builder, Bundle
from seqloom.tasks.samples import Samples
from seqloom.tasks.speech.acoustic.corpus import (
    AcousticAssets,
    AlignedCorpus,
    FrameBatch,
    Frames,
    read_aligned,
)
from seqloom.tasks.speech.acoustic.loaded import AcousticModel, show_alignments
from seqloom.tasks.speech.acoustic.settings import AcousticSettings
from seqloom.tasks.speech.model import Normaliser, SpeechModel
from seqloom.training.task import Metrics, Task


class AcousticTask(Task[SpeechModel]):
    """Classifies each frame."""

    higher_is_better = ("frame_accuracy",)

    def criterion(self, output: Tensor, batch: FrameBatch) -> Sums:
        scored = np.flatnonzero(batch.labels >= 0)
        loss = self.model.output.cross_entropy(take(output, scored), batch.labels[scored])
        return {"loss": loss.total, "correct": loss.correct.sum()}

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        return super().metrics(sums) | {"frame_accuracy": sums["correct"] / max(sums["tokens"], 1)}

    def baselines(self, train: Frames, valid: Frames) -> Metrics:
        classes = len(self.model.output.weight)
        commonest = int(count_ids(train.corpus.labels.values, classes).argmax())
        right = valid.corpus.labels.count_in_each(commonest)[valid.items]
        return {"majority_accuracy": float(right.sum() / valid.example_lengths().sum())}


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
    holding_out = HoldingOut("utterances", most=1000)

    _training_corpus: AlignedCorpus | None = None

    @property
    def training_examples(self) -> ExampleIndex:
        return self._read_training_corpus(self.settings.features.width).index

    def learn_assets(self) -> AcousticAssets:
        corpus = self._read_training_corpus(self.settings.features.width)
        items = self.training_items
        counts = corpus.class_counts(self.settings.model.classes, items).tolist()
        if self.settings.features.normalise == "global":
            statistics = corpus.stored.statistics(items)
            return AcousticAssets(statistics.mean, statistics.deviation, counts)
        width = corpus.stored.features.values.shape[1]
        return AcousticAssets([0.0] * width, [1.0] * width, counts)

    def adapt_assets(self, assets: AcousticAssets) -> AcousticAssets:
        """Count the priors anew, as they must be those of the data last trained on."""
        corpus = self._read_training_corpus(len(assets.mean))
        counts = corpus.class_counts(len(assets.counts), self.training_items)
        return replace(assets, counts=counts.tolist())

    def load_assets(self, folder: Path) -> AcousticAssets:
        return AcousticAssets.load(folder)

    def read(self, assets: AcousticAssets, paths: Sequence[str]) -> Frames:
        corpus = read_aligned(paths, self.settings, len(assets.mean))
        corpus.check_labels(len(assets.counts))
        return self._frames(corpus, corpus.index.items, seed=None)

    def read_training(self, assets: AcousticAssets) -> tuple[Frames, Frames | None]:
        corpus = self._read_training_corpus(len(assets.mean))
        corpus.check_labels(len(assets.counts))
        valid = self._frames(corpus, self.split.held_out, seed=None) if self.split else None
        return self._frames(corpus, self.training_items, self.settings.train.seed), valid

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

    def samples(self, bundle: Bundle, dataset: Frames) -> Samples:
        return show_alignments(bundle, dataset)

    def _read_training_corpus(self, width: int) -> AlignedCorpus:
        """Read it only once, since its tables may run commands."""
        if self._training_corpus is None:
            self._training_corpus = read_aligned(self.training_paths, self.settings, width)
        return self._training_corpus

    def _frames(self, corpus: AlignedCorpus, items: Indices, seed: int | None) -> Frames:
        return Frames(corpus, items, self.settings.model.delay, self.settings.batch, seed)
