"""Matrix products of a few rows with weights that are used many times, for use inside kernels.

A BLAS library rearranges the weights on every call, which for the 10 to 60 rows of one time step
costs about as much as the arithmetic. Here they are packed once for the whole sequence.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload
from torch import Tensor

from seqloom.nn import simd
from seqloom.nn.jit import jit
from seqloom.nn.kernel import compiles, each_block
from seqloom.nn.simd import VECTOR_WIDTH

_TILE_ROWS = 6  # 6 x 16 sums, a row of weights and one factor fill AVX2's sixteen registers


def pack(weight: Tensor) -> Tensor:
    """Prepare a (depth, width) matrix as the right-hand side of `add_product`.

    For compiled kernels it is cut into panels of columns, as (panels, depth, VECTOR_WIDTH).
    """
    if not compiles(weight):
        return weight
    depth, width = weight.shape
    panels = torch.empty(-(-width // VECTOR_WIDTH), depth, VECTOR_WIDTH, dtype=weight.dtype)
    # Each of the two reads the weight in the order in which it lies in memory.
    fill = _fill_from_rows if weight.stride(1) == 1 else _fill_from_columns
    fill(panels.numpy(), weight.detach().numpy())
    return panels


def add_product(out: Tensor, x: Tensor, weight: Tensor) -> None:
    """Add `x @ weight` to `out`. The weight is packed, or has contiguous rows of whole blocks."""
    out.addmm_(x, weight)


@jit()
def _fill_from_rows(panels: Any, weight: Any) -> None:
    for k in range(len(weight)):
        for panel, u in enumerate(each_block(weight)):
            for lanes in each_block(panels):  # a panel is one block wide
                panels[panel, k, lanes] = weight[k, u]


@jit()
def _fill_from_columns(panels: Any, weight: Any) -> None:
    full_panels = weight.shape[1] // VECTOR_WIDTH
    for panel in range(full_panels):
        columns = weight[:, panel * VECTOR_WIDTH :]
        for k in range(len(weight)):
            for lane in range(VECTOR_WIDTH):
                panels[panel, k, lane] = columns[k, lane]
    if full_panels < len(panels):
        tail = weight[:, full_panels * VECTOR_WIDTH :]
        for k in range(len(weight)):
            for lane in range(VECTOR_WIDTH):
                panels[full_panels, k, lane] = tail[k, lane] if lane < tail.shape[1] else 0


@intrinsic
def _add_tile(_: Any, out: Any, x: Any, weight: Any, panel: Any, first: Any, count: Any) -> Any:
    """Add `count` rows of one panel's product to `out`, summing them in registers."""
    packed = weight.ndim == 3

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, x, weight = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:3], args, strict=False)
        )
        panel, first, count = args[3:]
        index = first.type
        zero = ir.Constant(simd.FLOATS, None)
        column = builder.mul(panel, index(VECTOR_WIDTH))
        depth = cgutils.unpack_tuple(builder, weight.shape)[-2]
        stride = cgutils.unpack_tuple(builder, x.strides)[1]

        def weights_at(k: ir.Value) -> ir.Value:
            indices = [panel, k, index(0)] if packed else [k, column]
            start = simd.address(builder, weight, indices)
            return builder.load(builder.bitcast(start, simd.FLOATS.as_pointer()), align=4)

        # Each possible height gets a loop of its own, unrolled over the rows.
        for height in range(1, _TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", count, index(height))):
                rows = [builder.add(first, index(i)) for i in range(height)]
                row_starts = [simd.address(builder, x, [row, index(0)]) for row in rows]
                accumulators = [cgutils.alloca_once_value(builder, zero) for _ in rows]
                with cgutils.for_range(builder, depth) as k:
                    weights = weights_at(k.index)
                    offset = builder.mul(k.index, stride)
                    for start, accumulator in zip(row_starts, accumulators, strict=True):
                        factor = builder.load(cgutils.pointer_add(builder, start, offset))
                        factors = simd.splat(builder, factor)
                        sums = builder.load(accumulator)
                        sums = simd.call(builder, "fmuladd", factors, weights, sums)
                        builder.store(sums, accumulator)
                for row, accumulator in zip(rows, accumulators, strict=True):
                    previous = simd.load(builder, out, [row, column])
                    updated = builder.fadd(previous, builder.load(accumulator))
                    simd.store(builder, out, [row, column], updated)

    return types.void(out, x, weight, types.int64, types.int64, types.int64), generate


@overload(add_product, strict=False)
def _compiled_product(*kinds: Any) -> Any:
    def product(out: Any, x: Any, weight: Any) -> None:
        rows = len(x)
        tiles = -(-rows // _TILE_ROWS)
        panels = -(-out.shape[1] // VECTOR_WIDTH)
        for panel in range(panels):
            for tile in range(tiles):
                first = rows * tile // tiles
                end = rows * (tile + 1) // tiles
                _add_tile(out, x, weight, panel, first, end - first)

    return product
