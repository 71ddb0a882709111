"""Scaled dot-product attention between sequences that lie one after another, without padding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.arrays import Ints
from seqloom.data.layout import RowMajor
from seqloom.nn.dropout import dropout
from seqloom.nn.indexing import pad, take, to_device, unpad
from seqloom.nn.kernel import compiles
from seqloom.nn.simd import VECTOR_WIDTH


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: RowMajor,
    keys: RowMajor,
    heads: int = 1,
    causal: bool = False,
    rate: float = 0.0,
) -> Tensor:
    """Each sequence's queries attend to its own keys. `rate` is the dropout of the weights."""
    if compiles(q) and compiles(k) and compiles(v) and q.shape[1] // heads % VECTOR_WIDTH == 0:
        return _Ragged.apply(q, k, v, queries, keys, heads, causal, rate, torch.is_grad_enabled())
    if q.is_cuda and not rate and _suits_flash(q, k, v, queries, heads):
        return _attend_flash(q, k, v, queries, keys, heads, causal)
    return attend_padded(q, k, v, queries, keys, heads, causal, rate)


def attend_at(q: Tensor, k: Tensor, v: Tensor, places: Ints, heads: int) -> Tensor:
    """Each query attends to the keys that its row of `places` lists. This has no gradient."""
    if compiles(q) and compiles(k) and compiles(v):
        out = q.new_zeros(q.shape)
        _kernels().at_places(*_arrays(out, q, k, v), places, heads)
        return out
    rows, count = places.shape
    layouts = RowMajor(np.ones(rows)), RowMajor(np.full(rows, count))
    return attend(q, take(k, places.ravel()), take(v, places.ravel()), *layouts, heads)


def attend_padded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: RowMajor,
    keys: RowMajor,
    heads: int = 1,
    causal: bool = False,
    rate: float = 0.0,
) -> Tensor:
    """The same on padded copies: the reference, and the path for other devices and types."""
    if rate and q.is_cpu:  # PyTorch would draw the mask from a generator that all lanes share
        weights = dropout(attention_weights(q, k, queries, keys, heads, causal), rate)
        mixed = weights @ _by_head(v, keys, heads)
    else:
        mask = None if causal else to_device(keys.mask, q.device)[:, None, None]
        padded = _by_head(q, queries, heads), _by_head(k, keys, heads), _by_head(v, keys, heads)
        mixed = F.scaled_dot_product_attention(*padded, mask, rate, is_causal=causal)
    return unpad(mixed.transpose(1, 2), queries).flatten(1)


def attention_weights(
    q: Tensor, k: Tensor, queries: RowMajor, keys: RowMajor, heads: int = 1, causal: bool = False
) -> Tensor:
    """As (sequence, head, query, key)."""
    scores = _by_head(q, queries, heads) @ _by_head(k, keys, heads).mT / (q.shape[1] / heads) ** 0.5
    visible = np.tri(keys.longest, dtype=bool) if causal else keys.mask[:, None, None]
    return scores.masked_fill(to_device(~visible, q.device), -torch.inf).softmax(-1)


def _suits_flash(q: Tensor, k: Tensor, v: Tensor, queries: RowMajor, heads: int) -> bool:
    size, halved = q.shape[1] // heads, q.dtype == k.dtype == v.dtype and q.itemsize == 2
    recent = (
        torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(q.device)[0] >= 8
    )
    return halved and recent and size % 8 == 0 and size <= 128 and bool(queries.lengths.all())


def _attend_flash(
    q: Tensor, k: Tensor, v: Tensor, queries: RowMajor, keys: RowMajor, heads: int, causal: bool
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # slow to import

    q, k, v = (x.unflatten(1, (heads, -1)).contiguous() for x in (q, k, v))
    ends = (to_device(layout.offsets.astype(np.int32), q.device) for layout in (queries, keys))
    window = (-1, 0 if causal else -1)
    mixed: Any = varlen_attn(
        q, k, v, next(ends), next(ends), queries.longest, keys.longest, window_size=window
    )
    return mixed.flatten(1)


def _by_head(x: Tensor, layout: RowMajor, heads: int) -> Tensor:
    return pad(x.unflatten(1, (heads, -1)), layout).transpose(1, 2)


class _Ragged(torch.autograd.Function):
    """One sequence and head at a time, each small enough to stay in the nearest cache."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        queries: RowMajor,
        keys: RowMajor,
        heads: int,
        causal: bool,
        rate: float,
        differentiate: bool,
    ) -> Tensor:
        q, k, v = (x if x.stride(1) == 1 else x.contiguous() for x in (q, k, v))
        cells = queries.lengths * (-(-keys.lengths // VECTOR_WIDTH) * VECTOR_WIDTH)
        keep_all = differentiate or rate > 0
        weights = q.new_empty(int(cells.sum() * heads if keep_all else cells.max()))
        kept = dropout(torch.ones_like(weights), rate) if rate else weights[:0]
        out = q.new_zeros(q.shape)
        ctx.shape = queries.offsets, keys.offsets, heads
        _kernels().forward(
            *_arrays(out, q, k, v), weights.numpy(), kept.numpy(), *ctx.shape, causal, keep_all
        )
        ctx.save_for_backward(q, k, v, weights, kept)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, weights, kept = ctx.saved_tensors
        gradients = [x.new_zeros(x.shape) for x in (q, k, v)]
        _kernels().backward(
            *_arrays(*gradients, d_out.contiguous(), q, k, v),
            weights.numpy(),
            kept.numpy(),
            *ctx.shape,
        )
        return *gradients, *[None] * 6


def _kernels() -> Any:
    """Importing them compiles them, which is wasted where they are never run."""
    from seqloom.nn import attention_kernels

    return attention_kernels


def _arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.detach().numpy() for tensor in tensors]
