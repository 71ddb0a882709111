"""A stack of Transformer layers that only answers, as a single compiled call on one thread.

A step of search or a short text has few rows, so in tensor operations much of its time would go to
the interpreter, which all lanes share. The modules of `nn/transformer.py` are the reference.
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
_NONE = np.empty((0, 0, 0), np.float32)
_NO_PLACES = np.empty((0, 0), np.int64)


class _Shape(NamedTuple):
    heads: int
    pre_norm: bool
    rotary: bool
    centres: bool
    epsilon: float
    kernel: int
    causal: bool
    last_norms: Any
    """One, or none if each layer ends in its own."""


class _Work(NamedTuple):
    """Without `caches` the rows are whole sequences, and without `memories` there is no source."""

    caches: Any
    places: Any
    memories: Any
    targets: Any
    sources: Any
    times: Any
    factors: Any
    biases: Any


class CompiledLayers:
    """Layers with a ReLU, whose heads are whole blocks. Their weights are packed once."""

    def __init__(self, stack: Any, causal: bool, precision: Precision) -> None:
        """The `stack` has its `layers`, and the `norm` after them."""
        attentions = [next(layer.children()) for layer in stack.layers]
        shape = attentions[0].shape
        head_size = shape.width // shape.heads

        @lru_cache
        def tables(length: int) -> tuple[Any, Any]:
            biases = [unscaled(x.biases(length, causal), head_size) for x in attentions]
            return factor_table(length, head_size), np.array(biases)

        self._tables = tables
        self._shape = _Shape(
            *(shape.heads, shape.pre_norm, shape.rotary, not shape.rms, shape.epsilon),
            micro_kernel(Precision.FLOAT32).address,
            causal,
            gain_and_shift(stack.norm)[None] if shape.pre_norm else _NONE,
        )
        self._weights = stacked(map(LayerWeights.of, stack.layers), len(stack.layers), precision)

    def __call__(
        self, x: Tensor, layout: RowMajor, memories: Tensor | None = None, *sources: RowMajor
    ) -> Tensor:
        """Take whole sequences through the layers and the last norm."""
        keys = _NONE, _NO_PLACES, _NONE if memories is None else memories.numpy()
        return self._run(x.clone(), keys, layout.times, layout, *sources or [layout])

    def step(
        self,
        y: Tensor,
        caches: Tensor,
        places: Indices,
        memories: Tensor,
        targets: RowMajor,
        sources: RowMajor,
    ) -> Tensor:
        """Compute `Decoder.step` in place."""
        times = np.full(len(places), places.shape[1] - 1)
        return self._run(y, (caches.numpy(), places, memories.numpy()), times, targets, sources)

    def _run(
        self, x: Tensor, keys: Any, times: Indices, targets: RowMajor, sources: RowMajor
    ) -> Tensor:
        tables = self._tables(length_for(times))
        work = _Work._make([*keys, targets.offsets, sources.offsets, times, *tables])
        most_keys = max(sources.longest, targets.longest, work.places.shape[1])
        sizes = x.shape[1] // self._shape.heads, targets.longest, most_keys
        _through(self._shape, self._weights, x.numpy(), work, sizes)
        return x


@helper
def _attend(shape: Any, out: Any, inputs: Any, offsets: Any, space: Any, *options: Any) -> None:
    """Attend to whole sequences. The options are whether that is causal, and the biases."""
    (q, keys_values), width, none = inputs, out.shape[1], np.empty(0, np.float32)
    k, v = keys_values[:, :width], keys_values[:, width:]
    attention_loops.forward(
        out, q, k, v, none, none, *offsets, shape.heads, shape.kernel, space, *options
    )


@helper
def _attend_to_target(shape: Any, work: Any, layer: int, qkv: Any, out: Any, space: Any) -> None:
    width, biases = out.shape[1], work.biases[layer]
    if shape.rotary:
        rotate(qkv, qkv, work.times, work.factors, 1.0)
    q, keys_values = qkv[:, :width], qkv[:, width:]
    if not len(work.caches):
        offsets = work.targets, work.targets
        return _attend(shape, out, (q, keys_values), offsets, space, shape.causal, biases)
    cache = work.caches[layer]
    for r in range(len(qkv)):
        for u in each_block(cache):
            cache[work.places[r, -1], u] = keys_values[r, u]
    k, v = cache[:, :width], cache[:, width:]
    return attention_loops.at_places(out, q, k, v, work.places, shape.heads, space, biases)


@jit()
def _through(shape: Any, stack: Any, y: Any, work: Any, sizes: Any) -> None:
    space = attention_loops.workspace(*sizes)
    buffer, precision, kernel = np.empty_like(y), stack.precision, stack.kernel
    for layer in range(len(stack.norms)):
        for place, first, last in _SUBLAYERS:
            if first == CROSS_QUERY and not len(work.memories):
                continue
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
                inputs, offsets = (branch, work.memories[layer]), (work.targets, work.sources)
                _attend(shape, buffer, inputs, offsets, space, False, work.biases[layer, :0])
            add_bias(y, stack.biases[last][layer])
            x = branch if first == INNER else buffer
            by_packed(y, y, x, stack.panels[last][layer], precision, kernel, False, False)
            if not shape.pre_norm:
                normalise(y, y, norm, shape.centres, shape.epsilon)
    for norm in shape.last_norms:
        normalise(y, y, norm, shape.centres, shape.epsilon)
