"""BERT's layers when they only answer, in three compiled calls each.

All but attention is done for a band of rows at a time, which stays in the cache from one product to
the next. `EncoderLayer` in `nn/transformer_blocks.py` is the reference.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqloom.data.layout import Indices, RowMajor
from seqloom.kernels.cpu import attention_loops
from seqloom.kernels.cpu.kernel import each_block, exp, helper, larger
from seqloom.kernels.cpu.norm import gain_and_shift, normalise
from seqloom.kernels.cpu.products import Packed, Precision, pack
from seqloom.kernels.cpu.products.blocks import add_bias, by_weights, even_step
from seqloom.kernels.cpu.products.threads import in_parts
from seqloom.kernels.cpu.products.tiles import micro_kernel
from seqloom.kernels.numba_internals import jit

_BAND_ROWS = 96
_ROWS_OF_A_THREAD = 24  # with fewer, reading all the weights once more costs what it saves


class _Linear(NamedTuple):
    weight: Packed
    bias: Any


class _Layer(NamedTuple):
    qkv: _Linear
    out: _Linear
    inner: _Linear
    outer: _Linear
    norms: Any  # (sublayers, gain and shift, width)
    epsilon: float


class CompiledEncoder:
    """Post-norm layers with biases and GELU, whose heads are whole blocks."""

    def __init__(self, layers: Iterable[Any], heads: int) -> None:
        self._layers = list(map(_packed, layers))
        self._heads = heads

    def __call__(self, inputs: Tensor, layout: RowMajor, places: Indices | None) -> Tensor:
        """Overwrite (positions, width) with the output, or return only its rows at `places`."""
        x = inputs.numpy()
        qkv, mixed = np.empty((len(x), 3 * x.shape[1]), np.float32), np.empty_like(x)
        cost = 2 * x.size * layout.longest
        for layer in self._layers:
            _by_rows(_project, layer, qkv, x)
            in_parts(partial(self._attend, mixed, qkv, layout), self._heads, 1, cost)
            if places is not None and layer is self._layers[-1]:
                x, mixed = x[places], mixed[places]
            _by_rows(_finish, layer, x, mixed)
        return torch.from_numpy(x)

    def _attend(self, mixed: Any, qkv: Any, layout: RowMajor, heads: slice) -> None:
        size = mixed.shape[1] // self._heads
        columns = slice(heads.start * size, heads.stop * size)
        q, k, v = qkv.reshape(len(qkv), 3, -1)[:, :, columns].swapaxes(0, 1)
        space = attention_loops.workspace(size, layout.longest, layout.longest)
        kernel = micro_kernel(Precision.FLOAT32).address
        offsets = layout.offsets
        _attend(mixed[:, columns], q, k, v, offsets, heads.stop - heads.start, kernel, space)


def _packed(layer: Any) -> _Layer:
    attention, block = layer.attention, layer.feed_forward
    qkv, out, inner, outer = (
        _Linear(pack(x.weight.T), x.bias.numpy(force=True)[None])
        for x in (attention.qkv, attention.out, block.inner, block.out)
    )
    norms = np.stack([gain_and_shift(attention.norm), gain_and_shift(block.norm)])
    return _Layer(qkv, out, inner, outer, norms, attention.shape.epsilon)


def _by_rows(kernel: Callable[..., None], layer: _Layer, out: Any, x: Any) -> None:
    cost = x.size * layer.inner.bias.size
    in_parts(lambda rows: kernel(layer, out[rows], x[rows]), len(x), _ROWS_OF_A_THREAD, cost)


@jit(error_model="numpy", counts_references=False)
def _gelu(x: Any) -> None:
    """The normal distribution's tail is by formula 26.2.17 of Abramowitz and Stegun (1964)."""
    for r in range(len(x)):
        for u in each_block(x):
            size = larger(x[r, u], 0 - x[r, u])
            t = 1 / (1 + size * 0.2316419)
            series = (t * 1.330274429 - 1.821255978) * t + 1.781477937
            series = ((series * t - 0.356563782) * t + 0.319381530) * t
            tail = exp(size * size * -0.5) * 0.3989422804014327 * series
            x[r, u] = larger(x[r, u], 0) - size * tail


@helper
def _add_branch(x: Any, branch: Any, linear: Any, norm: Any, epsilon: float) -> None:
    add_bias(x, linear.bias)
    by_weights(x, x, branch, linear.weight, False)
    normalise(x, x, norm, True, epsilon)


@jit()
def _project(layer: Any, qkv: Any, x: Any) -> None:
    step = even_step(len(x), _BAND_ROWS, 1)
    for first in range(0, len(x), step):
        band = slice(first, first + step)
        by_weights(qkv[band], layer.qkv.bias, x[band], layer.qkv.weight, False)


@jit(f"void({'f4[:, :], ' * 4}i8[::1], i8, i8, {attention_loops.SPACE})")
def _attend(
    mixed: Any, q: Any, k: Any, v: Any, offsets: Any, heads: int, kernel: int, space: Any
) -> None:
    none, no_biases = np.empty(0, np.float32), np.empty((0, 0), np.float32)
    attention_loops.forward(
        mixed, q, k, v, none, none, offsets, offsets, heads, kernel, space, False, no_biases
    )


@jit()
def _finish(layer: Any, x: Any, mixed: Any) -> None:
    """Add what attention has mixed, and then the feed-forward block's branch."""
    step = even_step(len(x), _BAND_ROWS, 1)
    buffer = np.empty((step, layer.inner.bias.size), np.float32)
    for first in range(0, len(x), step):
        y = x[first : first + step]
        inner = buffer[: len(y)]
        _add_branch(y, mixed[first : first + step], layer.out, layer.norms[0], layer.epsilon)
        by_weights(inner, layer.inner.bias, y, layer.inner.weight, False)
        _gelu(inner)
        _add_branch(y, inner, layer.outer, layer.norms[1], layer.epsilon)
