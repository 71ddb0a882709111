"""Turning float32 matrices into words, and laying words out in panels for the micro-kernel.

A row of n words takes its numbers from places k, n + k, 2n + k and so on, rather than from
neighbours, so that making them moves nothing between elements. Words are kept in float32 arrays.

In int8 the integers of a row of inputs span that row's own range. Its words are followed by the
integer that stands for 0, and by its scale. A column of weights is symmetric about 0. It is
followed by minus its sum, and by its scale.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from seqloom.kernels.cpu import simd
from seqloom.kernels.cpu.kernel import each_block, helper, highest, larger
from seqloom.kernels.cpu.products.instructions import (
    INT8_LOWEST_INPUT,
    INT8_WEIGHT_LIMIT,
    PANEL_WIDTH,
)
from seqloom.kernels.cpu.simd import FLOATS, INTEGERS, VECTOR_WIDTH, first_element, transpose
from seqloom.kernels.numba_internals import jit

MATRIX = "f4[:, :]"
"""In a signature, this takes any strides, so that one compilation serves all."""
_STEPS = 254  # of a byte's 255, since rounding the zero to an integer may take one


@helper
def divide_up(count: int, size: int) -> int:
    return -(-count // size)


@helper
def aligned(size: int) -> Any:
    """Allocate words that start on a cache line."""
    memory = np.empty(size + VECTOR_WIDTH, np.float32)
    skipped = -np.int64(memory.ctypes.data) // 4 % VECTOR_WIDTH
    return memory[skipped : skipped + size]


@helper
def is_by_rows(x: Any) -> bool:
    """Tell whether the rows of a matrix are contiguous. If not, its columns must be."""
    return x.strides[1] == 4 or x.shape[1] == 1


@intrinsic
def _bfloat16_words(_: Any, lower: Any, upper: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> ir.Value:
        def rounded(x: ir.Value) -> ir.Value:  # to the nearest, and on a tie to the even
            bits = builder.bitcast(x, INTEGERS)
            parity = builder.and_(builder.lshr(bits, simd.integers(16)), simd.integers(1))
            return builder.add(builder.add(bits, simd.integers(0x7FFF)), parity)

        lower = builder.lshr(rounded(args[0]), simd.integers(16))
        upper = builder.and_(rounded(args[1]), simd.integers(-0x10000))
        return builder.bitcast(builder.or_(lower, upper), FLOATS)

    return simd.vector(simd.vector, simd.vector), generate


@intrinsic
def _shift_in_byte(_: Any, words: Any, numbers: Any) -> Any:
    """Move each word's bytes down, and put the nearest integer to each number on top."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> ir.Value:
        byte = builder.bitcast(builder.fadd(args[1], simd.constant(simd.ROUNDER)), INTEGERS)
        earlier = builder.lshr(builder.bitcast(args[0], INTEGERS), simd.integers(8))
        return builder.bitcast(builder.or_(earlier, builder.shl(byte, simd.integers(24))), FLOATS)

    return simd.vector(simd.vector, simd.vector), generate


@jit(f"{MATRIX}(f4[::1], {MATRIX})")
def as_bfloat16(memory: Any, x: Any) -> Any:
    """Write the rows of `x` as words. They lie in `memory` by rows or by columns, as `x` does."""
    rows, depth = x.shape
    count = divide_up(depth, 2)
    lower, upper = x[:, :count], x[:, count:]
    if is_by_rows(x):
        words = memory[: rows * count].reshape(rows, count)
        for r in range(rows):
            for u in each_block(lower):
                words[r, u] = _bfloat16_words(lower[r, u], upper[r, u])
        return words
    words = memory[: rows * count].reshape(count, rows)
    columns = x.T
    for k in range(count):
        partner = columns[count + k] if count + k < depth else columns[0, :0]
        for u in each_block(words):
            words[k, u] = _bfloat16_words(columns[k, u], partner[u])
    return words.T


@jit(f"void({MATRIX}, {MATRIX}, b1)", error_model="numpy", counts_references=False)
def _as_int8(words: Any, x: Any, are_weights: bool) -> None:
    """Write each contiguous row of `x` as words of integers, and then its zero and its scale."""
    count = divide_up(x.shape[1], 4)
    quarters = x[:, :count], x[:, count : 2 * count], x[:, 2 * count : 3 * count], x[:, 3 * count :]
    integers = words[:, :count]
    for r in range(len(x)):
        highs: Any = 1e-30
        lows: Any = 0.0
        for u in each_block(x):
            highs, lows = larger(x[r, u], highs), larger(0 - x[r, u], lows)
        above, below = first_element(highest(highs)), first_element(highest(lows))
        scale = max(above, below) / INT8_WEIGHT_LIMIT if are_weights else (above + below) / _STEPS
        zero = 0.0 if are_weights else np.ceil(below / scale) + INT8_LOWEST_INPUT
        factor = 1 / scale
        for u in each_block(integers):
            word: Any = 0.0
            for quarter in quarters:
                word = _shift_in_byte(word, quarter[r, u] * factor + zero)
            integers[r, u] = word
        words[r, -2], words[r, -1] = zero, scale


@helper
def int8_inputs(x: Any) -> Any:
    words = np.empty((len(x), divide_up(x.shape[1], 4) + 2), np.float32)
    _as_int8(words, x, False)
    return words


def int8_weights(columns: Any) -> Any:
    """Return each column of weights, given as a contiguous row, as words."""
    words = np.empty((len(columns), -(-columns.shape[1] // 4) + 2), np.float32)
    _as_int8(words, columns, True)
    words.view(np.int32)[:, -2] = -words.view(np.int8)[:, :-8].sum(axis=1)
    return words


@jit(counts_references=False)
def _deal_rows(panels: Any, rows: Any) -> None:
    for k in range(len(rows)):
        for panel in range(len(panels)):
            part = rows[k, panel * PANEL_WIDTH : (panel + 1) * PANEL_WIDTH]
            for u in each_block(part):
                panels[panel, k, u] = part[u]


@jit(f"f4[:, :, ::1](f4[::1], {MATRIX})")
def as_panels(memory: Any, columns: Any) -> Any:
    """Lay a (width, words) matrix out in `memory` as (panels, words, PANEL_WIDTH)."""
    width, depth = columns.shape
    count = divide_up(width, PANEL_WIDTH)
    panels = memory[: count * depth * PANEL_WIDTH].reshape(count, depth, PANEL_WIDTH)
    # Each of the two reads the words in the order in which they lie in memory.
    if is_by_rows(columns):
        for panel in range(count):
            transpose(panels[panel], columns[panel * PANEL_WIDTH : (panel + 1) * PANEL_WIDTH])
    else:
        _deal_rows(panels, columns.T)
    return panels
