"""The gate of a feed-forward block, SwiGLU (Shazeer, 2020), in one pass each way."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.kernels.cpu.kernel import compiles, each_block, sigmoid
from seqloom.kernels.numba_internals import jit


def swiglu(x: Tensor) -> Tensor:
    """Multiply the SiLU of the first half of each row by the second half."""
    if compiles(x):
        return _Gated.apply(x.contiguous())
    gates, values = x.chunk(2, dim=1)
    return F.silu(gates) * values


@jit(error_model="numpy", counts_references=False)
def gate(out: Any, x: Any) -> None:
    values = x[:, out.shape[1] :]
    for r in range(len(out)):
        for u in each_block(out):
            out[r, u] = x[r, u] * sigmoid(x[r, u]) * values[r, u]


@jit(error_model="numpy", counts_references=False)
def _ungate(d_x: Any, d_out: Any, x: Any) -> None:
    half = d_out.shape[1]
    d_gates, d_values, values = d_x[:, :half], d_x[:, half:], x[:, half:]
    for r in range(len(d_out)):
        for u in each_block(d_out):
            share = sigmoid(x[r, u])
            opened = x[r, u] * share
            d_gates[r, u] = d_out[r, u] * values[r, u] * (share + opened * (1 - share))
            d_values[r, u] = d_out[r, u] * opened


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        out = x.new_empty(len(x), x.shape[1] // 2)
        gate(out.numpy(), x.numpy(force=True))
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        d_x = torch.empty_like(x)
        _ungate(d_x.numpy(), d_out.contiguous().numpy(force=True), x.numpy(force=True))
        return d_x
