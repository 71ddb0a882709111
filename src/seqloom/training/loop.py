"""The one training loop."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch

from seqloom.data.dataset import Dataset
from seqloom.data.plans import Plan, evaluation_plan
from seqloom.errors import InputError, Interrupted, log
from seqloom.files import replacing_folder, write_text
from seqloom.training.checkpoints import Checkpoint, forget_after, write_checkpoint, write_snapshot
from seqloom.training.engine import Engine
from seqloom.training.folder import RunFolder, step_name
from seqloom.training.job import Job, Metrics, Splits
from seqloom.training.journal import Recorder
from seqloom.training.machine import is_out_of_memory
from seqloom.training.schedules import Verdict
from seqloom.training.settings import TrainerSettings
from seqloom.training.signals import noting_signals
from seqloom.training.state import TrainingState
from seqloom.training.tallies import numbers
from seqloom.training.weights import assign, copy_of, fold_in


class Trainer:
    """Every rank runs this in step. What they must agree on is shared through the world."""

    def __init__(
        self, job: Job, splits: Splits, engine: Engine, settings: TrainerSettings, run: RunFolder
    ) -> None:
        self.job, self.splits, self.engine, self.run = job, splits, engine, run
        self.settings, self.train, self.world = settings, settings.train, engine.world
        self.state = TrainingState(engine, settings, splits.valid)
        self.recorder = Recorder(run)
        self._saved_step = 0
        self._begin_epoch()

    def restore(self, checkpoint: Checkpoint) -> None:
        self.state.restore(checkpoint)
        self.recorder.offset = checkpoint.record["journal"]
        self._saved_step = self.state.position.step
        self._begin_epoch()
        ended = self.world.on_main(self.recorder.has_ended)
        if ended and self.run.model.is_dir() and (reason := self._reason_to_end()):
            raise InputError(f"{self.run.path} is finished: {reason}")

    def fit(self, announce: Callable[[], None] = lambda: None) -> None:
        """Train, then write and score the final model. `announce` runs once nothing can refuse."""
        at = self.state.position

        def begin() -> None:
            announce()
            forget_after(self.run, at.step)
            self.recorder.open(at.step, self.train.tensorboard)

        with closing(self.recorder):
            self.world.on_main(begin)
            if at.step:
                self._log("resume", {})
            with noting_signals() as signals:
                started = time.monotonic() - at.elapsed
                while True:
                    own = time.monotonic() - started, max(signals, default=0)
                    reports = self.world.share(own)
                    at.elapsed, signal = reports[0][0], max(signal for _, signal in reports)
                    if signal or self._reason_to_end():
                        break
                    self._advance()
                self._checkpoint()
            if signal:
                log.warning(
                    "stopped at step %d; go on with: seqloom resume %s", at.step, self.run.path
                )
                raise Interrupted(signal)
            self._finish()

    def _advance(self) -> None:
        """One update, and whatever is due after it."""
        at, every = self.state.position, self.train.validate_every
        try:
            finite = self.update()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            remedy = f"seqloom resume {self.run.path} train.accumulate={2 * self.train.accumulate}"
            raise InputError(
                f"out of memory in update {at.step + 1}; go on in smaller parts with: {remedy}"
            ) from error
        epoch_ends = at.batch == self._plan.count
        if epoch_ends or not finite or (every and at.step - at.validated >= every):
            kept = self._review()
            if epoch_ends:
                if kept:
                    self.state.schedule.end_epoch(at.counted_epochs + 1, self._spent()[0])
                at.epoch, at.batch = at.epoch + 1, 0
                at.reverted_epochs += not kept
                self._begin_epoch()
        if at.step % self.settings.checkpoint.every == 0:
            self._checkpoint()
        self.recorder.advance(at.step, self._spent()[0])

    def update(self) -> bool:
        """Train on the next batch. False if its loss was looked at and is not finite."""
        begun, state, engine = time.perf_counter(), self.state, self.engine
        at, model = state.position, engine.model
        if not model.training:
            model.train()
        rows = self._plan.rows(at.batch)
        parts = engine.split(self.splits.train, rows, at.epoch, state.carried)
        counts = self.world.total(engine.counts(parts))
        nominal = len(rows) * self._plan.window or counts["tokens"]
        divisor = max((counts | {"window": nominal})[self.train.divisor], 1)
        divisors, scale = counts | {"tokens": divisor}, state.optimizer.loss_scale
        factors = {name: scale / max(divisors[count], 1) for name, count in model.terms.items()}
        before, after = self._spent()
        lr = state.schedule.rate(at.step + 1, before, after)
        try:
            gradients = engine.gradients(parts, factors, (self.train.seed, at.step))
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error) and self.world.size == 1:
                error.__traceback__ = None  # frees the activations
                self._checkpoint()
            raise
        norm = state.optimizer.step(gradients, lr, divisor, counts["tokens"] / nominal)
        model.constrain()
        state.carried.keep(parts, self._plan, len(rows))
        at.step, at.batch, at.tokens = at.step + 1, at.batch + 1, at.tokens + int(counts["tokens"])
        if self.train.final == "running-average":
            updates_left = round((1 - after) / (after - before))
            if at.averaged or updates_left < self.train.average_epochs * self._plan.count:
                at.averaged += 1
                fold_in(state.average, engine.weights, at.averaged)

        logged = at.step == 1 or at.step % self.train.log_every == 0 or after >= 1
        sums = self.world.total(numbers(part.sums for part in parts)) if logged else {}
        at.seconds += time.perf_counter() - begun
        if logged:
            own = {"tokens": at.tokens, "seconds": at.seconds, "lr": lr, "grad_norm": float(norm)}
            self._log("train", self.job.metrics(counts | sums) | own | self._epoch_facts)
        return all(map(math.isfinite, sums.values()))

    def _review(self) -> bool:
        """Validate, and do as the schedule says. False if the weights were reverted."""
        state, keep = self.state, self.settings.checkpoint.snapshots
        cost = self._validate()
        if not math.isfinite(cost) and not state.schedule.reverts:
            raise self._diverged()
        verdict = state.schedule.judge(cost)
        if verdict is not Verdict.KEEP:
            state.revert()
            state.position.given_up = verdict is Verdict.STOP
            self._log("revert", {})
            return False
        if state.schedule.reverts:
            state.accepted = copy_of(self.engine.weights)
        if keep:
            whole = self.world.whole(self.engine.weights)
            self.world.on_main(lambda: write_snapshot(self.run, state.position.step, whole, keep))
        return True

    def _validate(self) -> float:
        at, train = self.state.position, self.splits.train
        metrics = self._assess(self.splits.valid, step_name(at.step), final=False)
        if self.train.evaluate_train:
            sums = self.engine.evaluate(train, evaluation_plan(train.lengths(0), train.batch))
            metrics |= {f"train_{name}": value for name, value in self.job.metrics(sums).items()}
        self._log("valid", metrics)
        cost = self.job.cost(metrics) if self.state.is_finite() else math.nan
        at.validated, at.stale = at.step, at.stale + 1
        if cost < (math.inf if at.best is None else at.best):
            at.best, at.stale, self.state.best = cost, 0, copy_of(self.engine.weights)
        return cost

    def _assess(self, dataset: Dataset, name: str, final: bool) -> Metrics:
        def decode() -> Metrics:
            metrics, lines = self.job.decode_all(dataset, self.engine.lanes, final)
            if lines:
                write_text(self.run.outputs / f"{name}.txt", "".join(f"{line}\n" for line in lines))
            return metrics

        metrics = self.job.metrics(self.engine.evaluate(dataset))
        if not math.isfinite(float(metrics["loss"])):
            return metrics
        with self.engine.assembled(), torch.no_grad():
            return metrics | self.world.on_main(decode)

    def _checkpoint(self) -> None:
        step = self.state.position.step
        if step == self._saved_step:
            return
        if not self.state.is_finite():
            if not self.state.schedule.reverts:
                raise self._diverged()
            self._review()
        record, tensors = self.state.saved()
        record["journal"] = self.recorder.offset
        keep = self.settings.checkpoint.keep
        self.world.on_main(lambda: write_checkpoint(self.run, step, record, tensors, keep))
        self._saved_step = step

    def _finish(self) -> None:
        """This follows the last checkpoint, so it leaves no trace if the run is extended."""
        state, final = self.state, self.train.final
        unseen = state.position.validated < state.position.step
        sound = not unseen or math.isfinite(self._validate())
        if not (state.best if final == "best" else sound):
            raise self._diverged()
        assign(self.engine.weights, state.final_weights(self.run))

        def save() -> None:
            with replacing_folder(self.run.model) as folder:
                self.job.save(folder)

        with self.engine.assembled():
            self.world.on_main(save)
        self._log("final", self._assess(self.splits.valid, "valid", final=True))
        if self.splits.test:
            self._log("test", self._assess(self.splits.test, "test", final=True))
        self._log("end", {"minutes": state.position.elapsed / 60})

    def _begin_epoch(self) -> None:
        at = self.state.position
        self._plan: Plan = self.splits.train.plan(at.epoch)
        self._epoch_facts = self.engine.model.begin_epoch(at.counted_epochs)

    def _log(self, kind: str, figures: dict[str, Any]) -> None:
        at = self.state.position
        epoch = at.counted_epochs + (at.batch > 0)
        self.recorder.write({"event": kind, "step": at.step, **figures, "epoch": epoch})

    def _spent(self) -> tuple[float, float]:
        return self.state.position.spent(self.train, self._plan.count)

    def _reason_to_end(self) -> str:
        return self.state.position.reason_to_end(self.train, self._plan.count)

    def _diverged(self) -> InputError:
        remedy = f"seqloom resume {self.run.path} optimizer.lr={self.settings.optimizer.lr / 4:g}"
        return InputError(
            f"the loss is not finite at step {self.state.position.step}, and those weights were "
            f"not saved; go on from the last checkpoint at a lower rate with: {remedy}"
        )
