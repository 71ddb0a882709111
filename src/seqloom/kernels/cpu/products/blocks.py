"""Whole products, cut into blocks that stay in the caches while the micro-kernel works on them."""

import math
import mmap
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from seqloom.kernels.cpu.kernel import each_block, helper
from seqloom.kernels.cpu.products.instructions import PANEL_WIDTH, TILE_BLOCKS, Precision
from seqloom.kernels.cpu.products.lookahead import aim, idle_cursors
from seqloom.kernels.cpu.products.packing import (
    MATRIX,
    aligned,
    as_bfloat16,
    as_panels,
    divide_up,
    int8_inputs,
    int8_weights,
    is_by_rows,
)
from seqloom.kernels.cpu.products.tiles import micro_kernel, multiply
from seqloom.kernels.cpu.simd import transpose
from seqloom.kernels.numba_internals import jit

_BLOCK_DEPTH = 384 if TILE_BLOCKS > 1 else 256
"""The most words of a row that are multiplied at once, so that a tile's fit the first cache."""
_BLOCK_WORDS = 2**17 if TILE_BLOCKS > 1 else 2**16
"""The weights that are used at once. They fill half of the second cache of such a CPU."""
_FEW_ROWS = 32
_FEW_ROWS_WORDS = 1 if TILE_BLOCKS > 1 else 2**15
"""The same for a few rows, as in one time step. A wide tile takes a panel at a time. A narrow one
reads slowly enough for the CPU's own prefetching, and is faster without ours."""
_BAND_ROWS = 96
"""The rows of inputs that are converted or packed at once."""
_NARROWEST_STRIP = 32
_MOST_STRIPS = 8


class Packed(NamedTuple):
    """Weights in panels, with the micro-kernel that multiplies by them."""

    panels: Any
    precision: int
    kernel: int


def in_huge_pages(shape: tuple[int, ...]) -> Any:
    """Allocate words outside the heap, for weights that stream from memory at every token."""
    size = math.prod(shape)
    memory = mmap.mmap(-1, max(4 * size, 1), access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # only Linux takes the advice
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.float32, size).reshape(shape)


def pack_columns(columns: Any, precision: Precision) -> Packed:
    """Pack all of a matrix of weights, which is given as (width, depth)."""
    if precision == Precision.BFLOAT16:
        columns = as_bfloat16(np.empty(columns.size // 2 + len(columns), np.float32), columns)
    elif precision == Precision.INT8:
        columns = int8_weights(np.ascontiguousarray(columns))
    width, depth = columns.shape
    size = divide_up(width, PANEL_WIDTH) * PANEL_WIDTH * depth
    memory = torch.empty(size, dtype=torch.float32, device="cpu")  # it starts on a cache line
    return Packed(
        as_panels(memory.numpy(), columns), int(precision), micro_kernel(precision).address
    )


@jit(
    counts_references=False
)  # with a few rows, counting the references of each slice would cost a quarter
def _by_groups_of_panels(
    out: Any,
    addend: Any,
    x: Any,
    panels: Any,
    depth: int,
    kernel: int,
    rectify: bool,
    backwards: bool,
    cursors: Any,
) -> None:
    panel_words = panels.shape[1] * PANEL_WIDTH
    has_few_rows = len(x) < _FEW_ROWS
    at_once = max((_FEW_ROWS_WORDS if has_few_rows else _BLOCK_WORDS) // panel_words, 1)
    looks_ahead = TILE_BLOCKS > 1 or not has_few_rows
    groups = divide_up(divide_up(out.shape[1], PANEL_WIDTH), at_once)
    by_panel = panels.reshape(len(panels), panel_words)
    if looks_ahead:
        aim(cursors[1], x)
    for turn in range(groups):
        first = (groups - 1 - turn if backwards else turn) * at_once
        if looks_ahead:
            ahead = max(first - at_once, 0) if backwards else first + at_once
            aim(cursors[0], by_panel[ahead : ahead + at_once])
        columns = slice(first * PANEL_WIDTH, (first + at_once) * PANEL_WIDTH)
        multiply(
            kernel, out[:, columns], addend[:, columns], x, panels[first:], depth, rectify, cursors
        )


@jit(f"void({MATRIX}, {MATRIX}, {MATRIX}, f4[:, :, ::1], i8, i8, b1, b1)")
def by_packed(
    out: Any,
    addend: Any,
    x: Any,
    panels: Any,
    precision: int,
    kernel: int,
    rectify: bool,
    backwards: bool,
) -> None:
    """Set `out` to `addend + x @ weights`, for weights that were packed beforehand."""
    depth = divide_up(x.shape[1], precision)
    if precision == Precision.BFLOAT16:
        x = as_bfloat16(aligned(len(x) * depth), x)
    elif precision == Precision.INT8:
        x = int8_inputs(x)
    _by_groups_of_panels(out, addend, x, panels, depth, kernel, rectify, backwards, idle_cursors())


@helper
def add_bias(x: Any, bias: Any) -> None:
    """Add one row to all, for a product that is to be added to `x` and so has no bias itself."""
    for r in range(len(x)):
        for u in each_block(x):
            x[r, u] += bias[0, u]


@helper
def even_step(total: int, most: int, unit: int) -> int:
    """Return the multiple of `unit` that cuts `total` into the fewest, most even parts."""
    return divide_up(divide_up(total, divide_up(total, most)), unit) * unit


@helper
def _this_and_next(x: Any, first: int, count: int) -> tuple[Any, Any]:
    return x[:, first : first + count], x[:, first + count : first + 2 * count]


@helper
def rows_of(addend: Any, rows: slice) -> Any:
    return addend if len(addend) == 1 else addend[rows]


@jit(f"void({MATRIX}, {MATRIX}, {MATRIX}, {MATRIX}, i8, i8, b1)")
def by_matrix(
    out: Any, addend: Any, x: Any, columns: Any, precision: int, kernel: int, rectify: bool
) -> None:
    """Set `out` to `addend + x @ columns.T`, packing each block of weights just before its use."""
    rows, depth = x.shape
    depth_step = even_step(depth, _BLOCK_DEPTH * precision, 16 * precision)
    words = depth_step // precision
    most_columns = _BLOCK_WORDS // words // PANEL_WIDTH * PANEL_WIDTH
    width_step = even_step(len(columns), most_columns, PANEL_WIDTH)
    weight_words, weight_panels = aligned(width_step * words), aligned(width_step * words)
    input_words = aligned(_BAND_ROWS * words)
    input_rows = aligned(_BAND_ROWS * (words + 16)).reshape(_BAND_ROWS, words + 16)
    cursors = idle_cursors()
    for k in range(0, depth, depth_step):
        is_last = k + depth_step >= depth
        x_now, x_next = _this_and_next(x, k, depth_step)
        columns_now, columns_next = _this_and_next(columns, k, depth_step)
        for first_column in range(0, len(columns), width_step):
            some = slice(first_column, first_column + width_step)
            weights = columns_now[some]
            if precision == Precision.BFLOAT16:
                weights = as_bfloat16(weight_words, weights)
            panels = as_panels(weight_panels, weights)
            more_columns = some.stop < len(columns)
            aim(
                cursors[0],
                (columns_now[some.stop :] if more_columns else columns_next)[:width_step],
            )
            for first_row in range(0, rows, _BAND_ROWS):
                band = slice(first_row, first_row + _BAND_ROWS)
                following = x_now[band.stop :]
                if not len(following):
                    following = x_now if more_columns else x_next
                aim(cursors[1], following[:_BAND_ROWS])
                inputs = x_now[band]
                if precision == Precision.BFLOAT16:
                    inputs = as_bfloat16(input_words, inputs)
                count = inputs.shape[1]
                if not is_by_rows(inputs):
                    transpose(input_rows, inputs.T)
                    inputs = input_rows
                target = out[band, some]
                source = target if k else rows_of(addend, band)[:, some]
                multiply(
                    kernel, target, source, inputs, panels, count, rectify and is_last, cursors
                )


@jit(f"void({MATRIX}, {MATRIX}, {MATRIX}, i8, b1)")
def square_product(out: Any, left: Any, right: Any, kernel: int, symmetric: bool) -> None:
    """Set a square `out` to `left @ right`, in float32.

    Of a `symmetric` result, each strip of columns is computed down to the diagonal, and mirrored.
    """
    size = len(out)
    zeros = np.zeros((1, size), np.float32)
    strip = divide_up(size, _MOST_STRIPS * _NARROWEST_STRIP) * _NARROWEST_STRIP
    step = strip if symmetric else size
    for first in range(0, size, step):
        some, rows = slice(first, first + step), slice(0, first + step)
        part = out[rows, some]
        by_matrix(part, zeros, left[rows], right.T[some], Precision.FLOAT32.value, kernel, False)
        transpose(out[some], part[:first])
