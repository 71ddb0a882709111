"""For the verbs that answer line for line."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from seqloom.data.arrays import Ints
from seqloom.data.text import tidy
from seqloom.errors import InputError, log
from seqloom.tasks.base import Task
from seqloom.tasks.batched import map_batched


def tidied(lines: Iterable[str]) -> list[str]:
    """Lines from a program, made like those from a file."""
    if isinstance(lines, str):
        raise InputError("expected a list of lines, not one string")
    return [tidy(line.rstrip("\r\n")) for line in lines]


def within_limit(
    encoded: list[list[int]], limit: int, first_line: int, name: str = ""
) -> list[list[int]]:
    for number, ids in enumerate(encoded, first_line):
        if len(ids) > limit:
            where = f"{name}, line {number}" if name else f"line {number}"
            log.warning("%s has %d tokens; cut to %d", where, len(ids), limit)
    return [ids[:limit] for ids in encoded]


def log_probabilities(
    task: Task, lengths: Sequence[Any], batch_of: Callable[[Ints], Any]
) -> list[float]:
    """Each example's log-probability, from a model that gives each position's `losses`."""

    def run(items: Ints) -> list[float]:
        batch = batch_of(items)
        return (-np.bincount(batch.layout.rows, task.model.losses(batch).cpu().numpy())).tolist()

    with task.inference() as lanes:
        return map_batched(run, lengths, task.settings.batch.eval_size, lanes)
