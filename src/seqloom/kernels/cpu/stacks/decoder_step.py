"""One step of search through a Transformer's decoder layer, as a single compiled call.

A step has few rows, so in tensor operations much of its time would go to the interpreter, which
all lanes share. `DecoderLayer.step` in `nn/transformer.py` is the reference.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from seqloom.data.layout import Indices, RowMajor
from seqloom.kernels.cpu import attention_loops
from seqloom.kernels.cpu.attention import unscaled
from seqloom.kernels.cpu.kernel import each_block, helper
from seqloom.kernels.cpu.norm import bias_of, gain_and_shift, normalise
from seqloom.kernels.cpu.products import Packed, Precision, pack
from seqloom.kernels.cpu.products.blocks import add_bias, by_packed
from seqloom.kernels.cpu.products.tiles import micro_kernel
from seqloom.kernels.cpu.rotation import rotate, rotation_factors
from seqloom.kernels.numba_internals import jit


class _Layer(NamedTuple):
    heads: int
    pre_norm: bool
    rotary: bool
    centres: bool
    epsilon: float
    norms: Any  # (sublayers, gain and shift, width)
    qkv: Packed
    self_out: Packed
    query: Packed
    cross_out: Packed
    inner: Packed
    outer: Packed
    inner_bias: Any
    outer_bias: Any


class CompiledLayer:
    """A decoder layer with a ReLU and no biases in its attention, whose heads are whole blocks."""

    def __init__(self, own: Any, cross: Any, feed_forward: Any) -> None:
        shape = own.shape
        self._biases = own.biases
        linears = own.qkv, own.out, cross.query, cross.out, feed_forward.inner, feed_forward.out
        self._layer = _Layer._make(
            [
                *(shape.heads, shape.pre_norm, shape.rotary, not shape.rms, shape.epsilon),
                np.stack([gain_and_shift(part.norm) for part in (own, cross, feed_forward)]),
                *(pack(linear.weight.T) for linear in linears),
                *(bias_of(linear).numpy(force=True)[None] for linear in linears[-2:]),
            ]
        )

    def step(
        self,
        y: Tensor,
        cache: Tensor,
        places: Indices,
        memory: Tensor,
        targets: RowMajor,
        sources: RowMajor,
    ) -> Tensor:
        """Take `y` through the layer in place."""
        head_size = y.shape[1] // self._layer.heads
        times = np.full(len(y), places.shape[1] - 1)
        most_keys = max(sources.longest, places.shape[1])
        _step(
            self._layer,
            y.numpy(),
            cache.numpy(),
            places,
            (times, rotation_factors(times, head_size)),
            unscaled(self._biases(places.shape[1]), head_size),
            memory.numpy(),
            (targets.offsets, sources.offsets),
            micro_kernel(Precision.FLOAT32).address,
            attention_loops.workspace(head_size, targets.longest, most_keys),
        )
        return y


@helper
def _linear(out: Any, addend: Any, x: Any, weight: Any, rectify: bool) -> None:
    by_packed(out, addend, x, weight.panels, weight.precision, weight.kernel, rectify, False)


@helper
def _branch_input(layer: Any, sublayer: int, y: Any, buffer: Any) -> Any:
    if not layer.pre_norm:
        return y
    normalise(buffer, y, layer.norms[sublayer], layer.centres, layer.epsilon)
    return buffer


@helper
def _add_branch(layer: Any, sublayer: int, y: Any, branch: Any, weight: Any) -> None:
    _linear(y, y, branch, weight, False)
    if not layer.pre_norm:
        normalise(y, y, layer.norms[sublayer], layer.centres, layer.epsilon)


@jit()
def _step(
    layer: Any,
    y: Any,
    cache: Any,
    places: Any,
    rotation: Any,
    biases: Any,
    memory: Any,
    offsets: Any,
    kernel: int,
    space: Any,
) -> None:
    rows, width = y.shape
    heads = layer.heads
    zeros = np.zeros((1, 3 * width), np.float32)
    no_biases = np.empty((0, 0), np.float32)
    nothing = zeros[0, :0]
    buffer = np.empty_like(y)

    qkv = np.empty((rows, 3 * width), np.float32)
    _linear(qkv, zeros, _branch_input(layer, 0, y, buffer), layer.qkv, False)
    if layer.rotary:
        rotate(qkv, qkv, rotation[0], rotation[1], 1.0)
    q, keys_values = qkv[:, :width], qkv[:, width:]
    for r in range(rows):
        for u in each_block(cache):
            cache[places[r, -1], u] = keys_values[r, u]
    k, v = cache[:, :width], cache[:, width:]
    attention_loops.at_places(buffer, q, k, v, places, heads, space, biases)
    _add_branch(layer, 0, y, buffer, layer.self_out)

    _linear(q, zeros, _branch_input(layer, 1, y, buffer), layer.query, False)
    k, v = memory[:, :width], memory[:, width:]
    attention_loops.forward(
        buffer,
        q,
        k,
        v,
        nothing,
        nothing,
        offsets[0],
        offsets[1],
        heads,
        kernel,
        space,
        False,
        no_biases,
    )
    _add_branch(layer, 1, y, buffer, layer.cross_out)

    inner = np.empty((rows, layer.inner_bias.shape[1]), np.float32)
    _linear(inner, layer.inner_bias, _branch_input(layer, 2, y, buffer), layer.inner, True)
    add_bias(y, layer.outer_bias)
    _add_branch(layer, 2, y, inner, layer.outer)
