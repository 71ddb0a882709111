"""A stack of layers as one compiled call on each thread.

A layer is a series of *phases*, and a phase has a *task* for each thread. A thread claims the next
task, and waits only for the tasks of earlier phases. So any number of threads finish the work, and
no bit depends on how many there are, or on the other rows.
"""

from collections.abc import Callable, Iterable
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from seqloom.kernels.cpu.kernel import helper
from seqloom.kernels.cpu.norm import bias_of, gain_and_shift
from seqloom.kernels.cpu.products import Precision
from seqloom.kernels.cpu.products.blocks import by_packed, in_huge_pages, pack_columns
from seqloom.kernels.cpu.products.instructions import PANEL_WIDTH
from seqloom.kernels.cpu.products.tiles import micro_kernel
from seqloom.kernels.numba_internals import jit

QKV, OUT, INNER, OUTER, CROSS_QUERY, CROSS_OUT = range(6)
"""A layer's products: of the queries with the keys and values, of attention's output, of the
feed-forward block's two layers, and in a decoder those of the attention to the source."""

_ROWS_OF_A_TASK = 24  # with fewer, a product is divided by its columns
_CLAIMED, _DONE, _COUNTERS = 0, 16, 32  # each has a cache line of its own
_WEIGHTS_OF_A_TASK = 2**15


class LayerWeights(NamedTuple):
    """A layer in float32. Each norm is what `normalise` takes."""

    matrices: Iterable[Any]
    biases: list[Any]
    norms: Any
    """Those of attention, of the feed-forward block, and of any attention to the source."""
    head_norms: Any
    """Those of each query and each key, or none."""

    @classmethod
    def of(
        cls, layer: Any, matrix_of: Callable[[Any], Tensor] = attrgetter("weight")
    ) -> "LayerWeights":
        """Take them from a layer whose sublayers are in the order in which they run."""
        attention, *to_source, block = layer.children()
        linears = [attention.qkv, attention.out, block.inner, block.out]
        linears += [linear for x in to_source for linear in (x.query, x.out)]
        head_norms = [gain_and_shift(norm) for norm in getattr(attention, "head_norms", ())]
        return cls(
            (matrix_of(linear).numpy(force=True) for linear in linears),
            [bias_of(linear).numpy(force=True) for linear in linears],
            np.stack([gain_and_shift(x.norm) for x in (attention, block, *to_source)]),
            np.stack(head_norms) if head_norms else np.empty((0, 2, 0), np.float32),
        )


class Stacked(NamedTuple):
    """Layers that are packed once. Each kind of weight is one array for all of them."""

    panels: Any
    biases: Any
    norms: Any
    head_norms: Any
    precision: int
    kernel: int

    def most_threads(self, x: Any) -> int:
        return max(x.size * self.biases[INNER].shape[2] // _WEIGHTS_OF_A_TASK, 1)


def stacked(layers: Iterable[LayerWeights], count: int, precision: Precision) -> Stacked:
    stacks: list[Any] = []
    for number, layer in enumerate(layers):
        panels = (x.panels for x in map(pack_columns, layer.matrices, repeat(precision)))
        arrays = chain(panels, (bias[None] for bias in layer.biases), layer[2:])
        for kind, array in enumerate(arrays):
            if not number:
                stacks.append(in_huge_pages((count, *array.shape)))
            stacks[kind][number] = array
    kinds, product = len(stacks) // 2 - 1, (int(precision), micro_kernel(precision).address)
    return Stacked(tuple(stacks[:kinds]), tuple(stacks[kinds:-2]), stacks[-2], stacks[-1], *product)


def new_counters() -> Any:
    return np.zeros(_COUNTERS, np.int64)


def _counter(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    counters = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.gep(counters.data, [args[1]])


@intrinsic
def _count_up(_: Any, counters: Any, index: Any) -> Any:
    """Add one, after all earlier writes, and return the count before that."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> ir.Value:
        counter = _counter(context, builder, signature, args)
        return builder.atomic_rmw("add", counter, ir.IntType(64)(1), "acq_rel")

    return types.int64(counters, types.int64), generate


@intrinsic
def _count_of(_: Any, counters: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> ir.Value:
        return builder.load_atomic(_counter(context, builder, signature, args), "acquire", 8)

    return types.int64(counters, types.int64), generate


@helper
def claim(counters: Any, phases: int, parts: int) -> tuple[int, int]:
    """Return the next task's phase and part, once it may begin. The phase is -1 at the end."""
    phase, part = divmod(_count_up(counters, _CLAIMED), parts)
    if phase >= phases:
        return -1, 0
    while _count_of(counters, _DONE) < phase * parts:
        pass
    return phase, part


@helper
def finish(counters: Any) -> None:
    _count_up(counters, _DONE)


@helper
def share(size: int, part: int, parts: int) -> slice:
    return slice(size * part // parts, size * (part + 1) // parts)


@jit()
def multiply_share(
    out: Any, addend: Any, x: Any, panels: Any, product: Any, rectify: bool, part: int, parts: int
) -> Any:
    """Compute a part of `by_packed`, and return that part of `out`."""
    by_rows = len(x) >= _ROWS_OF_A_TASK * parts
    rows = share(len(x), part if by_rows else 0, parts if by_rows else 1)
    some = share(len(panels), 0 if by_rows else part, 1 if by_rows else parts)
    columns = slice(some.start * PANEL_WIDTH, some.stop * PANEL_WIDTH)
    added = (addend[rows] if len(addend) == len(x) else addend)[:, columns]
    precision, kernel = product
    by_packed(out[rows, columns], added, x[rows], panels[some], precision, kernel, rectify, False)
    return out[rows, columns]
