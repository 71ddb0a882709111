"""Lanes that have finished early, which take parts of the products of those that have not.

Cores are seldom equally fast, nor their rows equally long. Since dividing a product changes no bit
of it, results do not depend on who was idle when.
"""

from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import ContextVar
from threading import Semaphore


class IdleLanes:
    """Counts the threads of a pool that have nothing to do."""

    def __init__(self, pool: Executor) -> None:
        self._pool = pool
        self._idle = Semaphore(0)

    def add_one(self) -> None:
        self._idle.release()

    def share(self, work: Callable[[int, int], None], most: int) -> None:
        """Call `work(part, parts)` for each of at most that many parts, the first of them here."""
        parts = 1
        while parts < most and self._idle.acquire(blocking=False):
            parts += 1
        futures = [self._pool.submit(work, part, parts) for part in range(1, parts)]
        work(0, parts)
        for future in futures:
            future.result()
            self._idle.release()


idle_lanes: ContextVar[IdleLanes | None] = ContextVar("idle_lanes", default=None)
"""In a lane, those that it may give work to."""
