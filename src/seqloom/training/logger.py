"""Reporting a run's events: to `metrics.jsonl`, on the screen, and for TensorBoard."""

from collections.abc import Mapping
from typing import Any

from seqloom.errors import import_extra
from seqloom.runs.events import append_event, truncate_events
from seqloom.runs.folder import TENSORBOARD_SUFFIX, RunFolder
from seqloom.training.display import Display
from seqloom.training.progress import Progress


class Logger:
    """Writes and shows events once it is opened, which only the main rank does."""

    def __init__(self, run: RunFolder, tensorboard: bool) -> None:
        self._run = run
        self._writers = (
            import_extra("torch.utils.tensorboard", "tensorboard") if tensorboard else None
        )
        self.display: Display | None = None
        self._tensorboard: Any = None
        self.event_bytes = 0
        """How much of `metrics.jsonl` belongs to the training so far."""

    def open(self, step: int) -> None:
        """Go on from that step, dropping whatever a lost stretch of training wrote after it."""
        if self._writers:
            self._tensorboard = self._writers.SummaryWriter(
                self._run.tensorboard, purge_step=step + 1, filename_suffix=TENSORBOARD_SUFFIX
            )
        self.event_bytes = truncate_events(self._run, self.event_bytes)
        self.display = Display()

    def log(self, kind: str, progress: Progress, figures: Mapping[str, Any] | None = None) -> None:
        if not self.display:
            return
        epoch = progress.counted_epochs + (1 if progress.batch else 0)
        event = {"event": kind, "step": progress.step, **(figures or {}), "epoch": epoch}
        self.event_bytes += append_event(self._run, event)
        self.display.show_event(event)
        if self._tensorboard:
            for name, value in event.items():
                if isinstance(value, float):
                    self._tensorboard.add_scalar(f"{kind}/{name}", value, progress.step)

    def announce(self, activity: str) -> None:
        if self.display:
            self.display.announce(activity)

    def close(self) -> None:
        if self.display:
            self.display.close()
        if self._tensorboard:
            self._tensorboard.close()
