"""Saving a run's state in a checkpoint, and going on from one."""

import math
from dataclasses import asdict
from typing import Any

from seqloom.data.dataset import Dataset
from seqloom.errors import InputError, first_few, is_out_of_memory, log
from seqloom.parallel.engine import Engine
from seqloom.runs.checkpoints import Checkpoint, write_checkpoint
from seqloom.runs.folder import RunFolder
from seqloom.runs.weights import Weights, assign, copy_of
from seqloom.settings.schema import AT_INFERENCE, ON_RESUME
from seqloom.settings.trainer import TrainerSettings
from seqloom.training.schedules import ScheduleState
from seqloom.training.state import Progress, TrainState
from seqloom.training.task import Task
from seqloom.training.validation import probe_loss

_PROBE_TOLERANCE = 1e-3
_PROBE_TOLERANCE_IN_16_BITS = 5e-2


class Checkpointer:
    """Writes and reads checkpoints that do not depend on the lanes, ranks or stages of a run.

    Each records the loss on a few validation examples, its *probe*, which a resume must reproduce.
    """

    def __init__(
        self, task: Task, engine: Engine, valid: Dataset, settings: TrainerSettings, run: RunFolder
    ) -> None:
        self._task = task
        self._engine = engine
        self._valid = valid
        self._run = run
        self._settings = settings

    def save(self, state: TrainState, event_bytes: int) -> None:
        """Write a checkpoint. `event_bytes` is how much of the log of events comes before it."""
        world = self._engine.world
        record = {
            "progress": asdict(state.progress),
            "schedule": asdict(state.schedule.state),
            "optimizer": {"updates": state.optimizer.updates},
            "loss_scaler": {
                "scale": state.loss_scaler.scale,
                "clean_updates": state.loss_scaler.clean_updates,
            },
            "precision": self._engine.precision.meaning,
            "probe": self._probe(),
            "settings": self._settings.without_local(self._settings.flat()),
            "event_bytes": event_bytes,
        }
        tensors = {
            "model": world.gather_stages(self._engine.changing_weights()),
            "optimizer": world.gather_stages(state.optimizer.state_by_name()),
            "best": world.gather_stages(state.best),
            "average": world.gather_stages(state.average),
            "accepted": world.gather_stages(state.accepted),
            "carried": state.streams.gather(),
        }
        step = state.progress.step
        keep = self._settings.checkpoint.keep
        world.on_main(lambda: write_checkpoint(self._run, step, record, tensors, keep))

    def changed_since(self, checkpoint: Checkpoint) -> list[str]:
        """List the settings that differ from those that the checkpoint was written with."""
        schema = self._settings.by_key()
        before = self._settings.without_local(checkpoint.record.get("settings", {}))
        now = self._settings.flat()
        return [key for key in before if key in schema and before[key] != now.get(key)]

    def restore(self, checkpoint: Checkpoint, state: TrainState, has_same_data: bool) -> int:
        """Load the weights and the state. Return the `event_bytes` that it was saved with."""
        record = checkpoint.record
        try:
            state.progress = Progress(**record["progress"])
            state.schedule.state = ScheduleState(**record["schedule"])
            state.loss_scaler.scale = record["loss_scaler"]["scale"]
            state.loss_scaler.clean_updates = record["loss_scaler"]["clean_updates"]
            updates = record["optimizer"]["updates"]
            probe = {key: record["probe"][key] for key in ("loss", "mixed_precision")}
            event_bytes = record["event_bytes"]
        except (KeyError, TypeError) as error:
            raise InputError(f"{checkpoint.path / 'state.json'} is damaged: {error}") from error

        schema = self._settings.by_key()
        changes = {key: schema[key].changes for key in self.changed_since(checkpoint)}
        if fixed := [key for key, allowed in changes.items() if ON_RESUME not in allowed]:
            raise InputError(
                f"{self._run.config} has been changed: {first_few(fixed)} must be as in "
                f"{checkpoint.path / 'state.json'}"
            )

        assign(self._engine.changing_weights(), checkpoint.tensors("model"), checkpoint.path)
        state.optimizer.restore(checkpoint.tensors("optimizer"), updates, checkpoint.path)
        state.streams.restore(checkpoint.tensors("carried"), self._engine.weight_of_layer)
        state.best = self._local_copy(checkpoint, "best")
        state.average = self._local_copy(checkpoint, "average")
        state.accepted = self._local_copy(checkpoint, "accepted")
        if state.schedule.has_attempts_left:  # the resume may have raised `schedule.attempts`
            state.progress.given_up = False
        if not changes.pop("train.precision", None):  # the probe's tolerance allows for a change
            self._check_precision(record.get("precision"))
        # Other examples, or other settings of evaluation, give another loss.
        if has_same_data and not any(AT_INFERENCE in allowed for allowed in changes.values()):
            self._check_probe(probe, checkpoint)
        return event_bytes

    def _check_precision(self, before: str | None) -> None:
        now = self._engine.precision.meaning
        if self._settings.train.precision == "auto" and before != now:
            log.warning(
                "train.precision=auto meant %s so far, and means %s here; the run goes on, but "
                "not to the bits that it would have had there",
                before,
                now,
            )

    def _local_copy(self, checkpoint: Checkpoint, part: str) -> Weights:
        """Read this rank's share of another set of the model's weights, if there is that set."""
        if not (stored := checkpoint.tensors(part)):
            return {}
        copy = copy_of(self._engine.changing_weights())
        assign(copy, stored, checkpoint.path / f"{part}.safetensors")
        return copy

    def _probe(self) -> dict[str, Any]:
        """Measure the probe. A checkpoint does without one for which there is no memory."""
        try:
            loss = probe_loss(self._task, self._engine, self._valid)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or self._engine.world.size > 1:
                raise
            loss = None
        return {"loss": loss, "mixed_precision": self._engine.precision.autocast_dtype is not None}

    def _check_probe(self, stored: dict[str, Any], checkpoint: Checkpoint) -> None:
        current = self._probe()
        if stored["loss"] is None or current["loss"] is None:
            return
        in_16_bits = stored["mixed_precision"] or current["mixed_precision"]
        tolerance = _PROBE_TOLERANCE_IN_16_BITS if in_16_bits else _PROBE_TOLERANCE
        if not math.isclose(current["loss"], stored["loss"], rel_tol=tolerance, abs_tol=tolerance):
            raise InputError(
                f"{checkpoint.path} had a loss of {stored['loss']:.6g} on a fixed validation "
                f"batch, which is now {current['loss']:.6g}. The model, its loss, its assets or "
                "settings, or the version of seqloom or PyTorch may have changed"
            )
