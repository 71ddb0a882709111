"""The losses and the metrics of classes, of several labels, and of a number."""

from collections.abc import Callable, Mapping
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.plans import ITEM
from seqloom.formats.conll import mark_entities
from seqloom.formats.text import text_line, words_line
from seqloom.kernels.devices import take, to_device
from seqloom.nn.stages import State
from seqloom.parallel.lanes import Lanes
from seqloom.parallel.micro_batches import Sums
from seqloom.parallel.world import sum_dicts
from seqloom.settings.schema import Flat
from seqloom.tasks.encoder.correlation import correlations
from seqloom.tasks.encoder.labels.calibration import (
    calibration_error,
    fit_temperature,
    fit_thresholds,
)
from seqloom.tasks.encoder.labels.corpus import NO_TARGET, LabelBatch, LabelledText
from seqloom.tasks.encoder.labels.model import Labeller
from seqloom.tasks.encoder.labels.scores import by_each_of_several, by_entity_type, by_label, total
from seqloom.tasks.encoder.labels.settings import LabelSettings
from seqloom.training.task import Decoded, Metrics, Task

_MOST_KEPT_LOGITS = 2**24

Read = Callable[[Tensor, Tensor], tuple[Tensor, ...]]
"""Reduces some places' logits and targets to what is needed of each."""


class LabelTask(Task[Labeller]):
    """Validation is one pass, whose logits serve until the weights change."""

    objective = {"objective": "known_labels"}
    higher_is_better = ("accuracy", "macro_f1", "micro_f1", "f1", "spearman", "pearson")
    decodes_loss = True

    def __init__(self, model: Labeller, settings: LabelSettings, labels: list[str]) -> None:
        super().__init__(model)
        self.settings = settings
        self.labels = labels
        self.temperature = settings.decode.temperature
        self._kept: dict[Any, dict[int, Tensor]] = {}

    @property
    def own_metrics(self) -> tuple[str, ...]:
        """Those that `train.metric` may name, beside the loss."""
        raise NotImplementedError

    def probabilities(self, logits: Tensor) -> Tensor:
        """Map (places, labels) to what a user is given."""
        return self._squash(logits / (self.temperature or 1))

    def loss(self, batch: LabelBatch, state: State) -> tuple[Sums, State]:
        return self._sums(self.model.output_at(batch, batch.places), batch), {}

    def criterion(self, output: Tensor, batch: LabelBatch) -> Sums:
        return self._sums(take(output, batch.places), batch)

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        return {
            "loss": sums["loss"] / max(sums["known_labels"], 1),
            "tokens": int(sums["tokens"]),
            "unknown_share": sums["unknown"] / sums["tokens"],
        }

    def _squash(self, logits: Tensor) -> Tensor:
        return logits

    def _losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def _sums(self, at_places: Tensor, batch: LabelBatch) -> Sums:
        logits = self.model.head.logits(at_places)
        loss = self._losses(logits, to_device(batch.targets, logits.device)).sum()
        return {"objective": loss, "loss": loss}

    def _read_all(
        self, dataset: LabelledText, lanes: Lanes, read: Read
    ) -> tuple[dict[str, float], list[Tensor]]:
        """Return the data set's counts, and what `read` makes of each of its labels, in order."""
        weights = torch.stack([x.sum() for x in self.model.parameters() if x.requires_grad])
        if (key := (dataset, dataset.batch.eval_size, *weights.tolist())) not in self._kept:
            self._kept.clear()
        kept = self._kept.setdefault(key, {})
        may_keep = (
            len(dataset.text.labels_of(dataset.examples.items)) * len(self.labels)
            < _MOST_KEPT_LOGITS
        )
        plan = dataset.plan()

        def run(number: int) -> tuple[Mapping[str, float], np.ndarray, tuple[Tensor, ...]]:
            batch = dataset.collate(rows := plan.rows(number), 0)
            if (logits := kept.get(number)) is None:
                logits = self.model.head.logits(self.model.output_at(batch, batch.labelled)).cpu()
            if may_keep:
                kept[number] = logits
            items = rows[batch.layout.rows[batch.labelled], ITEM]
            return batch.counts, items, read(logits, torch.from_numpy(dataset.targets(batch.cells)))

        counts, items, results = zip(*lanes.map(run, range(plan.count)), strict=True)
        order = np.argsort(np.concatenate(items), kind="stable")
        return sum_dicts(counts), [torch.cat(x)[order] for x in zip(*results, strict=True)]


class ClassTask(LabelTask):
    """A label that the model does not know counts as an error, and has no part in the loss."""

    @property
    def has_entities(self) -> bool:
        return not self.model.head.pools and mark_entities(self.labels)

    @property
    def own_metrics(self) -> tuple[str, ...]:
        return ("accuracy", "macro_f1", "f1")[: 2 + self.has_entities]

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        shares = {"accuracy": sums["right"], "majority_accuracy": sums["majority"]}
        return super().metrics(sums) | {name: x / sums["labels"] for name, x in shares.items()}

    def decode(self, dataset: LabelledText, lanes: Lanes, final: bool) -> Decoded:
        def read(logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
            losses = F.cross_entropy(logits, targets, ignore_index=NO_TARGET, reduction="none")
            best = logits.argmax(1)
            return losses, best, best == targets, self.probabilities(logits).amax(1)

        counts, (losses, best, is_right, confidences) = self._read_all(dataset, lanes, read)
        sums = {"loss": float(losses.double().sum()), "right": int(is_right.sum())}
        metrics = self.metrics(counts | sums)
        if not dataset.assets.outputs.majority:
            del metrics["majority_accuracy"]
        true, predicted = dataset.true_labels(), self._by_example(dataset, best)
        metrics["macro_f1"] = fmean(x.f1 for x in by_label(true, predicted).values())
        if self.has_entities:
            tally = total(by_entity_type(true, predicted).values())
            metrics |= {"f1": tally.f1, "precision": tally.precision, "recall": tally.recall}
        if final:
            metrics["calibration_error"] = calibration_error(confidences, is_right)
        line_of = text_line if self.model.head.pools else words_line
        return Decoded(metrics, [line_of(labels) for labels in predicted])

    def predict(self, dataset: LabelledText, lanes: Lanes) -> list[list[str]]:
        """Return the likeliest labels of each example."""
        _, (best,) = self._read_all(dataset, lanes, lambda logits, _: (logits.argmax(1),))
        return self._by_example(dataset, best)

    def calibrate(self, valid: LabelledText, lanes: Lanes) -> Flat:
        _, (logits, targets) = self._read_all(valid, lanes, lambda *both: both)
        if self.temperature or not (is_known := targets != NO_TARGET).any():
            return {}
        flags = F.one_hot(targets[is_known], len(self.labels))
        self.temperature = fit_temperature(logits[is_known], flags, self._squash)
        return {"decode.temperature": self.temperature}

    def baselines(self, train: LabelledText, valid: LabelledText) -> Metrics:
        return {"silence_f1": 0.0} if self.has_entities else {}

    def _squash(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def _sums(self, at_places: Tensor, batch: LabelBatch) -> Sums:
        head, smoothing = self.model.head, self.settings.train.label_smoothing
        loss = head.output.cross_entropy(head(at_places), batch.targets, smoothing)
        return {"objective": loss.total, "loss": loss.per_row.sum(), "right": loss.correct.sum()}

    def _by_example(self, dataset: LabelledText, classes: Tensor) -> list[list[str]]:
        labels = (self.labels[x] for x in classes.tolist())
        counts = dataset.text.labels.lengths[dataset.examples.items]
        return [list(islice(labels, count)) for count in counts.tolist()]


class SeveralTask(LabelTask):
    """Each label is a question of its own, and the loss is the sum over them."""

    own_metrics = ("macro_f1", "micro_f1")

    def __init__(self, model: Labeller, settings: LabelSettings, labels: list[str]) -> None:
        super().__init__(model, settings, labels)
        self.thresholds: list[float] | None = getattr(settings.decode, "thresholds", None)

    def chosen(self, probabilities: Any) -> list[str]:
        """Name the labels whose probabilities, in one row, pass their thresholds."""
        passes = np.asarray(probabilities) > np.array(self.thresholds or 0.5)
        return [self.labels[x] for x in np.flatnonzero(passes)]

    def decode(self, dataset: LabelledText, lanes: Lanes, final: bool) -> Decoded:
        counts, (logits, flags) = self._read_all(dataset, lanes, lambda *both: both)
        probabilities = self.probabilities(logits)
        predicted = list(map(self.chosen, probabilities.numpy()))
        tallies = by_each_of_several(dataset.true_labels(), predicted).values()
        metrics = self.metrics(counts | {"loss": float(self._losses(logits, flags).double().sum())})
        metrics["macro_f1"] = fmean([x.f1 for x in tallies] or [0])
        metrics["micro_f1"] = total(tallies).f1
        if final:
            metrics["calibration_error"] = calibration_error(probabilities, flags)
        return Decoded(metrics, [text_line([",".join(labels)]) for labels in predicted])

    def predict(self, dataset: LabelledText, lanes: Lanes) -> list[list[str]]:
        _, (rows,) = self._read_all(dataset, lanes, lambda logits, _: (self.probabilities(logits),))
        return list(map(self.chosen, rows.numpy()))

    def calibrate(self, valid: LabelledText, lanes: Lanes) -> Flat:
        _, (logits, flags) = self._read_all(valid, lanes, lambda *both: both)
        self.temperature = self.temperature or fit_temperature(logits, flags, self._squash)
        self.thresholds = self.thresholds or fit_thresholds(self.probabilities(logits), flags)
        return {"decode.temperature": self.temperature, "decode.thresholds": self.thresholds}

    def baselines(self, train: LabelledText, valid: LabelledText) -> Metrics:
        commonest = [label for label, _ in train.count_labels().most_common(1)]
        true = valid.true_labels()
        tallies = by_each_of_several(true, [commonest] * len(true))
        return {"majority_f1": total(tallies.values()).f1}

    def _squash(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def _losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, targets.to(logits), reduction="none")


class NumberTask(LabelTask):
    """The loss is the squared error, in units of the training data's variance."""

    own_metrics = ("spearman", "pearson", "rmse")

    def decode(self, dataset: LabelledText, lanes: Lanes, final: bool) -> Decoded:
        counts, both = self._read_all(dataset, lanes, lambda *both: both)
        predicted, true = (x.double().flatten().numpy() for x in both)
        metrics = self.metrics(counts | {"loss": float(self._losses(*both).double().sum())})
        metrics |= correlations(true, predicted) | {"rmse": _root_mean_square(predicted - true)}
        return Decoded(metrics, [f"{x:.6g}" for x in predicted])

    def predict(self, dataset: LabelledText, lanes: Lanes) -> list[list[str]]:
        return [[line] for line in self.decode(dataset, lanes, final=False).lines]

    def baselines(self, train: LabelledText, valid: LabelledText) -> Metrics:
        known, true = (x.targets(x.text.labels_of(x.examples.items)) for x in (train, valid))
        return {"mean_rmse": _root_mean_square(true - known.mean())}

    def _losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return ((logits - targets.to(logits)) / self.model.head.scale).square()


TASKS = {"class": ClassTask, "several": SeveralTask, "number": NumberTask}


def _root_mean_square(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(x**2)))
