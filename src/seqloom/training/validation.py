"""Measuring a model on a data set: during training, and at its end."""

import math
from copy import copy
from dataclasses import dataclass
from functools import partial

import torch

from seqloom.data.dataset import Dataset, Splits
from seqloom.parallel.engine import Engine
from seqloom.parallel.micro_batches import MicroBatch, StreamState, deal_rows
from seqloom.parallel.world import World, sum_dicts
from seqloom.runs.folder import RunFolder, step_name
from seqloom.runs.weights import copy_of
from seqloom.settings.schema import Flat
from seqloom.settings.trainer import TrainSettings
from seqloom.training.state import TrainState
from seqloom.training.task import Metrics, Task

_PROBE_ROWS = 4


@torch.no_grad()
def sum_over(engine: Engine, dataset: Dataset) -> dict[str, float]:
    """Add up the counts and the loss's sums over a data set, taking each example once."""
    engine.begin_evaluation()
    plan = dataset.plan()
    streams = StreamState(engine.world)
    counts: dict[str, float] = {}
    sums: dict[str, float] = {}
    for rows in plan:
        micro_batches = engine.split(dataset, rows, 0, streams)
        engine.infer(micro_batches)
        if plan.window:
            streams.advance(micro_batches, len(rows))
        counts = sum_dicts([counts, engine.counts(micro_batches)])
        sums = sum_dicts([sums, engine.sums(micro_batches)])
    return engine.world.all_sum(counts) | engine.world.all_sum(sums)


def summed_metrics(task: Task, engine: Engine, dataset: Dataset) -> Metrics:
    """Take the metrics that decoding does not give."""
    if task.decodes_loss:
        engine.begin_evaluation()
        return {}
    return task.metrics(sum_over(engine, dataset))


@torch.no_grad()
def probe_loss(task: Task, engine: Engine, dataset: Dataset) -> float:
    """Return the objective on a few fixed examples, or 0 if it is not finite there.

    They make one micro-batch on the first replica, so the result is the same however the run is
    divided, even if collating them draws random numbers.
    """
    engine.begin_evaluation()
    rows = dataset.plan().rows(0)[:_PROBE_ROWS]
    shards = deal_rows(rows, World(), count=1) if engine.world.replica == 0 else []
    micro_batches = [MicroBatch(slots, dataset.collate(rows[slots], 0), {}) for slots in shards]
    engine.infer(micro_batches)
    counts = engine.world.all_sum(engine.counts(micro_batches))
    totals = counts | engine.world.all_sum(engine.sums(micro_batches))
    loss = sum(totals[name] / (totals[count] or 1) for name, count in task.objective.items())
    return loss if math.isfinite(loss) else 0.0


def weights_are_finite(engine: Engine) -> bool:
    """Tell whether all that is trained is finite, on every rank."""
    finite = all(bool(weight.isfinite().all()) for weight in engine.parameters.values())
    return all(engine.world.all_gather(finite))


@dataclass(frozen=True)
class ToBeat:
    """The figures of a run's start, and the one of them that decides. In a tie, the loss does."""

    figures: Metrics
    metric: str
    higher_is_better: bool

    def judge(self, trained: Metrics, task: Task) -> Flat:
        """Say, for the run's last event, which model is kept and why."""
        sign = -1 if self.higher_is_better else 1
        behind = sign * (float(trained[self.metric]) - float(self.figures[self.metric]))
        is_tie = 0 <= behind <= task.chance_in(self.metric, trained, self.figures)
        wins = float(trained["loss"]) <= float(self.figures["loss"]) if is_tie else behind < 0
        verdict = {"kept": "trained" if wins else "start", "judged_by": self.metric}
        return verdict | {"trained": trained[self.metric]} | ({"is_tie": True} if is_tie else {})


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
        self.summed: tuple[int, Metrics] | None = None
        """The step of the last validation, and those of its metrics that needed no decoding."""

    def validate(self, state: TrainState) -> tuple[Metrics, float]:
        """Return the validation metrics and their score, of which less is better.

        The score is not finite if the loss or the weights are not.
        """
        progress = state.progress
        summed = summed_metrics(self._task, self._engine, self._splits.valid)
        self.summed = progress.step, summed
        metrics = self.evaluate(self._splits.valid, step_name(progress.step), summed, final=False)
        self._task.after_validation(metrics)
        score = self._score(metrics)
        progress.validated_step = progress.step
        best = math.inf if progress.best_score is None else progress.best_score
        progress.bad_validations = 0 if score < best else progress.bad_validations + 1
        if score < best or (score == best and self._task.later_wins_ties):
            progress.best_score = score
            state.best = copy_of(self._engine.changing_weights())
        return metrics, score

    def evaluate(
        self, dataset: Dataset, name: str, summed: Metrics | None = None, *, final: bool
    ) -> Metrics:
        """Take the metrics on a data set. What is decoded is written under that name, if any."""

        def decode() -> Metrics:
            decoded = self._task.decode(dataset, self._engine.lanes, final)
            if decoded.lines and name:
                text = "".join(f"{line}\n" for line in decoded.lines)
                self._run.write_output(f"{name}.txt", text)
            return decoded.metrics

        metrics = summed_metrics(self._task, self._engine, dataset) if summed is None else summed
        if not math.isfinite(float(metrics.get("loss", 0))):
            return metrics
        with self._engine.gathered(), torch.no_grad():
            return metrics | self._engine.world.on_main(decode)

    def calibrated(self) -> tuple["Validator", Flat]:
        """Let a copy of the task choose the settings that depend on the present weights."""
        task = copy(self._task)
        self._engine.begin_evaluation()
        choose = partial(task.calibrate, self._splits.valid, self._engine.lanes)
        with self._engine.gathered(), torch.no_grad():
            chosen = self._engine.world.on_main(choose)
        return Validator(task, self._engine, self._splits, self._settings, self._run), chosen

    def _score(self, metrics: Metrics) -> float:
        if not weights_are_finite(self._engine) or not math.isfinite(float(metrics["loss"])):
            return math.nan
        name = self._settings.metric
        value = float(metrics[name])
        return -value if name in self._task.higher_is_better else value
