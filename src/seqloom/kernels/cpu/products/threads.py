"""Dividing a product among PyTorch's own threads or idle lanes, which changes no bit of it."""

import ctypes
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import ContextVar
from threading import Semaphore
from typing import Any

import numpy as np
import torch

from seqloom.kernels.cpu.products.blocks import Packed, by_matrix, by_packed, rows_of
from seqloom.kernels.cpu.products.forking import fork
from seqloom.kernels.cpu.products.instructions import PANEL_WIDTH, Precision
from seqloom.kernels.cpu.products.tiles import micro_kernel
from seqloom.kernels.numba_internals import jit
from seqloom.kernels.torch_internals import parallel_for

_SMALLEST_SHARE = 2**22  # the multiplications that are worth one of PyTorch's threads
_SMALLEST_FOR_LANE = 2**25  # those spin while they wait, and an idle lane has to be woken
_ROWS_FOR_NOTHING = 8  # so many are multiplied in the time that the weights take to arrive
_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_PARALLEL_FOR = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3, _CALLBACK, ctypes.c_void_p)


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


def multiply(
    out: Any, addend: Any, x: Any, columns: Any, precision: Precision, rectify: bool = False
) -> None:
    """Compute `by_matrix`, with each thread taking some of the rows or of the columns."""
    addend = _or_zeros(addend, out)
    options = int(precision), micro_kernel(precision).address, rectify

    def some_rows(some: slice) -> None:
        by_matrix(out[some], rows_of(addend, some), x[some], columns, *options)

    def some_columns(some: slice) -> None:
        by_matrix(out[:, some], addend[:, some], x, columns[some], *options)

    cost = out.size * x.shape[-1]
    if len(x) > len(columns):
        in_parts(some_rows, len(x), 1, cost)
    else:
        in_parts(some_columns, len(columns), PANEL_WIDTH, cost)


def multiply_by_packed(out: Any, addend: Any, x: Any, weight: Packed, rectify: bool) -> None:
    """Compute `by_packed`, with each thread taking some of the panels."""
    args = out, _or_zeros(addend, out), x, weight.panels
    options = weight.precision, weight.kernel, rectify, False
    cost = max(len(x), _ROWS_FOR_NOTHING) * x.shape[1] * out.shape[1]
    if (most := min(_shares_in(cost), len(weight.panels))) < 2:
        return by_packed(*args, *options)
    return fork_in_threads(_fork_panels, most, *args, options)


@jit()
def _some_panels(
    part: int, parts: int, out: Any, addend: Any, x: Any, panels: Any, options: Any
) -> None:
    first, end = len(panels) * part // parts, len(panels) * (part + 1) // parts
    some = slice(first * PANEL_WIDTH, end * PANEL_WIDTH)
    by_packed(out[:, some], addend[:, some], x, panels[first:], *options)


@jit()
def _fork_panels(team: int, part: int, parts: int, args: Any) -> bool:
    return fork(_some_panels, team, part, parts, args)


def _shares_in(cost: int) -> int:
    return cost // (_SMALLEST_SHARE if torch.get_num_threads() > 1 else _SMALLEST_FOR_LANE)


def _or_zeros(addend: Any, out: Any) -> Any:
    return np.zeros((1, out.shape[-1]), np.float32) if addend is None else addend


def in_parts(work: Callable[[slice], None], size: int, unit: int, cost: int) -> None:
    """Give each thread a slice of whole units, of an axis of that size."""
    units = -(-size // unit)
    if (most := min(units, _shares_in(cost))) < 2:
        return work(slice(0, size))

    def one_part(part: int, parts: int) -> None:
        work(slice(units * part // parts * unit, units * (part + 1) // parts * unit))

    return in_threads(one_part, most)


def fork_in_threads(forking: Callable[..., bool], most: int, *args: Any) -> None:
    """Do the same for a compiled task. `forking` takes the arguments of `fork` that follow it."""

    def run(part: int, parts: int, team: int = 0) -> None:
        if forking(team, part, parts, args):
            raise MemoryError  # nothing else can fail there

    if (parts := _parts_for_torch(most)) > 1:
        return run(0, parts, parallel_for())
    return in_threads(run, most)


def _parts_for_torch(most: int) -> int:
    return min(torch.get_num_threads(), most) if parallel_for() else 1


def in_threads(work: Callable[[int, int], None], most: int) -> None:
    """Call `work(part, parts)` for each of at most that many parts, as threads are free."""
    if (parts := _parts_for_torch(most)) > 1:
        _in_torch_threads(work, parts)
    elif lanes := idle_lanes.get():
        lanes.share(work, most)
    else:
        work(0, 1)


def _in_torch_threads(work: Callable[[int, int], None], parts: int) -> None:
    """Use PyTorch's threads. They spin after each operation, so a second pool would fight them."""
    errors: list[BaseException] = []

    def run(first: int, end: int, _: Any) -> None:
        try:
            for part in range(first, end):
                work(part, parts)
        except BaseException as error:  # it cannot cross the C code
            errors.append(error)

    _PARALLEL_FOR(parallel_for())(0, parts, 1, _CALLBACK(run), None)
    if errors:
        raise errors[0]
