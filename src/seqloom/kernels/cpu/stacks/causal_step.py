"""Some more tokens through all the layers of a causal model and its output layer, in `phases`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from seqloom.data.layout import Floats, Indices
from seqloom.kernels.cpu import attention_loops
from seqloom.kernels.cpu.gating import gate
from seqloom.kernels.cpu.kernel import each_block, tanh
from seqloom.kernels.cpu.norm import normalise
from seqloom.kernels.cpu.products import Packed, Precision
from seqloom.kernels.cpu.products.blocks import add_bias
from seqloom.kernels.cpu.products.forking import fork
from seqloom.kernels.cpu.products.threads import fork_in_threads
from seqloom.kernels.cpu.rotation import turn
from seqloom.kernels.cpu.stacks.phases import (
    INNER,
    OUT,
    OUTER,
    QKV,
    LayerWeights,
    claim,
    finish,
    multiply_share,
    new_counters,
    share,
    stacked,
)
from seqloom.kernels.numba_internals import jit

ACTIVATIONS = ("relu", "gelu_new", "swiglu")

_RELU, _GELU, _SWIGLU = range(len(ACTIVATIONS))
_NORM, _QKV, _KEEP, _ATTEND, _OUT, _SECOND_NORM, _INNER, _ACTIVATE, _OUTER, _PHASES = range(10)


class Shape(NamedTuple):
    heads: int
    key_heads: int
    head_size: int
    ffn: int
    activation: int
    centres: bool
    epsilon: float
    tokens: int


class _Work(NamedTuple):
    """What the threads share. Each matrix has a row for each token, or each that is wanted."""

    x: Any
    normalised: Any
    qkv: Any
    mixed: Any
    inner: Any
    activated: Any
    logits: Any
    cache: Any
    places: Any
    sequences: Any
    times: Any
    wanted: Any
    factors: Any
    counters: Any


class CompiledStack:
    """Pre-norm layers whose weights are packed once."""

    def __init__(
        self, layers: Iterable[LayerWeights], count: int, shape: Shape, norm: Any, output: Packed
    ) -> None:
        self._weights = stacked(layers, count, Precision(output.precision))
        self._fixed = shape, self._weights, (norm, output.panels, np.zeros((1, shape.tokens), "f"))
        qkv, width, inner, _ = (bias.shape[2] for bias in self._weights.biases)
        self._widths = width, qkv, shape.heads * shape.head_size, inner, shape.ffn
        self._tokens = shape.tokens

    def step(self, x: Floats, cache: Floats, where: tuple[Indices, ...], factors: Any) -> Floats:
        """Take `x` through the layers in place. `PlainStack.step` is the reference."""
        buffers = [np.empty((len(x), width), np.float32) for width in self._widths]
        logits = np.empty((len(where[-1]), self._tokens), np.float32)
        work = _Work._make([x, *buffers, logits, cache, *where, factors, new_counters()])
        fork_in_threads(_fork, self._weights.most_threads(x), *self._fixed, work)
        return logits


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
def _predict(
    shape: Any, end: Any, work: Any, product: Any, phase: int, part: int, parts: int
) -> None:
    """Take the wanted rows through the last norm, and in the next phase the output layer."""
    norm, panels, no_bias = end
    ends = work.normalised[: len(work.wanted)]
    if phase == _NORM:
        for r in range(part, len(ends), parts):
            row = work.x[work.wanted[r] : work.wanted[r] + 1]
            normalise(ends[r : r + 1], row, norm, shape.centres, shape.epsilon)
    elif len(ends):
        multiply_share(work.logits, no_bias, ends, panels, product, False, part, parts)


@jit()
def _claim_tasks(_: int, parts: int, shape: Any, stack: Any, end: Any, work: Any) -> None:
    space = attention_loops.workspace(0, 1, work.places.shape[1])
    x, panels, biases, product = work.x, stack.panels, stack.biases, (stack.precision, stack.kernel)
    activated = work.activated if shape.activation == _SWIGLU else work.inner
    while True:
        number, part = claim(work.counters, len(work.cache) * _PHASES + 2, parts)
        if number < 0:
            return
        layer, phase = divmod(number, _PHASES)
        rows = share(len(x), part, parts)
        if layer == len(work.cache):
            _predict(shape, end, work, product, phase, part, parts)
        elif phase in (_NORM, _SECOND_NORM):
            # The branch's input is taken, so the bias of its end can join the residual already.
            second = int(phase == _SECOND_NORM)
            norm = stack.norms[layer, second]
            normalise(work.normalised[rows], x[rows], norm, shape.centres, shape.epsilon)
            add_bias(x[rows], biases[OUTER if second else OUT][layer])
        elif phase in (_QKV, _INNER):
            kind, out = (QKV, work.qkv) if phase == _QKV else (INNER, work.inner)
            bias, weights = biases[kind][layer], panels[kind][layer]
            rectify = phase == _INNER and shape.activation == _RELU
            multiply_share(out, bias, work.normalised, weights, product, rectify, part, parts)
        elif phase in (_OUT, _OUTER):
            kind, branch = (OUT, work.mixed) if phase == _OUT else (OUTER, activated)
            multiply_share(x, x, branch, panels[kind][layer], product, False, part, parts)
        elif phase == _KEEP:
            _keep(shape, stack.head_norms[layer], work, work.cache[layer], rows)
        elif phase == _ATTEND:
            _attend(shape, work, work.cache[layer], space, part, parts)
        elif shape.activation == _SWIGLU:
            gate(activated[rows], work.inner[rows])
        elif shape.activation == _GELU:
            _gelu(activated[rows])
        finish(work.counters)


@jit()
def _fork(team: int, part: int, parts: int, args: Any) -> bool:
    return fork(_claim_tasks, team, part, parts, args)
