"""Dropout whose mask is a hash of a key and the position, so it is cheap and never stored."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor
from torch.nn import functional as F

from seqloom.kernels.devices import on_cpu
from seqloom.kernels.numba_internals import jit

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


def dropout(x: Tensor, rate: float, training: bool = True, plus: Tensor | None = None) -> Tensor:
    """Zero each element with probability `rate` and scale up the rest, as `F.dropout` does.

    `plus`, of the same shape, is added to the result, on the CPU in the same pass.
    """
    if not training or rate == 0 or not on_cpu(x):
        dropped = F.dropout(x, rate) if training else x
        return dropped if plus is None else plus + dropped
    keys = getattr(_thread, "keys", None)
    key = torch.randint(2**32, ()) if keys is None else keys.integers(2**32)
    return _Masked.apply(x, plus, rate, int(key))


class _Masked(torch.autograd.Function):
    """Multiplies by the mask that a key stands for. The backward pass computes it again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plus: Tensor | None, rate: float, key: int) -> Tensor:
        ctx.rate = rate
        ctx.key = key
        dtype = x.dtype if plus is None else torch.promote_types(x.dtype, plus.dtype)
        out = x.new_empty(x.shape, dtype=torch.promote_types(dtype, torch.float32))

        def flat(tensor: Tensor) -> Any:
            return (
                (tensor if tensor.dtype == out.dtype else tensor.to(out.dtype))
                .numpy(force=True)
                .ravel()
            )

        addend = None if plus is None else flat(plus)
        _mask(flat(out), flat(x), addend, key, int(rate * 2**32), 1 / (1 - rate))
        return out if dtype == out.dtype else out.to(dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        d_plus = gradient if ctx.needs_input_grad[1] else None
        return _Masked.apply(gradient, None, ctx.rate, ctx.key), d_plus, None, None


@intrinsic
def _is_kept(_: Any, place: Any, key: Any, threshold: Any) -> Any:
    """Hash in 32 bits. Numba would widen each result to 64, and so halve the vectors."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(32)
        place, key, threshold = (builder.trunc(value, word) for value in args)
        bits = builder.add(builder.mul(place, word(0x9E3779B9)), key)
        bits = builder.xor(builder.xor(bits, builder.lshr(bits, word(16))), key)
        bits = builder.mul(bits, word(0x85EBCA6B))
        bits = builder.mul(builder.xor(bits, builder.lshr(bits, word(13))), word(0xC2B2AE35))
        return builder.icmp_unsigned(">=", bits, threshold)

    return types.boolean(types.int64, types.int64, types.int64), generate


@jit()
def _mask(out: Any, x: Any, plus: Any, key: int, threshold: int, scale: float) -> None:
    kept, dropped = out.dtype.type(scale), out.dtype.type(0)
    for i in range(len(x)):
        value = x[i] * (kept if _is_kept(i, key, threshold) else dropped)
        out[i] = value if plus is None else plus[i] + value
