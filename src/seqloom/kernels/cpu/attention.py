"""Attention by compiled loops over sequences and heads, which spend nothing on padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqloom.data.layout import Indices, RowMajor
from seqloom.kernels.cpu.dropout import dropout
from seqloom.kernels.cpu.kernel import as_arrays
from seqloom.kernels.cpu.products.instructions import Precision
from seqloom.kernels.cpu.products.tiles import micro_kernel

_MOST_KEPT = 2**22
"""Of a layer's weights of attention. More are computed again for the gradient."""


def attend_ragged(
    inputs: Sequence[Tensor],
    queries: RowMajor,
    keys: RowMajor,
    heads: int,
    causal: bool,
    rate: float,
    biases: Tensor | None = None,
) -> Tensor:
    options = heads, causal, rate, biases, torch.is_grad_enabled()
    return _Ragged.apply(queries, keys, *options, *inputs)


def attend_at_places(
    q: Tensor, k: Tensor, v: Tensor, places: Indices, heads: int, biases: Tensor | None
) -> Tensor:
    out = q.new_empty(q.shape)
    space = _kernels().workspace(0, 1, places.shape[1])
    _kernels().at_places(
        *as_arrays((out, q, k, v)), places, heads, space, unscaled(biases, q.shape[1] // heads)
    )
    return out


def unscaled(biases: Tensor | None, head_size: int) -> Any:
    """Give biases by distance the form in which the loops take them."""
    if biases is None:
        return np.empty((0, 0), np.float32)
    return np.ascontiguousarray(biases.numpy(force=True) * head_size**0.5)


class _Ragged(torch.autograd.Function):
    """Attends for one sequence and head at a time, which is little enough to stay in the cache."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: RowMajor,
        keys: RowMajor,
        heads: int,
        causal: bool,
        rate: float,
        biases: Tensor | None,
        differentiate: bool,
        *inputs: Tensor,
    ) -> Tensor:
        kernels = _kernels()
        inputs = tuple(x if x.stride(1) == 1 else x.contiguous() for x in inputs)
        q, k, v = _separated(as_arrays(inputs))
        weight_count = heads * int(queries.lengths @ kernels.padded(keys.lengths))
        is_kept = rate or (differentiate and weight_count <= _MOST_KEPT)
        weights = inputs[0].new_empty(weight_count if is_kept else 0)
        dropout_mask = dropout(torch.ones_like(weights), rate) if rate else weights[:0]
        ctx.save_for_backward(weights, dropout_mask, *inputs)
        out = weights.new_empty(q.shape)
        arrays = out.numpy(), q, k, v, *as_arrays((weights, dropout_mask))
        by_distance = unscaled(biases, q.shape[1] // heads)
        ctx.layouts, ctx.heads, ctx.causal = (queries, keys), heads, causal
        ctx.by_distance, ctx.weight_count = by_distance, weight_count
        kernels.forward(*arrays, *_arrangement(q, queries, keys, heads), causal, by_distance)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        weights, dropout_mask, *inputs = ctx.saved_tensors
        qkv = _separated(as_arrays(tuple(inputs)))
        queries, keys = ctx.layouts
        rest = *_arrangement(d_out, queries, keys, ctx.heads), ctx.causal
        if len(weights) < ctx.weight_count:
            weights, out = d_out.new_empty(ctx.weight_count), d_out.new_empty(d_out.shape)
            again = out.numpy(), *qkv, *as_arrays((weights, dropout_mask))
            _kernels().forward(*again, *rest, ctx.by_distance)
        d_inputs = tuple(x.new_empty(x.shape) for x in inputs)
        arrays = (
            *_separated(as_arrays(d_inputs)),
            np.ascontiguousarray(d_out.numpy(force=True)),
            *qkv,
            *as_arrays((weights, dropout_mask)),
        )
        _kernels().backward(*arrays, *rest)
        return *[None] * 7, *d_inputs


def _separated(inputs: Sequence[Any]) -> list[Any]:
    """Return views of the queries, the keys and the values."""
    width = sum(x.shape[1] for x in inputs) // 3
    return [x[:, first : first + width] for x in inputs for first in range(0, x.shape[1], width)]


def _arrangement(q: Any, queries: RowMajor, keys: RowMajor, heads: int) -> tuple[Any, ...]:
    """Return the arguments that both kernels take after their tensors."""
    space = _kernels().workspace(q.shape[1] // heads, queries.longest, keys.longest)
    return queries.offsets, keys.offsets, heads, micro_kernel(Precision.FLOAT32).address, space


def _kernels() -> Any:
    """Import the kernels on first use, because importing them compiles them."""
    from seqloom.kernels.cpu import attention_loops

    return attention_loops
