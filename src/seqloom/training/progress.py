"""Showing training as it goes: a bar on a terminal, plain lines elsewhere."""

import time
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn

_SECONDS_BETWEEN_LINES = 10


class Display:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        columns = BarColumn(bar_width=16), TaskProgressColumn(), "{task.description}"
        self._bar = Progress(
            *columns,
            console=self._console,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("starting", total=1)
        self._shown = float("-inf")
        self._first: tuple[float, float] | None = None
        self._last: dict[str, Any] = {"tokens": 0, "seconds": 0.0}
        self._figures = ""
        if self._console.is_terminal:
            self._bar.start()

    def event(self, event: dict[str, Any]) -> None:
        if event["event"] != "train":
            figures = "  ".join(f"{k} {v:.5g}" for k, v in event.items() if isinstance(v, float))
            self._console.print(f"{event['event']} at step {event['step']}  {figures}".strip())
            return
        tokens, seconds = (event[key] - self._last[key] for key in ("tokens", "seconds"))
        self._figures = f"loss {event['loss']:.3f}  {tokens / max(seconds, 1e-9):,.0f} tokens/s"
        self._last = event

    def advance(self, step: int, spent: float) -> None:
        now, terminal = time.monotonic(), self._console.is_terminal
        self._first = self._first or (now, spent)
        if now < self._shown + (0.2 if terminal else _SECONDS_BETWEEN_LINES):
            return
        self._shown, line = now, f"step {step}  {self._figures}"
        if spent > self._first[1]:
            left = (now - self._first[0]) * max(1 - spent, 0) / (spent - self._first[1])
            line += f"  {timedelta(seconds=round(min(left, 1e10)))} left"
        if terminal:
            self._bar.update(self._task, completed=spent, description=line, refresh=True)
        else:
            self._console.print(f"{min(spent, 1):4.0%}  {line}")

    def close(self) -> None:
        if self._console.is_terminal:
            self._bar.stop()
