"""Some more tokens through all the layers of a causal model, as one compiled call on each thread.

A layer is a series of *phases*, and a phase has a *task* for each thread. A thread claims the next
task, and waits only for the tasks of earlier phases. So any number of threads finish the work, and
no bit depends on how many there are, or on the other rows.
"""

from collections.abc import Iterable
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from seqloom.data.layout import Indices
from seqloom.kernels.cpu import attention_loops
from seqloom.kernels.cpu.gating import gate
from seqloom.kernels.cpu.kernel import each_block, helper, tanh
from seqloom.kernels.cpu.norm import normalise
from seqloom.kernels.cpu.products import Precision
from seqloom.kernels.cpu.products.blocks import add_bias, by_packed, in_huge_pages, pack_columns
from seqloom.kernels.cpu.products.instructions import PANEL_WIDTH
from seqloom.kernels.cpu.products.threads import in_threads
from seqloom.kernels.cpu.products.tiles import micro_kernel
from seqloom.kernels.cpu.rotation import turn
from seqloom.kernels.numba_internals import jit

ACTIVATIONS = ("relu", "gelu_new", "swiglu")

_RELU, _GELU, _SWIGLU = range(len(ACTIVATIONS))
_NORM, _QKV, _KEEP, _ATTEND, _OUT, _SECOND_NORM, _INNER, _ACTIVATE, _OUTER, _PHASES = range(10)
_CLAIMED, _DONE, _COUNTERS = 0, 16, 32  # each has a cache line of its own
_ROWS_OF_A_TASK = 24  # with fewer, a product is divided by its columns
_WEIGHTS_OF_A_TASK = 2**18


class LayerWeights(NamedTuple):
    """A layer in float32. Each norm is what `normalise` takes."""

    matrices: Iterable[Any]
    """Of the queries with the keys and values, of attention's output, and of the feed-forward
    block's two layers."""
    biases: list[Any]
    norms: Any
    """Those before attention and before the feed-forward block."""
    head_norms: Any
    """Those of each query and each key, or none."""


class Shape(NamedTuple):
    heads: int
    key_heads: int
    head_size: int
    ffn: int
    activation: int
    centres: bool
    epsilon: float


class _Work(NamedTuple):
    """What the threads share. Each matrix has a row for each token."""

    x: Any
    normalised: Any
    qkv: Any
    mixed: Any
    inner: Any
    activated: Any
    cache: Any
    places: Any
    sequences: Any
    times: Any
    factors: Any
    counters: Any


class CompiledStack:
    """Pre-norm layers whose weights are packed once. Each kind of weight is one array for all."""

    def __init__(
        self, layers: Iterable[LayerWeights], count: int, shape: Shape, precision: Precision
    ) -> None:
        stacks: list[Any] = []
        for number, layer in enumerate(layers):
            panels = (x.panels for x in map(pack_columns, layer.matrices, repeat(precision)))
            arrays = chain(panels, (bias[None] for bias in layer.biases), layer[2:])
            for kind, array in enumerate(arrays):
                if not number:
                    stacks.append(in_huge_pages((count, *array.shape)))
                stacks[kind][number] = array
        self._shape = shape
        self._panels, self._biases = tuple(stacks[:4]), tuple(stacks[4:8])
        self._norms = tuple(stacks[8:])
        self._product = int(precision), micro_kernel(precision).address

    def step(
        self,
        x: Tensor,
        cache: Tensor,
        places: Indices,
        sequences: Indices,
        times: Indices,
        factors: Any,
    ) -> Tensor:
        """Take `x` through the layers in place. `PlainStack.step` is the reference."""
        shape = self._shape
        qkv, width, inner, _ = (bias.shape[2] for bias in self._biases)
        widths = width, qkv, shape.heads * shape.head_size, inner, shape.ffn
        buffers = [np.empty((len(x), size), np.float32) for size in widths]
        counters = np.zeros(_COUNTERS, np.int64)
        work = _Work._make(
            [x.numpy(), *buffers, cache.numpy(), places, sequences, times, factors, counters]
        )

        def run(_: int, threads: int) -> None:
            space = attention_loops.workspace(0, 1, int(times.max()) + 1)
            weights = self._panels, self._biases, self._norms, self._product
            _claim_tasks(shape, *weights, work, space, threads)

        in_threads(run, max(len(x) * width * inner // _WEIGHTS_OF_A_TASK, 1))
        return x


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
def _wait_for(counters: Any, tasks: int) -> None:
    while _count_of(counters, _DONE) < tasks:
        pass


@helper
def _share(size: int, part: int, parts: int) -> slice:
    return slice(size * part // parts, size * (part + 1) // parts)


@jit()
def _multiply(
    out: Any, addend: Any, x: Any, panels: Any, product: Any, rectify: bool, part: int, parts: int
) -> None:
    by_rows = len(x) >= _ROWS_OF_A_TASK * parts
    rows = _share(len(x), part if by_rows else 0, parts if by_rows else 1)
    some = _share(len(panels), 0 if by_rows else part, 1 if by_rows else parts)
    columns = slice(some.start * PANEL_WIDTH, some.stop * PANEL_WIDTH)
    added = (addend[rows] if len(addend) == len(x) else addend)[:, columns]
    precision, kernel = product
    by_packed(out[rows, columns], added, x[rows], panels[some], precision, kernel, rectify, False)


@jit(counts_references=False)
def _keep(shape: Any, head_norms: Any, work: Any, cache: Any, rows: slice) -> None:
    """Turn the queries and the keys, and write the keys and the values to the cache."""
    size = shape.head_size
    for r in range(rows.start, rows.stop):
        time = work.times[r]
        for head in range(shape.heads + shape.key_heads):
            vector = work.qkv[r : r + 1, head * size : (head + 1) * size]
            if len(head_norms):
                normalise(
                    vector, vector, head_norms[int(head >= shape.heads)], False, shape.epsilon
                )
            turn(vector[0], vector[0], work.factors[0, time], work.factors[1, time], 1.0)
        place, keys_values = work.places[work.sequences[r], time], work.qkv[r, shape.heads * size :]
        for u in each_block(cache):
            cache[place, u] = keys_values[u]


@jit(counts_references=False)
def _attend(shape: Any, work: Any, cache: Any, space: Any, part: int, parts: int) -> None:
    size, group = shape.head_size, shape.heads // shape.key_heads
    values = cache[:, shape.key_heads * size :]
    no_biases = space[0]
    for task in range(part, len(work.x) * shape.heads, parts):
        r, head = divmod(task, shape.heads)
        row = slice(r, r + 1)
        own = slice(head * size, (head + 1) * size)
        shared = slice(head // group * size, (head // group + 1) * size)
        sequence, time = work.sequences[r], work.times[r]
        places = work.places[sequence : sequence + 1, : time + 1]
        q, k, v = work.qkv[row, own], cache[:, shared], values[:, shared]
        attention_loops.at_places(work.mixed[row, own], q, k, v, places, 1, space, no_biases)


@jit(error_model="numpy", counts_references=False)
def _gelu(x: Any) -> None:
    for r in range(len(x)):
        for u in each_block(x):
            z = x[r, u]
            x[r, u] = z * 0.5 * (1 + tanh((z + z * z * z * 0.044715) * 0.7978845608028654))


@jit()
def _claim_tasks(
    shape: Any,
    panels: Any,
    biases: Any,
    norms: Any,
    product: Any,
    work: Any,
    space: Any,
    parts: int,
) -> None:
    x = work.x
    activated = work.activated if shape.activation == _SWIGLU else work.inner
    task = _count_up(work.counters, _CLAIMED)
    while task < len(work.cache) * _PHASES * parts:
        part = task % parts
        layer, phase = divmod(task // parts, _PHASES)
        rows = _share(len(x), part, parts)
        _wait_for(work.counters, task - part)
        if phase in (_NORM, _SECOND_NORM):
            # The branch's input is taken, so the bias of its end can join the residual already.
            second = int(phase == _SECOND_NORM)
            norm = norms[0][layer, second]
            normalise(work.normalised[rows], x[rows], norm, shape.centres, shape.epsilon)
            add_bias(x[rows], biases[1 + 2 * second][layer])
        elif phase in (_QKV, _INNER):
            kind, out = (0, work.qkv) if phase == _QKV else (2, work.inner)
            bias, weights = biases[kind][layer], panels[kind][layer]
            rectify = phase == _INNER and shape.activation == _RELU
            _multiply(out, bias, work.normalised, weights, product, rectify, part, parts)
        elif phase in (_OUT, _OUTER):
            kind, branch = (1, work.mixed) if phase == _OUT else (3, activated)
            _multiply(x, x, branch, panels[kind][layer], product, False, part, parts)
        elif phase == _KEEP:
            _keep(shape, norms[1][layer], work, work.cache[layer], rows)
        elif phase == _ATTEND:
            _attend(shape, work, work.cache[layer], space, part, parts)
        elif shape.activation == _SWIGLU:
            gate(activated[rows], work.inner[rows])
        elif shape.activation == _GELU:
            _gelu(activated[rows])
        _count_up(work.counters, _DONE)
        task = _count_up(work.counters, _CLAIMED)
