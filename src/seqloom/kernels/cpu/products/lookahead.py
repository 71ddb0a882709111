"""Bringing the next operands to the cache while the micro-kernel works on the present ones.

A *cursor* walks over a matrix, a few cache lines at a time. The micro-kernel advances two of them
between stretches of its loop, since requests that come all at once would hold up its own loads.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from seqloom.kernels.cpu import simd
from seqloom.kernels.cpu.kernel import helper

LINE = 64
"""The bytes of a cache line, and of a block."""
CURSORS = 2
_LINES_AT_ONCE = 4
_INDEX = ir.IntType(64)

# A cursor's fields, all in bytes. A row is whichever axis of the matrix is contiguous.
_ROW, _OFFSET, _ROW_SIZE, _STRIDE, _LAST_ROW = _FIELDS = range(5)
_FIELD_COUNT = len(_FIELDS)


@helper
def idle_cursors() -> Any:
    """Make cursors that stay on a line which is in the cache anyway: their own."""
    cursors = np.zeros((CURSORS, _FIELD_COUNT), np.int64)
    cursors[:, _ROW] = cursors[:, _LAST_ROW] = cursors.ctypes.data
    return cursors


@helper
def aim(cursor: Any, x: Any) -> None:
    """Start a cursor on a matrix, unless that is empty."""
    if x.size:
        across = 0 if x.strides[1] == 4 else 1
        cursor[_ROW] = x.ctypes.data
        cursor[_OFFSET] = 0
        cursor[_ROW_SIZE] = 4 * x.shape[1 - across]
        cursor[_STRIDE] = x.strides[across]
        cursor[_LAST_ROW] = cursor[_ROW] + (x.shape[across] - 1) * x.strides[across]


def advance(builder: ir.IRBuilder, cursors: ir.Value) -> None:
    """Emit a step of each of the cursors at that address. One that has ended stays in its row."""
    fields = builder.inttoptr(cursors, _INDEX.as_pointer())
    for first in range(0, CURSORS * _FIELD_COUNT, _FIELD_COUNT):
        cells = [builder.gep(fields, [_INDEX(first + field)]) for field in _FIELDS]
        row, offset, row_size, stride, last_row = map(builder.load, cells)
        fetch_lines(builder, builder.add(row, offset), _LINES_AT_ONCE)
        offset = builder.add(offset, _INDEX(_LINES_AT_ONCE * LINE))
        row_ends = builder.icmp_signed(">=", offset, row_size)
        moves_on = builder.and_(row_ends, builder.icmp_signed("<", row, last_row))
        builder.store(builder.select(moves_on, builder.add(row, stride), row), cells[_ROW])
        builder.store(builder.select(row_ends, _INDEX(0), offset), cells[_OFFSET])


def fetch_lines(builder: ir.IRBuilder, address: ir.Value, count: int) -> None:
    for line in range(count):
        start = builder.add(address, _INDEX(line * LINE))
        simd.prefetch(builder, builder.inttoptr(start, simd.FLOATS.as_pointer()))
