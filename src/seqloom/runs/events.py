"""A run's events, one on each line of `metrics.jsonl`."""

import json
import os
from typing import Any

from seqloom.errors import InputError
from seqloom.files import json_line
from seqloom.runs.folder import RunFolder

Event = dict[str, Any]

EVENT_KEYS = ("event", "step", "epoch")
"""What every event has beside its figures."""


def append_event(run: RunFolder, event: Event) -> int:
    """Write the event, and return how many bytes it took."""
    try:
        with run.metrics.open("ab") as file:
            return file.write(json_line(event).encode() + b"\n")
    except OSError as error:
        raise InputError(f"cannot write {run.metrics}: {error.strerror}") from error


def truncate_events(run: RunFolder, size: int) -> int:
    """Keep the whole lines among the first `size` bytes, and return how many bytes those are."""
    run.metrics.touch()
    size = run.metrics.read_bytes().rfind(b"\n", 0, size) + 1
    os.truncate(run.metrics, size)
    return size


def read_events(run: RunFolder) -> list[Event]:
    """Read the events so far. A last line that was cut short is not one."""
    content = run.metrics.read_bytes() if run.metrics.is_file() else b""
    events = []
    for number, line in enumerate(content.split(b"\n")[:-1], 1):
        try:
            event = json.loads(line)
            events.append({"event": event["event"], "step": event["step"], **event})
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{run.metrics}, line {number}: not an event") from error
    return events


def has_ended(run: RunFolder) -> bool:
    """Tell whether the run has written its final model, and has not gone on since."""
    lines = run.metrics.read_bytes().split(b"\n")[:-1] if run.metrics.is_file() else []
    is_last_the_end = bool(lines) and lines[-1].startswith(b'{"event": "end"')
    return is_last_the_end and (run.model / "model.json").is_file()


def last_figures(events: list[Event]) -> dict[str, Event]:
    """For each kind of event, return what the last one measured."""
    return {
        event["event"]: {key: value for key, value in event.items() if key not in EVENT_KEYS}
        for event in events
    }
