"""`metrics.jsonl`, and the same figures for TensorBoard."""

import json
import math
import os
from typing import Any

from seqloom.errors import InputError, optional
from seqloom.training.folder import RunFolder

Event = dict[str, Any]


class Journal:
    """Opens at a byte offset, dropping whatever a lost stretch of training wrote after it."""

    def __init__(self, run: RunFolder, offset: int, step: int, tensorboard: bool) -> None:
        self._path, self._board = run.metrics, None
        if tensorboard:
            writers = optional("torch.utils.tensorboard", "tensorboard")
            self._board = writers.SummaryWriter(run.tensorboard, purge_step=step + 1)
        self._path.touch()
        self.offset = self._path.read_bytes().rfind(b"\n", 0, offset) + 1
        os.truncate(self._path, self.offset)

    def write(self, event: Event) -> None:
        numbers = {key: value for key, value in event.items() if isinstance(value, float)}
        broken = {key: None for key, value in numbers.items() if not math.isfinite(value)}
        try:
            with self._path.open("ab") as file:
                self.offset += file.write(json.dumps(event | broken).encode() + b"\n")
        except OSError as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}") from error
        for key, value in numbers.items() if self._board else ():
            self._board.add_scalar(f"{event['event']}/{key}", value, event["step"])

    def close(self) -> None:
        if self._board:
            self._board.close()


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
