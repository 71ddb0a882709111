"""Validating during training, and scoring the final model."""

import math
from functools import partial

import torch

from seqloom.data.dataset import Dataset, Splits
from seqloom.data.plans import evaluation_plan
from seqloom.parallel.engine import Engine
from seqloom.runs.folder import RunFolder, step_name
from seqloom.runs.weights import copy_of
from seqloom.settings.schema import Flat
from seqloom.settings.trainer import TrainSettings
from seqloom.training.evaluation import sum_over, weights_are_finite
from seqloom.training.state import TrainState
from seqloom.training.task import Metrics, Task


class Validator:
    """Takes a task's metrics, writes what it decodes to the run, and keeps the best weights."""

    def __init__(
        self, task: Task, engine: Engine, splits: Splits, settings: TrainSettings, run: RunFolder
    ) -> None:
        self._task = task
        self._engine = engine
        self._splits = splits
        self._settings = settings
        self._run = run

    def validate(self, state: TrainState) -> tuple[Metrics, float]:
        """Return the validation metrics and their score, of which less is better.

        The score is not finite if the loss or the weights are not.
        """
        progress = state.progress
        metrics = self.evaluate(self._splits.valid, step_name(progress.step), final=False)
        if self._settings.evaluate_train:
            metrics |= self._training_metrics()
        self._task.after_validation(metrics)
        score = self._score(metrics)
        progress.validated_step = progress.step
        if score < (math.inf if progress.best_score is None else progress.best_score):
            progress.best_score = score
            progress.bad_validations = 0
            state.best = copy_of(self._engine.weights())
        else:
            progress.bad_validations += 1
        return metrics, score

    def evaluate(self, dataset: Dataset, name: str, final: bool) -> Metrics:
        """Take the metrics on a data set. What is decoded is written under that name."""

        def decode() -> Metrics:
            decoded = self._task.decode(dataset, self._engine.lanes, final)
            if decoded.lines:
                text = "".join(f"{line}\n" for line in decoded.lines)
                self._run.write_output(f"{name}.txt", text)
            return decoded.metrics

        metrics = self._task.metrics(sum_over(self._engine, dataset))
        if not math.isfinite(float(metrics["loss"])):
            return metrics
        with self._engine.gathered(), torch.no_grad():
            return metrics | self._engine.world.on_main(decode)

    def calibrate(self) -> Flat:
        """Let the task choose the settings that depend on the final weights."""
        self._task.model.eval()
        choose = partial(self._task.calibrate, self._splits.valid, self._engine.lanes)
        with self._engine.gathered(), torch.no_grad():
            return self._engine.world.on_main(choose)

    def _training_metrics(self) -> Metrics:
        train = self._splits.train.unaugmented()
        sums = sum_over(self._engine, train, evaluation_plan(train.lengths(0), train.batch))
        return {f"train_{name}": value for name, value in self._task.metrics(sums).items()}

    def _score(self, metrics: Metrics) -> float:
        if not weights_are_finite(self._engine) or not math.isfinite(float(metrics["loss"])):
            return math.nan
        name = self._settings.metric
        value = float(metrics[name])
        return -value if name in self._task.higher_is_better else value
