"""Dropout whose mask is a hash of a key and the position, so it is cheap and never stored."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.nn.jit import jit

_thread = threading.local()


@contextmanager
def seeded(*position: int) -> Iterator[None]:
    """Make this thread's masks on the CPU a function of these numbers alone.

    Outside it, keys come from PyTorch's generator, so `torch.manual_seed` works as usual.
    """
    _thread.keys = np.random.default_rng(position)
    try:
        yield
    finally:
        _thread.keys = None


def dropout(x: Tensor, rate: float, training: bool = True) -> Tensor:
    """Zero each element with probability `rate` and scale up the rest, as `F.dropout` does."""
    if not training or rate == 0:
        return x
    if not x.is_cpu:
        return F.dropout(x, rate)
    keys = getattr(_thread, "keys", None)
    key = torch.randint(2**32, ()) if keys is None else keys.integers(2**32)
    return _Masked.apply(x, rate, int(key))


class _Masked(torch.autograd.Function):
    """Multiplies by the mask that a key stands for. The backward pass computes it again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float, key: int) -> Tensor:
        ctx.rate = rate
        ctx.key = key
        values = x.detach().to(torch.promote_types(x.dtype, torch.float32)).contiguous()
        out = torch.empty_like(values)
        flat = out.view(-1).numpy()
        scale = flat.dtype.type(1 / (1 - rate))
        threshold = np.uint32(rate * 2**32)
        _mask(flat, values.view(-1).numpy(), np.uint32(key), threshold, scale)
        return out.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Masked.apply(gradient, ctx.rate, ctx.key), None, None


@jit()
def _mask(out: Any, x: Any, key: Any, threshold: Any, scale: Any) -> None:
    word = np.uint32  # Numba widens every integer result, so each is cut back to 32 bits
    for i in range(len(x)):
        bits = word(word(i) * word(0x9E3779B9) + key)
        bits = word(word(bits ^ (bits >> word(16)) ^ key) * word(0x85EBCA6B))
        bits = word(word(bits ^ (bits >> word(13))) * word(0xC2B2AE35))
        out[i] = x[i] * (scale if bits >= threshold else scale - scale)
