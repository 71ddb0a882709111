"""Scaled dot-product attention between sequences that lie one after another, without padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.arrays import Indices
from seqloom.data.layout import RowMajor
from seqloom.nn.devices import on_cpu
from seqloom.nn.dropout import dropout
from seqloom.nn.indexing import pad, take, to_device, unpad
from seqloom.nn.kernel import compiles
from seqloom.nn.products.instructions import Precision
from seqloom.nn.products.tiles import micro_kernel
from seqloom.nn.simd import VECTOR_WIDTH


def attend(
    inputs: Sequence[Tensor],
    queries: RowMajor,
    keys: RowMajor,
    heads: int = 1,
    causal: bool = False,
    rate: float = 0.0,
) -> Tensor:
    """Let each sequence's queries attend to its own keys. `rate` is the dropout of the weights.

    The inputs are q, k and v, of which neighbours may lie side by side in one matrix, as a linear
    layer has made them. Their gradients then need no joining.

    q and the result are (query positions, width), in the layout `queries`. k and v are
    (key positions, width), in the layout `keys`.
    """
    width = sum(x.shape[1] for x in inputs) // 3
    if all(map(compiles, inputs)) and width // heads % VECTOR_WIDTH == 0:
        return _Ragged.apply(queries, keys, heads, causal, rate, torch.is_grad_enabled(), *inputs)
    # The slices of `_separated` would each have a gradient as large as their whole input.
    q, k, v = (part for x in inputs for part in x.split(width, dim=1))
    if _suits_flash(q, k, v, queries, heads):
        return _attend_flash(q, k, v, queries, keys, heads, causal, rate)
    return attend_padded(q, k, v, queries, keys, heads, causal, rate)


def attend_at(q: Tensor, k: Tensor, v: Tensor, places: Indices, heads: int) -> Tensor:
    """Let each query attend to the keys that its row of `places` lists. This has no gradient.

    `q` and the result are (queries, width), `k` and `v` are (keys, width), and `places` is
    (queries, keys for each query).
    """
    if compiles(q) and compiles(k) and compiles(v):
        out = q.new_empty(q.shape)
        space = _kernels().workspace(0, 1, places.shape[1])
        _kernels().at_places(*_arrays(out, q, k, v), places, heads, space)
        return out
    rows, count = places.shape
    queries = RowMajor(np.ones(rows))
    keys = RowMajor(np.full(rows, count))
    return attend([q, take(k, places.ravel()), take(v, places.ravel())], queries, keys, heads)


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
    """Compute `attend` on padded copies.

    This is the reference, and the path for devices and types that have no faster one.
    """
    if rate and on_cpu(q):  # PyTorch would draw the mask from a generator that all lanes share
        weights = dropout(attention_weights(q, k, queries, keys, heads, causal), rate)
        mixed = weights @ _by_head(v, keys, heads)
    else:
        mask = None if causal else to_device(keys.mask, q.device)[:, None, None]
        q = _by_head(q, queries, heads)
        k = _by_head(k, keys, heads)
        v = _by_head(v, keys, heads)
        mixed = F.scaled_dot_product_attention(q, k, v, mask, rate, is_causal=causal)
    grid = mixed.transpose(1, 2).flatten(2)
    return grid.flatten(0, 1) if queries.is_even else unpad(grid, queries)


def attention_weights(
    q: Tensor, k: Tensor, queries: RowMajor, keys: RowMajor, heads: int = 1, causal: bool = False
) -> Tensor:
    """Return the attention probabilities, padded to (sequences, heads, queries, keys)."""
    head_size = q.shape[1] / heads
    scores = _by_head(q, queries, heads) @ _by_head(k, keys, heads).mT / head_size**0.5
    visible = np.tri(keys.longest, dtype=bool) if causal else keys.mask[:, None, None]
    return scores.masked_fill(to_device(~visible, q.device), -torch.inf).softmax(-1)


def _suits_flash(q: Tensor, k: Tensor, v: Tensor, queries: RowMajor, heads: int) -> bool:
    head_size = q.shape[1] // heads
    head_fits = head_size % 8 == 0 and head_size <= 128
    half_precision = q.dtype == k.dtype == v.dtype and q.itemsize == 2
    return half_precision and head_fits and _has_flash(q.device) and bool(queries.lengths.all())


def _has_flash(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device)[0] >= 8
    )


def _attend_flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: RowMajor,
    keys: RowMajor,
    heads: int,
    causal: bool,
    rate: float,
) -> Tensor:
    """Call the operator behind PyTorch's `varlen_attn`, which would not pass it the dropout.

    It reads the inputs where they lie, as long as each head's columns are side by side.
    """
    q, k, v = (x.unflatten(1, (heads, -1)) for x in (q, k, v))
    q_offsets = k_offsets = to_device(queries.offsets.astype(np.int32), q.device)
    if keys is not queries:
        k_offsets = to_device(keys.offsets.astype(np.int32), q.device)
    mixed, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, q_offsets, k_offsets, queries.longest, keys.longest, rate, causal, False
    )
    return mixed.flatten(1)


def _by_head(x: Tensor, layout: RowMajor, heads: int) -> Tensor:
    """Pad (positions, width) to (sequences, heads, time, head size)."""
    grid = x if layout.is_even else pad(x, layout)
    shape = len(layout.lengths), layout.longest, heads, x.shape[1] // heads
    return grid.view(shape).transpose(1, 2)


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
        differentiate: bool,
        *inputs: Tensor,
    ) -> Tensor:
        kernels = _kernels()
        inputs = tuple(x if x.stride(1) == 1 else x.contiguous() for x in inputs)
        q, k, v = _separated(_arrays(*inputs))
        weight_count = heads * int(queries.lengths @ kernels.padded(keys.lengths))
        weights = inputs[0].new_empty(weight_count if differentiate or rate else 0)
        dropout_mask = dropout(torch.ones_like(weights), rate) if rate else weights[:0]
        ctx.layouts = queries, keys
        ctx.heads = heads
        ctx.save_for_backward(weights, dropout_mask, *inputs)
        out = weights.new_empty(q.shape)
        arrays = out.numpy(), q, k, v, *_arrays(weights, dropout_mask)
        kernels.forward(*arrays, *_arrangement(q, queries, keys, heads), causal)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        weights, dropout_mask, *inputs = ctx.saved_tensors
        d_inputs = [x.new_empty(x.shape) for x in inputs]
        arrays = (
            *_separated(_arrays(*d_inputs)),
            np.ascontiguousarray(d_out.numpy(force=True)),
            *_separated(_arrays(*inputs)),
            *_arrays(weights, dropout_mask),
        )
        queries, keys = ctx.layouts
        _kernels().backward(*arrays, *_arrangement(d_out, queries, keys, ctx.heads))
        return None, None, None, None, None, None, *d_inputs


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
    from seqloom.nn import attention_kernels

    return attention_kernels


def _arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.numpy(force=True) for tensor in tensors]
