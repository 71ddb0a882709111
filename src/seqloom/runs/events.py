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

_LOG_BYTES = 1 << 30
_TAIL_BYTES = 1 << 16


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
    size = _read_log(run).rfind(b"\n", 0, size) + 1
    os.truncate(run.metrics, size)
    return size


def read_events(run: RunFolder) -> list[Event]:
    """Read the events so far. A last line that was cut short is not one."""
    events = []
    for number, line in enumerate(_read_log(run).split(b"\n")[:-1], 1):
        try:
            event = json.loads(line)
            events.append({"event": event["event"], "step": event["step"], **event})
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{run.metrics}, line {number}: not an event") from error
    return events


def has_ended(run: RunFolder) -> bool:
    """Tell whether the run has written its final model, and has not gone on since."""
    if not run.metrics.is_file() or not (run.model / "model.json").is_file():
        return False
    with run.metrics.open("rb") as file:
        file.seek(max(run.metrics.stat().st_size - _TAIL_BYTES, 0))
        lines = file.read().split(b"\n")[:-1]
    return bool(lines) and lines[-1].startswith(b'{"event": "end"')


def has_final_model(run: RunFolder) -> bool:
    """Tell whether the run's model is newer than its checkpoints. The events may be deleted."""
    return has_ended(run) or ((run.model / "model.json").is_file() and not run.metrics.exists())


def last_figures(events: list[Event]) -> dict[str, Event]:
    """For each kind of event, return what the last one measured."""
    return {
        event["event"]: {key: value for key, value in event.items() if key not in EVENT_KEYS}
        for event in events
    }


def _read_log(run: RunFolder) -> bytes:
    if not run.metrics.is_file():
        return b""
    if run.metrics.stat().st_size > _LOG_BYTES:
        raise InputError(f"{run.metrics} is larger than 1 GiB; move it away to go on without it")
    return run.metrics.read_bytes()
