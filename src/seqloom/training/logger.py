"""Reporting a run's events: to `metrics.jsonl`, to TensorBoard, and on the screen."""

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import rich.progress
from rich.progress import BarColumn, TaskProgressColumn, TextColumn

from seqloom.errors import import_extra
from seqloom.runs.events import Event, append_event, truncate_events
from seqloom.runs.folder import TENSORBOARD_SUFFIX, RunFolder
from seqloom.terminal import progress_console
from seqloom.training.state import Progress

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_REDRAWS = 0.2
_SECONDS_FOR_A_SPEED = 2


class Display:
    """Writes to standard error."""

    def __init__(self) -> None:
        self._console = progress_console()
        self._is_terminal = self._console.is_terminal
        self._bar = rich.progress.Progress(
            BarColumn(bar_width=16),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("starting, and compiling any new kernels", total=1)
        self._shown_at = float("-inf")
        self._start: tuple[float, float] | None = None
        """The time, and the share of the budget that was gone, after the first update here."""
        self._logged_loss: float | None = None
        self._speed = ""
        self._timed = 0, 0.0
        """The run's tokens and seconds when the speed was last taken."""
        if self._is_terminal:
            self._bar.start()

    def show_event(self, event: Event) -> None:
        """Print the event. One of training only changes the loss that `advance` shows."""
        if event["event"] == "train":
            self._logged_loss = event.get("loss")
            return
        figures = [f"{name} {x:.5g}" for name, x in event.items() if isinstance(x, float)]
        self._console.print("  ".join([f"{event['event']} at step {event['step']}", *figures]))

    def announce(self, activity: str) -> None:
        """On a terminal, say what holds the bar up."""
        if self._is_terminal:
            self._bar.update(self._task, description=activity, refresh=True)
            self._shown_at = float("-inf")

    def is_due(self) -> bool:
        pause = _SECONDS_BETWEEN_REDRAWS if self._is_terminal else _SECONDS_BETWEEN_LINES
        return time.monotonic() >= self._shown_at + pause

    def advance(
        self, progress: Progress, spent: float, left: float | None, loss: float | str | None
    ) -> None:
        """Show the share of the budget that is gone.

        Without the seconds that are `left`, they are judged by the pace so far. Without the latest
        `loss`, the last one that was logged is shown.
        """
        self._shown_at = now = time.monotonic()
        self._start = started_at, spent_at_start = self._start or (now, spent)
        if left is None and spent > spent_at_start:
            left = (now - started_at) * (1 - spent) / (spent - spent_at_start)
        tokens, seconds = progress.tokens - self._timed[0], progress.seconds - self._timed[1]
        if seconds >= _SECONDS_FOR_A_SPEED or not self._speed:
            self._speed = f"{tokens / max(seconds, 1e-9):,.0f} tokens/s"
            self._timed = progress.tokens, progress.seconds
        loss = self._logged_loss if loss is None else loss
        line = f"step {progress.step}"
        if loss is not None:
            line += f"  loss {loss:.3f}  {self._speed}"
        if left is not None:
            line += f"  {timedelta(seconds=round(min(max(left, 0), 1e10)))} left"
        if self._is_terminal:
            self._bar.update(self._task, completed=spent, description=line, refresh=True)
        else:
            self._console.print(f"{min(spent, 1):4.0%}  {line}")

    def close(self) -> None:
        if self._is_terminal:
            self._bar.stop()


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
