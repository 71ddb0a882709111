"""Attention by PyTorch's kernel for sequences of unequal length."""

from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.layout import RowMajor
from seqloom.errors import is_out_of_memory
from seqloom.kernels.devices import kept_on
from seqloom.kernels.gpu.proofs import Disagreement, compare, note_failure
from seqloom.kernels.torch_internals import flash_attention


def suits_flash(q: Tensor, k: Tensor, v: Tensor, queries: RowMajor, heads: int) -> bool:
    head_size = q.shape[1] // heads
    head_fits = head_size % 8 == 0 and head_size <= 128
    half_precision = q.dtype == k.dtype == v.dtype and q.itemsize == 2
    suits = half_precision and head_fits and bool(queries.lengths.all())
    return suits and _has_flash(q.device) and _is_proved(q.device, q.dtype, head_size)


@cache
def _has_flash(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and flash_attention() is not None
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device)[0] >= 8
    )


@cache
@torch.inference_mode(False)
def _is_proved(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Try it on random numbers. A real batch's gradients may be little but rounding in 16 bits."""
    layout, heads = RowMajor([3, 17, 1]), 2
    drawn = torch.randn(4, len(layout.rows), heads * head_size, generator=torch.Generator())
    q, k, v, d_mixed = (x.to(device, dtype).requires_grad_() for x in drawn)
    qkv = q, k, v
    by_head = [x.float().unflatten(1, (heads, -1)).transpose(0, 1) for x in qkv]
    is_own = torch.from_numpy(layout.rows[:, None] == layout.rows).to(device)
    try:
        for causal in False, True:
            found = attend_flash(*qkv, layout, layout, heads, causal, 0.0)
            with torch.autocast(device.type, enabled=False):
                scores = by_head[0] @ by_head[1].mT / head_size**0.5
                visible = is_own.tril() if causal else is_own
                mixed = scores.where(visible, -torch.inf).softmax(2) @ by_head[2]
                wanted = mixed.transpose(0, 1).flatten(1).to(dtype)
                gradient = partial(torch.autograd.grad, grad_outputs=d_mixed, retain_graph=True)
                compare(*([y, *gradient(y, qkv)] for y in (found, wanted)))
    except (RuntimeError, Disagreement) as error:
        if is_out_of_memory(error):
            raise
        note_failure("flash attention", "sequences are padded", error)
        return False
    return True


def attend_flash(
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
    q_offsets, k_offsets = (kept_on(q.device, _offsets, layout) for layout in (queries, keys))
    operator: Any = flash_attention()
    mixed, *_ = operator(
        q, k, v, q_offsets, k_offsets, queries.longest, keys.longest, rate, causal, False
    )
    return mixed.flatten(1)


def _offsets(layout: RowMajor) -> NDArray[np.int32]:
    return layout.offsets.astype(np.int32)
