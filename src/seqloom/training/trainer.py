"""The training loop: update after update, with validations and checkpoints when due."""

import math
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from seqloom.data.dataset import Splits
from seqloom.data.layout import Rows
from seqloom.data.plans import LENGTH
from seqloom.errors import InputError, Interrupted, is_out_of_memory, log
from seqloom.files import replacing_folder, write_listing
from seqloom.kernels.numba_internals import seconds_compiling
from seqloom.parallel.engine import Engine
from seqloom.parallel.machine import return_freed_memory
from seqloom.parallel.micro_batches import MicroBatch, StreamState
from seqloom.runs.checkpoints import Checkpoint, forget_after, write_snapshot
from seqloom.runs.events import has_ended
from seqloom.runs.folder import RunFolder
from seqloom.runs.weights import assign, copy_of, read_weights
from seqloom.settings.schema import Flat
from seqloom.settings.trainer import TrainerSettings
from seqloom.terminal import noting_signals
from seqloom.training.averaging import final_weights, update_running_average
from seqloom.training.checkpointer import Checkpointer
from seqloom.training.logger import Logger
from seqloom.training.schedules import SCHEDULES, Verdict
from seqloom.training.state import TrainState
from seqloom.training.step import TrainStep
from seqloom.training.task import Metrics, Task
from seqloom.training.validation import ToBeat, Validator, weights_are_finite

_AVERAGING_KEYS = {
    "train.steps",
    "train.epochs",
    "train.minutes",
    "train.average_epochs",
    "train.final",
}

SaveModel = Callable[[Path, Flat], None]
"""Fills an empty folder with the model, which has the given settings in place of the run's."""


class Trainer:
    """Trains a task into a run folder. Every rank runs it, and they stay in step.

    `how_to_resume` says, for messages, how the user goes on with some settings changed.
    """

    def __init__(
        self,
        task: Task,
        splits: Splits,
        engine: Engine,
        settings: TrainerSettings,
        run: RunFolder,
        how_to_resume: Callable[[Flat], str] = str,
    ) -> None:
        self.task = task
        self.splits = splits
        self.engine = engine
        self.world = engine.world
        self.settings = settings
        self.run = run
        self.how_to_resume = how_to_resume

        self.train_step = TrainStep(task, engine, settings)
        self.validator = Validator(task, engine, splits, settings.train, run)
        self.checkpointer = Checkpointer(task, engine, splits.valid, settings, run)
        self.logger = Logger(run, settings.train.tensorboard)
        self.state = TrainState(
            optimizer=self.train_step.optimizer,
            loss_scaler=self.train_step.loss_scaler,
            schedule=SCHEDULES[settings.schedule.name](settings.schedule, settings.optimizer.lr),
            streams=StreamState(self.world),
        )
        if self.state.schedule.reverts:
            self.state.accepted = copy_of(engine.changing_weights())
        self._saved_step = 0
        self._latest: Sequence[MicroBatch] = ()
        self._begin_epoch()

    def restore(self, checkpoint: Checkpoint, has_same_data: bool = True) -> None:
        self.logger.event_bytes = self.checkpointer.restore(checkpoint, self.state, has_same_data)
        progress = self.state.progress
        self._saved_step = progress.step
        self._begin_epoch()
        progress.batch = min(progress.batch, self._plan.count)  # other examples may make fewer
        if _AVERAGING_KEYS.intersection(self.checkpointer.changed_since(checkpoint)):
            self._fit_average_to_budget()

    def why_finished(self) -> str:
        """If the run has its final model and no update is due, say why; otherwise say nothing."""
        return self._reason_to_end() if self.world.on_main(lambda: has_ended(self.run)) else ""

    def score_start(self) -> Metrics:
        """Score the weights that training will begin with, just as the final ones will be."""
        log.info("scoring the start")
        validator, _ = self.validator.calibrated()
        return validator.evaluate(self.splits.valid, "", final=True)

    def fit(
        self, save_model: SaveModel, keep_first_update: bool = False, to_beat: ToBeat | None = None
    ) -> None:
        """Train to the end of the budget, then save and score the final model.

        With `keep_first_update` a checkpoint follows that update, for a model whose initial weights
        cannot be drawn again.
        """
        progress = self.state.progress
        with closing(self.logger):
            self.world.on_main(lambda: self._open_run(to_beat))
            with noting_signals() as signals:
                started = _budget_clock() - progress.elapsed
                self._validate_if_due()  # the last checkpoint may have come just before one
                while True:
                    progress.elapsed, signal = self._agree_on(_budget_clock() - started, signals)
                    if signal or self._reason_to_end():
                        break
                    with self._saving_if_out_of_memory(self._advise_on_update):
                        loss_is_finite = self.update()
                    self._validate_if_due(loss_is_finite)
                    is_first = keep_first_update and progress.step == 1
                    if is_first or progress.step % self.settings.checkpoint.every == 0:
                        self._checkpoint()
                    self._show_progress(_budget_clock() - started)
                self._checkpoint()
            if signal:
                remedy = self.how_to_resume({})
                log.warning("stopped at step %d; go on with: %s", progress.step, remedy)
                raise Interrupted(signal)
            with self._saving_if_out_of_memory(self._advise_on_validation):
                self._finish(save_model, to_beat)

    def update(self) -> bool:
        """Train on the next batch. Return False if its loss was logged and is not finite."""
        started = time.perf_counter()
        state = self.state
        progress = state.progress
        if not self.task.model.training:
            self.task.model.train()

        rows = self._plan.rows(progress.batch)
        micro_batches = self.engine.split(self.splits.train, rows, progress.epoch, state.streams)
        spent_before, spent_after = self._budget_spent()
        lr = state.schedule.rate(progress.step + 1, spent_before, spent_after)
        result = self.train_step(micro_batches, progress.step, lr, self._plan.window_tokens)

        if self._plan.window:
            state.streams.advance(micro_batches, len(rows))
        self._latest = micro_batches
        progress.step += 1
        progress.batch += 1
        progress.tokens += int(result.counts["tokens"])
        if self._is_averaging(spent_before, spent_after):
            update_running_average(state, self.engine.changing_weights())

        is_due = progress.step % self.settings.train.log_every == 0
        is_logged = is_due or progress.step == 1 or spent_after >= 1
        sums = self.world.all_sum(self.engine.sums(micro_batches)) if is_logged else {}
        progress.seconds += time.perf_counter() - started
        if is_logged:
            figures = self.task.metrics(result.counts | sums)
            figures |= {"tokens": progress.tokens, "seconds": progress.seconds}
            figures |= {"lr": lr, "grad_norm": float(result.grad_norm), **self._epoch_figures}
            self.logger.log("train", progress, figures)
        return all(map(math.isfinite, sums.values()))

    def _show_progress(self, elapsed: float) -> None:
        if not self.logger.display or not self.logger.display.is_due():
            return
        minutes = self.settings.train.minutes
        spent = elapsed / 60 / minutes if minutes else self._budget_spent()[0]
        left = 60 * minutes - elapsed if minutes else None
        # This is over the main rank's share of the batch, so that no rank waits for the display.
        sums = self.engine.sums(self._latest)
        loss = self.task.metrics(self.engine.counts(self._latest) | sums)["loss"] if sums else None
        self.logger.display.advance(self.state.progress, spent, left, loss)

    @contextmanager
    def _saving_if_out_of_memory(self, advise: Callable[[], str]) -> Iterator[None]:
        """If memory runs out, save what can be saved, and raise what `advise` then says."""
        updates_before = self.state.optimizer.updates
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # this frees the activations
            weights_are_untouched = self.state.optimizer.updates == updates_before
            if weights_are_untouched and self.world.size == 1:
                self._checkpoint()
            raise InputError(advise()) from error

    def _advise_on_update(self) -> str:
        progress = self.state.progress
        rows = self._plan.rows(min(progress.batch, self._plan.count - 1))
        problem = f"out of memory in update {progress.step + 1}"
        if not self.engine.can_split_further(self.splits.train, rows):
            return f"{problem}, {_indivisible(rows)}"
        remedy = self.how_to_resume({"train.accumulate": 2 * self.settings.train.accumulate})
        return f"{problem}; go on in smaller parts with: {remedy}"

    def _advise_on_validation(self) -> str:
        valid = self.splits.valid
        problem = f"out of memory in the evaluation at step {self.state.progress.step}"
        size = min(valid.batch.eval_size, len(valid.lengths(0)))
        if size == 1:
            return f"{problem}, {_indivisible(valid.plan().rows(0))}"
        remedy = self.how_to_resume({"batch.eval_size": max(size // 4, 1)})
        return f"{problem}; go on in smaller batches with: {remedy}"

    def _validate_if_due(self, loss_is_finite: bool = True) -> None:
        progress = self.state.progress
        train = self.settings.train
        epoch_ends = progress.batch == self._plan.count
        epochs_are_up = epoch_ends and (progress.epoch + 1) % train.validate_epochs == 0
        updates_are_up = 0 < train.validate_every <= progress.step - progress.validated_step
        is_accepted = True
        if epochs_are_up or updates_are_up or not loss_is_finite:
            with self._saving_if_out_of_memory(self._advise_on_validation):
                is_accepted = self._accept_or_revert()
        if epoch_ends:
            if is_accepted:
                self.state.schedule.end_epoch(progress.counted_epochs + 1, self._budget_spent()[0])
            else:
                progress.reverted_epochs += 1
            progress.epoch += 1
            progress.batch = 0
            self._begin_epoch()

    def _accept_or_revert(self) -> bool:
        """Validate, and do as the schedule says. Return False if the weights were reverted."""
        state = self.state
        score = self._validate()
        if not math.isfinite(score) and not state.schedule.reverts:
            raise self._diverged()
        verdict = state.schedule.judge(score)
        if verdict is not Verdict.KEEP:
            assign(self.engine.changing_weights(), state.accepted)
            state.optimizer.reset()
            state.streams.state.clear()
            state.progress.averaged_updates = 0
            state.progress.given_up = verdict is Verdict.STOP
            self.logger.log("revert", state.progress)
            return False
        if state.schedule.reverts:
            state.accepted = copy_of(self.engine.changing_weights())
        if keep := self.settings.checkpoint.snapshots:
            weights = self.world.gather_stages(self.engine.changing_weights())
            self.world.on_main(lambda: write_snapshot(self.run, state.progress.step, weights, keep))
        return True

    def _validate(self) -> float:
        self.logger.announce("validating")
        metrics, score = self.validator.validate(self.state)
        self.logger.log("valid", self.state.progress, metrics)
        return score

    def _checkpoint(self) -> None:
        """Save the state, unless it is saved already. Weights that are not finite never are."""
        step = self.state.progress.step
        if step == self._saved_step:
            return
        if not weights_are_finite(self.engine):
            if not self.state.schedule.reverts:
                raise self._diverged()
            self._accept_or_revert()
        self.checkpointer.save(self.state, self.logger.event_bytes)
        self._saved_step = step

    def _finish(self, save_model: SaveModel, to_beat: ToBeat | None) -> None:
        """Save and score the final model.

        This follows the last checkpoint, so it leaves no trace if the run is extended.
        """
        state = self.state
        progress = state.progress
        valid = self.splits.valid
        is_sound = progress.validated_step == progress.step or math.isfinite(self._validate())
        if not (state.best if self.settings.train.final == "best" else is_sound):
            raise self._diverged()
        weights = self.engine.changing_weights()
        assign(weights, final_weights(state, weights, self.settings, self.run))
        self.logger.announce("saving and scoring the final model")
        validator, chosen = self.validator.calibrated()
        summed = None if chosen else self._summed_for_final_weights()
        figures = validator.evaluate(valid, "valid", summed, final=True) if to_beat else {}
        verdict: Flat = {}
        if to_beat:
            verdict = to_beat.judge(figures, self.task)
            if verdict["kept"] == "start":
                assign(weights, read_weights(self.run.start))
                validator, chosen = self.validator.calibrated()
                figures, summed = {}, None

        def save() -> None:
            return_freed_memory()  # frozen weights are now read in whole
            with replacing_folder(self.run.model, self.run.model_files()) as folder:
                save_model(folder, chosen)
                write_listing(folder)

        with self.engine.gathered():
            self.world.on_main(save)
        evaluate = validator.evaluate
        self.logger.log("final", progress, figures or evaluate(valid, "valid", summed, final=True))
        if self.splits.test:
            self.logger.log("test", progress, evaluate(self.splits.test, "test", final=True))
        summary = {"minutes": progress.elapsed / 60, "precision": self.engine.precision.meaning}
        baselines = self.task.baselines(self.splits.train, valid)
        self.logger.log("end", progress, summary | chosen | baselines | verdict)

    def _summed_for_final_weights(self) -> Metrics | None:
        """The last validation need not be repeated, if it was of the very weights that are kept."""
        progress = self.state.progress
        step, summed = self.validator.summed or (None, None)
        is_same = self.settings.train.final in ("best", "last") and not progress.bad_validations
        return summed if is_same and step == progress.step else None

    def _open_run(self, to_beat: ToBeat | None) -> None:
        progress = self.state.progress
        forget_after(self.run, progress.step)
        log.info("training %s", self.engine.precision.description)
        self.logger.open(progress.step)
        if progress.step:
            self.logger.log("resume", progress)
        elif to_beat:
            self.logger.log("start", progress, to_beat.figures)

    def _begin_epoch(self) -> None:
        self._plan = self.splits.train.plan(self.state.progress.epoch)
        self._epoch_figures = self.task.begin_epoch(self.state.progress.counted_epochs)

    def _agree_on(self, elapsed: float, signals: list[int]) -> tuple[float, int]:
        """Return the main rank's clock, and a signal that any rank has received or else 0."""
        reports = self.world.all_gather((elapsed, max(signals, default=0)))
        return reports[0][0], max(signal for _, signal in reports)

    def _is_averaging(self, spent_before: float, spent_after: float) -> bool:
        """Tell whether the update that spent that much of the budget joins the running average."""
        train = self.settings.train
        if train.final != "running-average":
            return False
        updates_left = round((1 - spent_after) / (spent_after - spent_before))
        has_begun = self.state.progress.averaged_updates > 0
        return has_begun or updates_left < train.average_epochs * self._plan.count

    def _fit_average_to_budget(self) -> None:
        """Start the running average again if it holds updates that are no longer among the last."""
        progress = self.state.progress
        train = self.settings.train
        spent_before, spent_after = self._budget_spent()
        updates_left = max(round((1 - spent_before) / (spent_after - spent_before)), 0)
        wanted = math.ceil(train.average_epochs * self._plan.count)
        if train.final != "running-average" or progress.averaged_updates + updates_left > wanted:
            progress.averaged_updates = 0
            self.state.average = {}
        covered = progress.averaged_updates + updates_left
        if train.final == "running-average" and covered < min(wanted, progress.step + updates_left):
            log.warning(
                "the running average will cover the last %d updates, and not the %d of "
                "train.average_epochs, since the earlier ones were not kept apart",
                covered,
                wanted,
            )

    def _budget_spent(self) -> tuple[float, float]:
        return self.state.progress.budget_spent(self.settings.train, self._plan.count)

    def _reason_to_end(self) -> str:
        return self.state.progress.reason_to_end(self.settings.train, self._plan.count)

    def _diverged(self) -> InputError:
        remedy = self.how_to_resume({"optimizer.lr": self.settings.optimizer.lr / 4})
        return InputError(
            f"the loss is not finite at step {self.state.progress.step}, and those weights were "
            f"not saved; go on from the last checkpoint at a lower rate with: {remedy}"
        )


def _budget_clock() -> float:
    """Read a clock that stands still while kernels are compiled."""
    return time.monotonic() - seconds_compiling()


def _indivisible(rows: Rows) -> str:
    return (
        f"where the batch cannot be split further and an example has {rows[:, LENGTH].max():,} "
        "tokens; it needs shorter examples, a smaller model, or a machine with more memory"
    )
