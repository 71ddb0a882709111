"""Using several cores by giving each its own rows.

Sharing every small operation among threads gains little, and collapses when another program
takes a core, since all of them wait for the slowest. Lanes meet only a few times in an update.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from itertools import count
from typing import Any, Self, TypeVar

import torch

from seqloom.kernels.cpu.products.threads import IdleLanes, idle_lanes
from seqloom.parallel.machine import keep_freed_memory, settle_vector_math, usable_threads

T = TypeVar("T")
R = TypeVar("R")

_MOST_LANES = 4  # each lane holds a copy of the gradients, and all share the interpreter


class Lanes:
    """While this is entered, PyTorch's threads are divided among `count` lanes."""

    def __init__(self, divide: bool, threads: int = 0, most: int = _MOST_LANES) -> None:
        self.threads = threads or usable_threads()
        most = most if divide else 1
        self.count = max(lanes for lanes in range(1, most + 1) if self.threads % lanes == 0)

    def __enter__(self) -> Self:
        keep_freed_memory()
        settle_vector_math()
        self._threads_before = torch.get_num_threads()
        share = self.threads // self.count
        torch.set_num_threads(share)
        if self.count > 1:
            self._pool = ThreadPoolExecutor(self.count, "lane", torch.set_num_threads, (share,))
        return self

    def __exit__(self, *_: object) -> None:
        if self.count > 1:
            self._pool.shutdown(cancel_futures=True)
        torch.set_num_threads(self._threads_before)

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Call the function on each item in a lane, in the caller's gradient mode and context."""
        if self.count == 1:
            return [function(item) for item in items]
        recording = torch.is_grad_enabled()
        idle = IdleLanes(self._pool)
        for _ in range(len(items), self.count):
            idle.add_one()
        waiting = count(len(items) - self.count, -1)  # the items that no lane has begun

        def run(item: T) -> R:
            idle_lanes.set(idle)
            with torch.set_grad_enabled(recording):
                result = function(item)
            if next(waiting) <= 0:
                idle.add_one()
            return result

        if len(items) == 1:  # this thread is as good as a lane, and need not be started or woken
            return [copy_context().run(run, items[0])]
        futures = [self._pool.submit(copy_context().run, run, item) for item in items]
        wait(futures)
        return [future.result() for future in futures]

    def map_batches(self, run: Callable[[Any], Iterable[R]], batches: Sequence[Any]) -> list[R]:
        """Run batches of the numbers from 0 up, and return each number's result in that order."""
        results: dict[int, R] = {}
        for items, found in zip(batches, self.map(run, batches), strict=True):
            results.update(zip(items, found, strict=True))
        return [results[item] for item in range(len(results))]


def one_ahead(batches: Iterator[list[T]]) -> Iterator[list[T]]:
    """Have another thread make each batch while the one before it is in use."""
    context = copy_context()

    def make() -> list[T]:
        return context.run(lambda: next(batches, []))

    with ThreadPoolExecutor(1, "ahead") as pool:
        coming = pool.submit(make)
        while batch := coming.result():
            coming = pool.submit(make)
            yield batch
