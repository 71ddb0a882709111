"""A run's events: in `metrics.jsonl`, on the screen, and for TensorBoard."""

import json
import os
from typing import Any

from seqloom.errors import InputError, optional
from seqloom.files import json_line
from seqloom.training.folder import RunFolder
from seqloom.training.progress import Display

Event = dict[str, Any]


class Recorder:
    """Writes and shows events once it is opened, which only the main rank does."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._display: Display | None = None
        self._board: Any = None
        self.offset = 0
        """The bytes of `metrics.jsonl` that belong to the training so far."""

    def has_ended(self) -> bool:
        return any(event["event"] == "end" for event in read_events(self._run)[-1:])

    def open(self, step: int, tensorboard: bool) -> None:
        """Drops whatever a lost stretch of training wrote after the offset."""
        if tensorboard:
            writers = optional("torch.utils.tensorboard", "tensorboard")
            self._board = writers.SummaryWriter(self._run.tensorboard, purge_step=step + 1)
        path = self._run.metrics
        path.touch()
        self.offset = path.read_bytes().rfind(b"\n", 0, self.offset) + 1
        os.truncate(path, self.offset)
        self._display = Display()

    def write(self, event: Event) -> None:
        if not self._display:
            return
        try:
            with self._run.metrics.open("ab") as file:
                self.offset += file.write(json_line(event).encode() + b"\n")
        except OSError as error:
            raise InputError(f"cannot write {self._run.metrics}: {error.strerror}") from error
        self._display.event(event)
        for key, value in event.items():
            if self._board and isinstance(value, float):
                self._board.add_scalar(f"{event['event']}/{key}", value, event["step"])

    def advance(self, step: int, spent: float) -> None:
        if self._display:
            self._display.advance(step, spent)

    def close(self) -> None:
        for output in filter(None, (self._display, self._board)):
            output.close()


def read_events(run: RunFolder) -> list[Event]:
    """The events so far. A last line that was cut short is not one."""
    *lines, _ = (run.metrics.read_bytes() if run.metrics.is_file() else b"").split(b"\n")
    events = []
    for number, line in enumerate(lines, 1):
        try:
            event = json.loads(line)
            events.append({"event": event["event"], "step": event["step"], **event})
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{run.metrics}, line {number}: not an event") from error
    return events


def last_figures(events: list[Event]) -> dict[str, Event]:
    """For each kind of event, what the last one measured."""
    return {
        event["event"]: {k: v for k, v in event.items() if k not in ("event", "step", "epoch")}
        for event in events
    }
