"""The micro-kernel: a product taken a tile at a time, with the tile's sums in registers.

It is compiled once for each precision, and other kernels call it by its address. So they stay
small, and need no second compilation for another precision.
"""

from collections import namedtuple
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from seqloom.kernels.cpu import simd
from seqloom.kernels.cpu.products.instructions import (
    PANEL_WIDTH,
    TILE_BLOCKS,
    TILE_ROWS,
    Precision,
    multiply_add,
)
from seqloom.kernels.cpu.products.lookahead import LINE, advance, fetch_lines
from seqloom.kernels.cpu.simd import FLOATS, INTEGERS, VECTOR_WIDTH
from seqloom.kernels.numba_internals import c_function, cgutils

# Matrices are given by the addresses of their first words, and strides are in bytes.
_Operands = namedtuple(
    "_Operands",
    "out out_stride addend addend_stride x x_stride x_step weights panel_stride weight_step "
    "rows depth columns rectify cursors",
)
_INDEX = ir.IntType(64)
_STRETCH = 64 // TILE_BLOCKS
"""The words between two requests to the cache. The arithmetic in them is the same for any tile."""
_ROWS_A_STRETCH = 4 // TILE_BLOCKS


@cache
def micro_kernel(precision: Precision) -> Any:
    """Compile the kernel, or load it from the cache. Its `address` is what `multiply` takes."""

    def kernel(operands: Any) -> None:
        _all_tiles(operands, factors)

    factors = int(precision)
    kernel.__qualname__ = f"micro_kernel_{precision.name.lower()}"  # Numba links by this name
    return c_function(types.void(types.CPointer(types.int64)), kernel)


@intrinsic
def multiply(
    _: Any,
    kernel: Any,
    out: Any,
    addend: Any,
    x: Any,
    panels: Any,
    depth: Any,
    rectify: Any,
    cursors: Any,
) -> Any:
    """Set `out` to `addend + x @ weights`, and with `rectify` raise what is negative to 0.

    `addend` has the shape of `out`, which it may be, or is one row for all. `x` is (rows, words)
    with any strides, of which `depth` words are read. The weights are (panels, words,
    PANEL_WIDTH), or a plain matrix whose rows are contiguous and can be read in whole blocks.
    `cursors` are those of `lookahead`.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def described(place: int) -> list[ir.Value]:
            array = context.make_array(signature.args[place])(context, builder, args[place])
            strides = cgutils.unpack_tuple(builder, array.strides)
            return [builder.ptrtoint(array.data, _INDEX), *strides]

        def size(place: int) -> list[ir.Value]:
            array = context.make_array(signature.args[place])(context, builder, args[place])
            return cgutils.unpack_tuple(builder, array.shape)

        addend_start, addend_stride, _ = described(2)
        is_one_row = builder.icmp_signed("==", size(2)[0], _INDEX(1))
        weights_start, *weight_strides, _ = described(4)
        if len(weight_strides) == 1:
            weight_strides.insert(0, _INDEX(4 * PANEL_WIDTH))
        rows, columns = size(1)
        operands = [  # in the order of `_Operands`
            *described(1)[:2],
            addend_start,
            builder.select(is_one_row, _INDEX(0), addend_stride),
            *described(3),
            weights_start,
            *weight_strides,
            rows,
            args[5],
            columns,
            builder.zext(args[6], _INDEX),
            described(7)[0],
        ]
        block = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, operands))
        function = ir.FunctionType(ir.VoidType(), [block.type])
        builder.call(builder.inttoptr(args[0], function.as_pointer()), [block])

    return types.void(
        types.int64, out, addend, x, panels, types.int64, types.boolean, cursors
    ), generate


@intrinsic(prefer_literal=True)
def _all_tiles(_: Any, pointer: Any, precision: Any) -> Any:
    """Go along each band of rows, whose inputs so stay in the first cache, and then down."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        fields = range(len(_Operands._fields))
        given = _Operands(*(builder.load(builder.gep(args[0], [_INDEX(i)])) for i in fields))
        tile = _Tile(builder, Precision(precision.literal_value), given)
        bands = _divide_up(builder, given.rows, TILE_ROWS)
        panels = _divide_up(builder, given.columns, PANEL_WIDTH)
        with cgutils.for_range(builder, bands) as band:
            # Bands are of even height, since one of a row or two would leave the units idle.
            first = builder.udiv(builder.mul(given.rows, band.index), bands)
            end = builder.udiv(builder.mul(given.rows, builder.add(band.index, _INDEX(1))), bands)
            with cgutils.for_range(builder, panels) as panel:
                tile.emit_any_shape(first, builder.sub(end, first), panel.index)

    return types.void(pointer, precision), generate


class _Tile:
    """Emits the code of a tile. Each shape gets a loop of its own, unrolled over all its sums."""

    def __init__(self, builder: ir.IRBuilder, precision: Precision, given: _Operands) -> None:
        self.builder = builder
        self.precision = precision
        self.given = given

    def emit_any_shape(self, first_row: ir.Value, height: ir.Value, panel: ir.Value) -> None:
        builder = self.builder
        first_column = builder.mul(panel, _INDEX(PANEL_WIDTH))
        columns_left = builder.sub(self.given.columns, first_column)
        blocks_left = _divide_up(builder, columns_left, VECTOR_WIDTH)
        weights = self._moved(self.given.weights, panel, self.given.panel_stride)
        for blocks in range(1, TILE_BLOCKS + 1):
            test = ">=" if blocks == TILE_BLOCKS else "=="
            with builder.if_then(builder.icmp_signed(test, blocks_left, _INDEX(blocks))):
                for count in range(1, TILE_ROWS + 1):
                    with builder.if_then(builder.icmp_signed("==", height, _INDEX(count))):
                        rows = [builder.add(first_row, _INDEX(row)) for row in range(count)]
                        self._emit(rows, first_column, columns_left, weights, blocks)

    def _emit(
        self,
        rows: list[ir.Value],
        first_column: ir.Value,
        columns_left: ir.Value,
        weights: ir.Value,
        blocks: int,
    ) -> None:
        builder, given = self.builder, self.given
        column_offset = builder.mul(first_column, _INDEX(4))
        first_out = builder.add(given.out, column_offset)
        outs = [self._moved(first_out, row, given.out_stride) for row in rows]
        inputs = [self._opaque(self._moved(given.x, row, given.x_stride)) for row in rows]
        products = self._products(inputs, weights, blocks, outs[0])

        floor = builder.select(builder.trunc(given.rectify, ir.IntType(1)), *_FLOORS)
        last_count = builder.sub(columns_left, _INDEX((blocks - 1) * VECTOR_WIDTH))
        for row, out, row_products in zip(rows, outs, products, strict=True):
            addend = self._moved(builder.add(given.addend, column_offset), row, given.addend_stride)
            for block, product in enumerate(row_products):
                count = last_count if block == blocks - 1 else _INDEX(VECTOR_WIDTH)
                result = builder.fadd(
                    product, simd.load_first(builder, self._block(addend, block), count)
                )
                result = builder.select(builder.fcmp_ordered(">", floor, result), floor, result)
                simd.store_first(builder, self._block(out, block), count, result)

    def _products(
        self, inputs: list[ir.Value], weights: ir.Value, blocks: int, out: ir.Value
    ) -> list[list[ir.Value]]:
        """Return each row's blocks of the product."""
        builder, given = self.builder, self.given

        def weights_at(start: ir.Value) -> list[ir.Value]:
            return [builder.load(self._block(start, block), align=4) for block in range(blocks)]

        def input_at(address: ir.Value) -> ir.Value:
            word = builder.load(builder.inttoptr(address, ir.FloatType().as_pointer()))
            return simd.splat(builder, word)

        is_int8 = self.precision == Precision.INT8  # `packing` tells what follows its words
        weights_end = self._moved(weights, given.depth, given.weight_step)
        input_ends = [self._moved(start, given.depth, given.x_step) for start in inputs]

        def starts_of(input_end: ir.Value) -> list[ir.Value]:
            if not is_int8:
                return [simd.constant(0.0)] * blocks
            zero = builder.fptosi(input_at(input_end), INTEGERS)
            minus_sums = (builder.bitcast(x, INTEGERS) for x in weights_at(weights_end))
            return [builder.bitcast(builder.mul(zero, x), FLOATS) for x in minus_sums]

        next_weights = cgutils.alloca_once_value(builder, weights)
        next_offset = cgutils.alloca_once_value(builder, _INDEX(0))
        sums = [
            [cgutils.alloca_once_value(builder, start) for start in starts_of(x)]
            for x in input_ends
        ]
        stretches = cgutils.for_range_slice(builder, _INDEX(0), given.depth, _INDEX(_STRETCH))
        with stretches as (first, number):
            # Ask for the tile's own place a few rows at a time, and for what the caller needs next.
            for turn in range(_ROWS_A_STRETCH):
                row = builder.add(builder.mul(number, _INDEX(_ROWS_A_STRETCH)), _INDEX(turn))
                row = _smaller(builder, row, _INDEX(len(inputs) - 1))
                fetch_lines(builder, self._moved(out, row, given.out_stride), blocks)
            advance(builder, given.cursors)
            end = _smaller(builder, builder.add(first, _INDEX(_STRETCH)), given.depth)
            with cgutils.for_range(builder, end, first):
                words = weights_at(self._take(next_weights, given.weight_step))
                offset = self._take(next_offset, given.x_step)
                for start, row_sums in zip(inputs, sums, strict=True):
                    self._accumulate(row_sums, input_at(builder.add(start, offset)), words)
        totals = [[builder.load(cell) for cell in row_sums] for row_sums in sums]
        if not is_int8:
            return totals

        def scaled(total: ir.Value, row_scale: ir.Value, column_scale: ir.Value) -> ir.Value:
            number = builder.sitofp(builder.bitcast(total, INTEGERS), FLOATS)
            return builder.fmul(builder.fmul(number, row_scale), column_scale)

        column_scales = weights_at(builder.add(weights_end, given.weight_step))
        offset = builder.add(builder.load(next_offset), given.x_step)
        return [
            [
                scaled(total, input_at(builder.add(start, offset)), scale)
                for total, scale in zip(row_totals, column_scales, strict=True)
            ]
            for start, row_totals in zip(inputs, totals, strict=True)
        ]

    def _accumulate(self, sums: list[ir.Value], factor: ir.Value, weights: list[ir.Value]) -> None:
        builder = self.builder
        for cell, words in zip(sums, weights, strict=True):
            total = multiply_add(builder, self.precision, builder.load(cell), factor, words)
            builder.store(total, cell)

    def _moved(self, address: ir.Value, index: ir.Value, stride: ir.Value) -> ir.Value:
        return self.builder.add(address, self.builder.mul(index, stride))

    def _take(self, cell: ir.Value, step: ir.Value) -> ir.Value:
        """Return the address in a cell, and move that on by a step."""
        address = self.builder.load(cell)
        self.builder.store(self._opaque(self.builder.add(address, step)), cell)
        return address

    def _opaque(self, address: ir.Value) -> ir.Value:
        """Keep an address in a register. LLVM would work it out anew from others, at some cost."""
        return self.builder.asm(ir.FunctionType(_INDEX, [_INDEX]), "", "=r,0", [address], False)

    def _block(self, address: ir.Value, block: int) -> ir.Value:
        start = self.builder.add(address, _INDEX(block * LINE))
        return self.builder.inttoptr(start, FLOATS.as_pointer())


_FLOORS = simd.constant(0.0), simd.constant(float("-inf"))


def _smaller(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", x, y), x, y)


def _divide_up(builder: ir.IRBuilder, count: ir.Value, size: int) -> ir.Value:
    return builder.udiv(builder.add(count, _INDEX(size - 1)), _INDEX(size))
