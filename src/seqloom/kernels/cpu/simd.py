"""A vector type for Numba: 16 float32 elements, with arithmetic and bounded loads and stores.

LLVM maps it onto whatever registers the processor has, so that the speed of a kernel does not
hang on the auto-vectoriser. Indexing a float32 array with a `Block` in its last place reads or
writes 16 neighbours; elements past the end of that axis read as zero and are not written. The last
axis must be contiguous.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_cast,
    models,
    overload,
    register_model,
    type_callable,
)

from seqloom.kernels.numba_internals import cgutils, imputils

VECTOR_WIDTH = 16
FLOATS = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)
INTEGERS = ir.VectorType(ir.IntType(32), VECTOR_WIDTH)
ROUNDER = 1.5 * 2**23
"""Adding this rounds a number to an integer, and leaves that in the low bits of the sum."""
_INDEX = ir.IntType(64)
_ALIGNMENT = ir.IntType(32)(4)


class Vector(types.Type):
    """Stands for the values of one block."""

    def unify(self, context: Any, other: types.Type) -> types.Type | None:
        return self if isinstance(other, types.Float) else None  # a sum may start from 0.0


class Block(types.Type):
    """Stands for the index of a block's first element."""


class Blocks(types.SimpleIteratorType):
    """Stands for an iterator over the blocks that cover an axis."""


vector = Vector("vector")
block = Block("block")
blocks = Blocks("blocks", block)
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))
register_model(Block)(lambda manager, kind: models.PrimitiveModel(manager, kind, _INDEX))
register_model(Blocks)(
    lambda manager, kind: models.StructModel(
        manager, kind, [("next", types.EphemeralPointer(types.int64)), ("stop", types.int64)]
    )
)


def splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    """Broadcast a scalar to every element."""
    empty = ir.Constant(ir.VectorType(scalar.type, VECTOR_WIDTH), None)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.Constant(INTEGERS, None))


def shuffle(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, elements: Iterable[int]) -> ir.Value:
    """Pick elements from two vectors, with those of `y` numbered after those of `x`."""
    picked = list(elements)
    return builder.shuffle_vector(x, y, ir.VectorType(ir.IntType(32), len(picked))(picked))


def prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """Ask for the cache line at an address, which need not exist."""
    arguments = [builder.bitcast(pointer, cgutils.voidptr_t), *map(ir.IntType(32), (0, 2, 1))]
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(
        cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0"), arguments
    )


def call(builder: ir.IRBuilder, name: str, *values: ir.Value, result: ir.Type = FLOATS) -> ir.Value:
    """Call one of LLVM's intrinsics on vectors."""
    signature = ir.FunctionType(result, [value.type for value in values])
    symbol = f"llvm.{name}.v{VECTOR_WIDTH}f32"
    if name.startswith("masked"):
        symbol += ".p0"
    function = cgutils.get_or_insert_function(builder.module, signature, symbol)
    flags = ("reassoc",) if "reduce" in name else ()
    return builder.call(function, values, fastmath=flags)


def summed(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Add up a vector's elements into a scalar."""
    return call(builder, "vector.reduce.fadd", ir.FloatType()(0), x, result=ir.FloatType())


def address(builder: ir.IRBuilder, array: Any, indices: list[ir.Value]) -> ir.Value:
    """Return a pointer to one element of an array."""
    strides = cgutils.unpack_tuple(builder, array.strides)
    offset = _INDEX(0)
    for index, stride in zip(indices[:-1], strides, strict=False):
        offset = builder.add(offset, builder.mul(index, stride))
    return builder.gep(cgutils.pointer_add(builder, array.data, offset), [indices[-1]])


def load(builder: ir.IRBuilder, array: Any, indices: list[ir.Value]) -> ir.Value:
    """Read the block that starts at `indices`, with zeros past the end of the last axis."""
    return load_first(builder, *_extent(builder, array, indices))


def load_first(builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value) -> ir.Value:
    """Read a block, or its first `count` elements and zeros."""
    elements = cgutils.alloca_once(builder, FLOATS)
    is_full = builder.icmp_signed(">=", count, _INDEX(VECTOR_WIDTH))
    with builder.if_else(is_full, likely=True) as (full_block, tail):
        with full_block:
            builder.store(builder.load(pointer, align=4), elements)
        with tail:
            mask = _first_elements(builder, count)
            values = call(builder, "masked.load", pointer, _ALIGNMENT, mask, constant(0.0))
            builder.store(values, elements)
    return builder.load(elements)


def store(builder: ir.IRBuilder, array: Any, indices: list[ir.Value], elements: ir.Value) -> None:
    """Write the block that starts at `indices`, but nothing past the end of the last axis."""
    store_first(builder, *_extent(builder, array, indices), elements)


def store_first(
    builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value, elements: ir.Value
) -> None:
    """Write a block, or only its first `count` elements."""
    is_full = builder.icmp_signed(">=", count, _INDEX(VECTOR_WIDTH))
    with builder.if_else(is_full, likely=True) as (full_block, tail):
        with full_block:
            builder.store(elements, pointer, align=4)
        with tail:
            mask = _first_elements(builder, count)
            call(builder, "masked.store", elements, pointer, _ALIGNMENT, mask, result=ir.VoidType())


def _extent(builder: ir.IRBuilder, array: Any, indices: list[ir.Value]) -> tuple[Any, Any]:
    """Return where a block starts, and how many elements its axis has from there on."""
    length = cgutils.unpack_tuple(builder, array.shape)[-1]
    pointer = builder.bitcast(address(builder, array, indices), FLOATS.as_pointer())
    return pointer, builder.sub(length, indices[-1])


def _first_elements(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """Return a mask that is true in the first `count` elements."""
    limit = splat(builder, builder.trunc(count, INTEGERS.element))
    return builder.icmp_signed("<", INTEGERS(list(range(VECTOR_WIDTH))), limit)


def _is_block_index(array: types.Type, index: types.Type) -> bool:
    last = index[-1] if isinstance(index, types.BaseTuple) and len(index) else index
    return isinstance(array, types.Array) and last == block


def _unpack(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> tuple[Any, Any]:
    """Return the array and the list of indices in a subscript."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    if signature.args[1] == block:
        return array, [args[1]]
    return array, cgutils.unpack_tuple(builder, args[1])


@intrinsic
def _read(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data, indices = _unpack(context, builder, signature, args)
        return load(builder, data, indices)

    return vector(array, index), generate


@intrinsic
def _write(_: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data, indices = _unpack(context, builder, signature, args)
        store(builder, data, indices, args[2])

    return types.void(array, index, vector), generate


@intrinsic
def fetch(_: Any, array: Any, index: Any) -> Any:
    """Ask for a block ahead of its use. It may lie past the array's end."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        prefetch(builder, address(builder, *_unpack(context, builder, signature, args)))

    return types.void(array, index), generate


@intrinsic
def any_exceeds(_: Any, x: Any, limit: Any) -> Any:
    """Tell whether any element is above the limit."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        elements = builder.bitcast(builder.fcmp_ordered(">", *args), ir.IntType(VECTOR_WIDTH))
        return builder.icmp_unsigned("!=", elements, elements.type(0))

    return types.boolean(vector, vector), generate


@intrinsic
def horizontal_sum(_: Any, x: Any) -> Any:
    """Return the sum of a vector's elements, as a number."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return summed(builder, args[0])

    return types.float32(vector), generate


@intrinsic
def first_element(_: Any, x: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(args[0], _INDEX(0))

    return types.float32(vector), generate


@intrinsic
def swap_neighbours(_: Any, x: Any) -> Any:
    """Exchange each even element with the odd one after it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return shuffle(builder, args[0], args[0], (element ^ 1 for element in range(VECTOR_WIDTH)))

    return vector(vector), generate


@intrinsic
def transpose(_: Any, out: Any, x: Any) -> Any:
    """Write the transpose of `x` to `out`, whose rows get whole blocks: the last of `x` repeats."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, x = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args, args, strict=True)
        )
        rows, columns = cgutils.unpack_tuple(builder, x.shape)
        step = _INDEX(VECTOR_WIDTH)
        with (
            cgutils.for_range_slice(builder, _INDEX(0), rows, step) as (row, _),
            cgutils.for_range_slice(builder, _INDEX(0), columns, step) as (column, _),
        ):
            _transpose_square(builder, out, x, row, column)

    return types.void(out, x), generate


def _transpose_square(
    builder: ir.IRBuilder, out: Any, x: Any, first_row: ir.Value, first_column: ir.Value
) -> None:
    rows, columns = cgutils.unpack_tuple(builder, x.shape)
    square = []
    for element in range(VECTOR_WIDTH):
        row = builder.add(first_row, _INDEX(element))
        row = builder.select(builder.icmp_signed("<", row, rows), row, builder.sub(rows, _INDEX(1)))
        square.append(load(builder, x, [row, first_column]))
    # First within the squares of 4 x 4, where every CPU shuffles cheaply, and then among them.
    for first in range(0, VECTOR_WIDTH, 4):
        square[first : first + 4] = _transpose_fours(builder, square[first : first + 4], 1)
    for first in range(4):
        square[first::4] = _transpose_fours(builder, square[first::4], 4)
    for element, values in enumerate(square):
        column = builder.add(first_column, _INDEX(element))
        with builder.if_then(builder.icmp_signed("<", column, columns), likely=True):
            start = address(builder, out, [column, first_row])
            builder.store(values, builder.bitcast(start, FLOATS.as_pointer()), align=4)


def _transpose_fours(builder: ir.IRBuilder, rows: list[ir.Value], unit: int) -> list[ir.Value]:
    """Transpose each square that four rows make of four units each, by two perfect shuffles."""
    order = np.arange(2 * VECTOR_WIDTH).reshape(2, -1, 2, 2, unit)  # (row, square, half, place, _)
    halves = order.transpose(2, 1, 3, 0, 4).reshape(2, VECTOR_WIDTH).tolist()
    for _ in range(2):
        pairs = zip(rows[:2], rows[2:], strict=True)
        rows = [shuffle(builder, upper, lower, half) for upper, lower in pairs for half in halves]
    return rows


@overload(operator.getitem, jit_options={"forceinline": True})
def _getitem(array: Any, index: Any) -> Any:
    def read(array: Any, index: Any) -> Any:
        return _read(array, index)

    return read if _is_block_index(array, index) else None


@overload(operator.setitem, jit_options={"forceinline": True})
def _setitem(array: Any, index: Any, value: Any) -> Any:
    def write(array: Any, index: Any, value: Any) -> Any:
        _write(array, index, value)

    return write if _is_block_index(array, index) else None


@lower_cast(types.Number, Vector)
def _broadcast(context: Any, builder: Any, source: Any, _: Any, value: Any) -> ir.Value:
    return splat(builder, context.cast(builder, value, source, types.float32))


def define_blocks(function: Callable[..., Any]) -> None:
    """Let compiled code call `function` on an array, to iterate over its last axis in blocks."""
    type_callable(function)(lambda context: lambda array: blocks)

    @lower_builtin(function, types.Array)
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, args[0])
        state = context.make_helper(builder, blocks)
        state.next = cgutils.alloca_once_value(builder, _INDEX(0))
        state.stop = cgutils.unpack_tuple(builder, array.shape)[-1]
        return state._getvalue()


@lower_builtin("iternext", blocks)
@imputils.iternext_impl(imputils.RefType.UNTRACKED)
def _next_block(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    state = context.make_helper(builder, blocks, args[0])
    first = builder.load(state.next)
    result.set_valid(builder.icmp_signed("<", first, state.stop))
    result.yield_(first)
    builder.store(builder.add(first, _INDEX(VECTOR_WIDTH)), state.next)


def define(function: Callable[..., Any], arity: int, emit: Callable[..., ir.Value]) -> None:
    """Let compiled code call `function` on vectors; numbers among them are broadcast."""

    def typer(*kinds: types.Type) -> types.Type | None:
        fits = all(isinstance(kind, Vector | types.Number) for kind in kinds)
        return vector if fits and vector in kinds else None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> ir.Value:
        operands = [
            context.cast(builder, value, kind, vector)
            for value, kind in zip(args, signature.args, strict=True)
        ]
        return emit(builder, *operands)

    if arity == 1:
        type_callable(function)(lambda context: lambda x: typer(x))
        lower_builtin(function, Vector)(lower)
    else:
        type_callable(function)(lambda context: lambda x, y: typer(x, y))
        lower_builtin(function, Vector, Vector)(lower)
        lower_builtin(function, Vector, types.Number)(lower)
        lower_builtin(function, types.Number, Vector)(lower)


def constant(value: float) -> ir.Constant:
    """Return a vector with `value` in every element."""
    return ir.Constant(FLOATS, [value] * VECTOR_WIDTH)


def integers(value: int) -> ir.Constant:
    """Return a vector of 32-bit integers with `value` in every element."""
    return ir.Constant(INTEGERS, [value] * VECTOR_WIDTH)


def exponential(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Compute exp(x) to about one unit in the last place, as 2^n exp(r) with |r| <= ln(2) / 2."""
    low = constant(-87.0)
    high = constant(87.0)
    x = builder.select(builder.fcmp_ordered("<", x, low), low, x)  # NaN passes through both
    x = builder.select(builder.fcmp_ordered(">", x, high), high, x)
    shifted = call(builder, "fmuladd", x, constant(1.4426950408889634), constant(ROUNDER))
    n = builder.fsub(shifted, constant(ROUNDER))
    r = call(builder, "fmuladd", n, constant(-0.693359375), x)  # ln(2), in two exact parts
    r = call(builder, "fmuladd", n, constant(2.1219444005e-4), r)
    series = constant(1 / 720)
    for factorial in 120, 24, 6, 2, 1, 1:
        series = call(builder, "fmuladd", series, r, constant(1 / factorial))
    exponent = builder.add(builder.bitcast(shifted, INTEGERS), integers(127))
    power = builder.bitcast(builder.shl(exponent, integers(23)), FLOATS)
    return builder.fmul(series, power)


def _arithmetic(instruction: str) -> Callable[..., ir.Value]:
    return lambda builder, x, y: getattr(builder, instruction)(x, y, flags=("contract",))


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    define(getattr(operator, _name), 2, _arithmetic(_instruction))
    define(getattr(operator, f"i{_name}"), 2, _arithmetic(_instruction))
