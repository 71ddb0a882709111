"""Kernels written once and run two ways.

A kernel loops over `each_row` and `each_block` and uses the functions below. On float32 CPU
tensors Numba compiles it: a row is an integer, a block is 16 elements, and the interpreter lock is
released. On any other device or type the same source runs as tensor operations: both loops make
one pass, with a slice that takes everything. An element read is then a view, so a kernel
computes from it before overwriting it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.extending import intrinsic, overload, register_jitable
from torch import Tensor

from seqloom.kernels.cpu import simd
from seqloom.kernels.devices import on_cpu
from seqloom.kernels.numba_internals import jit

helper = register_jitable(forceinline=True)
view_helper = numba.njit(inline="always")
"""Without reference counts, only a helper that Numba itself inlines may return an array."""


def compiles(tensor: Tensor) -> bool:
    """Return whether kernels run compiled on such a tensor."""
    return on_cpu(tensor) and tensor.dtype == torch.float32


class Kernel:
    """Wraps a function that changes tensors in place. Its first argument decides how it is run."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.plain = function
        # Kernels allocate nothing, so their views need no reference counts.
        self.compiled = jit(error_model="numpy", counts_references=False)(function)

    def __call__(self, first: Tensor, *rest: Any) -> None:
        if compiles(first):
            self.compiled(*as_arrays((first, *rest)))
        else:
            self.plain(first, *rest)


def as_arrays(value: Any) -> Any:
    """View as an array a tensor, or each of those in some tuples."""
    if type(value) is tuple:
        return tuple(map(as_arrays, value))
    return value.numpy(force=True) if isinstance(value, Tensor) else value


def each_row(matrix: Tensor) -> Iterable[Any]:
    """Iterate over indices that together cover the first axis."""
    return (slice(None),)


def each_block(matrix: Tensor) -> Iterable[Any]:
    """Iterate over indices that together cover the last axis."""
    return (slice(None),)


def scalar(column: Tensor, row: Any) -> Tensor:
    """Return a row's entry in a one-column matrix, ready to combine with that row's blocks."""
    return column[row]


def total(x: Any) -> Tensor:
    """Return the sum over a block's elements, ready to combine with blocks."""
    return x.sum(-1, keepdim=True)


def highest(x: Any) -> Tensor:
    """Return the maximum over a block's elements, ready to combine with blocks."""
    return x.amax(-1, keepdim=True)


def across_rows(x: Any) -> Tensor:
    """Return what these rows add to a sum over all rows."""
    return x.sum(0)


def fetch_next_row(matrix: Tensor, row: Any, block: Any) -> None:
    """Have this block of the next row brought to the cache, while the work on this row goes on."""


def larger(x: Any, y: Any) -> Tensor:
    """Return the maximum of `x` and `y` in each element."""
    return x.clamp_min(y)


def exceeds(x: Any, y: Any) -> Tensor:
    """Return 1 where x > y, and 0 elsewhere."""
    return (x > y).to(x.dtype)


def exp(x: Any) -> Tensor:
    return torch.exp(x)


def sqrt(x: Any) -> Tensor:
    return torch.sqrt(x)


def sigmoid(x: Any) -> Tensor:
    return torch.sigmoid(x)


def tanh(x: Any) -> Tensor:
    return torch.tanh(x)


@intrinsic
def _widen(_: Any, value: Any) -> Any:
    """Broadcast a number to a vector. Numba's cast of the argument does the work."""
    return simd.vector(simd.vector), lambda context, builder, signature, args: args[0]


def _total(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return simd.splat(builder, simd.summed(builder, x))


def _highest(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return simd.splat(builder, simd.call(builder, "vector.reduce.fmax", x, result=ir.FloatType()))


def _larger(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def _exceeds(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", x, y), simd.constant(1.0), simd.constant(0.0))


def _compile_as(function: Callable[..., Any], compiled: Callable[..., Any]) -> None:
    """Make compiled code run `compiled` wherever it calls `function`."""
    overload(function, {"forceinline": True}, strict=False)(lambda *kinds: compiled)


_compile_as(each_row, lambda matrix: range(len(matrix)))
_compile_as(scalar, lambda column, row: _widen(column[row, 0]))
_compile_as(fetch_next_row, lambda matrix, row, block: simd.fetch(matrix, (row + 1, block)))
_compile_as(sigmoid, lambda x: 1 / (1 + exp(0 - x)))
_compile_as(tanh, lambda x: 1 - 2 / (1 + exp(x + x)))
simd.define_blocks(each_block)
simd.define(total, 1, _total)
simd.define(highest, 1, _highest)
simd.define(across_rows, 1, lambda builder, x: x)
simd.define(larger, 2, _larger)
simd.define(exceeds, 2, _exceeds)
simd.define(exp, 1, simd.exponential)
simd.define(sqrt, 1, lambda builder, x: simd.call(builder, "sqrt", x))
