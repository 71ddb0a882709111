"""The acoustic model's loss and metrics."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from seqloom.data.sequences import count_ids
from seqloom.nn.indexing import take
from seqloom.parallel.sums import Sums
from seqloom.tasks.speech.acoustic.corpus import FrameBatch, Frames
from seqloom.tasks.speech.model import SpeechModel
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
