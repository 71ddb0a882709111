"""Dividing a product among PyTorch's own threads or idle lanes, which changes no bit of it."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from seqloom.nn.products.blocks import Packed, by_matrices, by_matrix, by_packed, rows_of
from seqloom.nn.products.idle_lanes import idle_lanes
from seqloom.nn.products.instructions import PANEL_WIDTH, Precision
from seqloom.nn.products.tiles import micro_kernel

_SMALLEST_SHARE = 2**22  # the multiplications that are worth waking a thread for
_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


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
        _in_parts(some_rows, len(x), 1, cost)
    else:
        _in_parts(some_columns, len(columns), PANEL_WIDTH, cost)


def multiply_stacks(out: Any, x: Any, columns: Any, precision: Precision, symmetric: bool) -> None:
    """Compute `by_matrices`, with each thread taking some of the stack."""
    zeros = _or_zeros(None, out)
    options = int(precision), micro_kernel(precision).address, symmetric

    def some_matrices(some: slice) -> None:
        by_matrices(out[some], zeros, x[some], columns[some], *options)

    _in_parts(some_matrices, len(x), 1, out.size * x.shape[-1])


def multiply_by_packed(out: Any, addend: Any, x: Any, weight: Packed, rectify: bool) -> None:
    """Compute `by_packed`, with each thread taking some of the panels."""
    addend = _or_zeros(addend, out)

    def some_columns(some: slice) -> None:
        panels = weight.panels[some.start // PANEL_WIDTH :]
        by_packed(out[:, some], addend[:, some], x, panels, *weight[1:], rectify, False)

    _in_parts(some_columns, out.shape[1], PANEL_WIDTH, out.size * x.shape[1])


def _or_zeros(addend: Any, out: Any) -> Any:
    return np.zeros((1, out.shape[-1]), np.float32) if addend is None else addend


def _in_parts(work: Callable[[slice], None], size: int, unit: int, cost: int) -> None:
    """Give each thread a slice of whole units, of an axis of that size."""
    units = -(-size // unit)
    most = max(min(units, cost // _SMALLEST_SHARE), 1)

    def one_part(part: int, parts: int) -> None:
        work(slice(units * part // parts * unit, units * (part + 1) // parts * unit))

    if (parts := min(torch.get_num_threads(), most)) > 1:
        _in_torch_threads(one_part, parts)
    elif lanes := idle_lanes.get():
        lanes.share(one_part, most)
    else:
        one_part(0, 1)


def _in_torch_threads(work: Callable[[int, int], None], parts: int) -> None:
    """Use PyTorch's threads. They spin after each operation, so a second pool would fight them."""
    errors: list[BaseException] = []

    def run(first: int, end: int, _: Any) -> None:
        try:
            for part in range(first, end):
                work(part, parts)
        except BaseException as error:  # it cannot cross the C code
            errors.append(error)

    _parallel_for()(0, parts, 1, _CALLBACK(run), None)
    if errors:
        raise errors[0]


@cache
def _parallel_for() -> Any:
    """Find `torch_parallel_for`, which is part of PyTorch's stable C interface."""
    library = ctypes.CDLL("torch_cpu.dll" if os.name == "nt" else torch._C.__file__)
    function = library.torch_parallel_for
    function.argtypes = [*[ctypes.c_int64] * 3, _CALLBACK, ctypes.c_void_p]
    return function
