"""One step of search through a Transformer's decoder, as a single compiled call on one thread.

A step has few rows, so in tensor operations much of its time would go to the interpreter, which
all lanes share. `Decoder.step` in `nn/transformer.py` is the reference.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from seqloom.data.layout import Indices, RowMajor
from seqloom.kernels.cpu import attention_loops
from seqloom.kernels.cpu.attention import unscaled
from seqloom.kernels.cpu.kernel import each_block, helper
from seqloom.kernels.cpu.norm import gain_and_shift, normalise
from seqloom.kernels.cpu.products import Precision
from seqloom.kernels.cpu.products.blocks import add_bias, by_packed
from seqloom.kernels.cpu.products.tiles import micro_kernel
from seqloom.kernels.cpu.rotation import factor_table, length_for, rotate
from seqloom.kernels.cpu.stacks.phases import (
    CROSS_OUT,
    CROSS_QUERY,
    INNER,
    OUT,
    OUTER,
    QKV,
    LayerWeights,
    stacked,
)
from seqloom.kernels.numba_internals import jit

_SUBLAYERS = (0, QKV, OUT), (2, CROSS_QUERY, CROSS_OUT), (1, INNER, OUTER)
"""In the order in which they run, each one's norm, first product and last product."""


class _Shape(NamedTuple):
    heads: int
    pre_norm: bool
    rotary: bool
    centres: bool
    epsilon: float
    kernel: int
    last_norm: Any


class _Work(NamedTuple):
    caches: Any
    places: Any
    memories: Any
    targets: Any
    sources: Any
    times: Any
    factors: Any
    biases: Any


class CompiledDecoder:
    """Layers with a ReLU, whose heads are whole blocks. Their weights are packed once."""

    def __init__(self, decoder: Any, precision: Precision) -> None:
        attention = decoder.layers[0].self_attention
        shape = attention.shape
        head_size = shape.width // shape.heads

        @lru_cache
        def tables(length: int) -> tuple[Any, Any]:
            biases = (layer.self_attention.biases(length) for layer in decoder.layers)
            by_layer = np.array([unscaled(own, head_size) for own in biases])
            return factor_table(length, head_size), by_layer

        self._tables = tables
        self._shape = _Shape(
            *(shape.heads, shape.pre_norm, shape.rotary, not shape.rms, shape.epsilon),
            micro_kernel(Precision.FLOAT32).address,
            gain_and_shift(decoder.norm if shape.pre_norm else attention.norm),
        )
        layers = map(LayerWeights.of, decoder.layers)
        self._weights = stacked(layers, len(decoder.layers), precision)

    def step(
        self,
        y: Tensor,
        caches: Tensor,
        places: Indices,
        memories: Tensor,
        targets: RowMajor,
        sources: RowMajor,
    ) -> Tensor:
        """Take `y` through the layers in place."""
        rows, length = places.shape
        head_size = y.shape[1] // self._shape.heads
        times = np.full(rows, length - 1)
        work = _Work(
            *(caches.numpy(), places, memories.numpy(), targets.offsets, sources.offsets, times),
            *self._tables(length_for(times)),
        )
        space = attention_loops.workspace(head_size, targets.longest, max(sources.longest, length))
        _step(self._shape, self._weights, y.numpy(), work, space)
        return y


@helper
def _attend_to_target(shape: Any, work: Any, layer: int, qkv: Any, out: Any, space: Any) -> None:
    width, cache = out.shape[1], work.caches[layer]
    if shape.rotary:
        rotate(qkv, qkv, work.times, work.factors, 1.0)
    keys_values = qkv[:, width:]
    for r in range(len(qkv)):
        for u in each_block(cache):
            cache[work.places[r, -1], u] = keys_values[r, u]
    q, k, v = qkv[:, :width], cache[:, :width], cache[:, width:]
    attention_loops.at_places(out, q, k, v, work.places, shape.heads, space, work.biases[layer])


@helper
def _attend_to_source(shape: Any, work: Any, layer: int, q: Any, out: Any, space: Any) -> None:
    width, memory = out.shape[1], work.memories[layer]
    k, v, heads, kernel = memory[:, :width], memory[:, width:], shape.heads, shape.kernel
    none, no_biases = np.empty(0, np.float32), np.empty((0, 0), np.float32)
    attention_loops.forward(
        out, q, k, v, none, none, work.targets, work.sources, heads, kernel, space, False, no_biases
    )


@jit()
def _step(shape: Any, stack: Any, y: Any, work: Any, space: Any) -> None:
    buffer, precision, kernel = np.empty_like(y), stack.precision, stack.kernel
    for layer in range(len(work.caches)):
        for place, first, last in _SUBLAYERS:
            norm, bias = stack.norms[layer, place], stack.biases[first][layer]
            x, branch = y, np.empty((len(y), bias.shape[1]), np.float32)
            if shape.pre_norm:
                x = buffer
                normalise(x, y, norm, shape.centres, shape.epsilon)
            weights = stack.panels[first][layer]
            by_packed(branch, bias, x, weights, precision, kernel, first == INNER, False)
            if first == QKV:
                _attend_to_target(shape, work, layer, branch, buffer, space)
            elif first == CROSS_QUERY:
                _attend_to_source(shape, work, layer, branch, buffer, space)
            add_bias(y, stack.biases[last][layer])
            x = branch if first == INNER else buffer
            by_packed(y, y, x, stack.panels[last][layer], precision, kernel, False, False)
            if not shape.pre_norm:
                normalise(y, y, norm, shape.centres, shape.epsilon)
    if shape.pre_norm:
        normalise(y, y, shape.last_norm, shape.centres, shape.epsilon)
