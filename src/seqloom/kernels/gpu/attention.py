"""Attention by PyTorch's kernel for sequences of unequal length."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqloom.data.layout import RowMajor
from seqloom.kernels.devices import to_device
from seqloom.kernels.torch_internals import flash_attention


def suits_flash(q: Tensor, k: Tensor, v: Tensor, queries: RowMajor, heads: int) -> bool:
    head_size = q.shape[1] // heads
    head_fits = head_size % 8 == 0 and head_size <= 128
    half_precision = q.dtype == k.dtype == v.dtype and q.itemsize == 2
    return half_precision and head_fits and _has_flash(q.device) and bool(queries.lengths.all())


def _has_flash(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and flash_attention() is not None
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device)[0] >= 8
    )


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
    q_offsets = k_offsets = to_device(queries.offsets.astype(np.int32), q.device)
    if keys is not queries:
        k_offsets = to_device(keys.offsets.astype(np.int32), q.device)
    operator: Any = flash_attention()
    mixed, *_ = operator(
        q, k, v, q_offsets, k_offsets, queries.longest, keys.longest, rate, causal, False
    )
    return mixed.flatten(1)
