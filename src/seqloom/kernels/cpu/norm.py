"""Normalising rows on the CPU, in one pass over each while it is in the cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.kernels.cpu.kernel import compiles, each_block, sqrt, total
from seqloom.kernels.numba_internals import jit


def rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    """Compute `F.rms_norm` of (rows, width), which PyTorch makes of several passes on a CPU."""
    if not compiles(x):
        return F.rms_norm(x, gain.shape, gain.to(x.dtype), epsilon)
    return _RootMeanSquare.apply(x.contiguous(), gain, epsilon)


def gain_and_shift(norm: Any) -> Any:
    """Return a norm's weights as `normalise` takes them."""
    return torch.stack([norm.weight, bias_of(norm)]).numpy(force=True)


def bias_of(layer: Any) -> Tensor:
    bias = getattr(layer, "bias", None)
    return torch.zeros(len(layer.weight), device="cpu") if bias is None else bias


@jit(error_model="numpy", counts_references=False)
def normalise(out: Any, x: Any, norm: Any, centres: bool, epsilon: float) -> None:
    for r in range(len(x)):
        row_sum: Any = 0.0
        squares: Any = 0.0
        for u in each_block(x):
            row_sum = row_sum + x[r, u]
        mean = total(row_sum) / x.shape[1] * int(centres)
        for u in each_block(x):
            out[r, u] = x[r, u] - mean
            squares = squares + out[r, u] * out[r, u]
        inverse_std = 1 / sqrt(total(squares) / x.shape[1] + epsilon)
        for u in each_block(x):
            out[r, u] = out[r, u] * inverse_std * norm[0, u] + norm[1, u]


@jit(error_model="numpy", counts_references=False)
def _unnormalise(d_x: Any, d_gain: Any, d_out: Any, x: Any, gain: Any, epsilon: float) -> None:
    for r in range(len(x)):
        squares: Any = 0.0
        along: Any = 0.0
        for u in each_block(x):
            squares = squares + x[r, u] * x[r, u]
            along = along + d_out[r, u] * gain[u] * x[r, u]
        scale = 1 / sqrt(total(squares) / x.shape[1] + epsilon)
        along = total(along) / x.shape[1] * scale * scale
        for u in each_block(x):
            d_x[r, u] = (d_out[r, u] * gain[u] - x[r, u] * along) * scale
            d_gain[u] += d_out[r, u] * x[r, u] * scale


class _RootMeanSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, gain)
        ctx.epsilon = epsilon
        out, norm = torch.empty_like(x), np.zeros((2, len(gain)), np.float32)
        norm[0] = gain.numpy(force=True)
        normalise(out.numpy(), x.numpy(force=True), norm, False, epsilon)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, gain = ctx.saved_tensors
        d_x, d_gain = torch.empty_like(x), torch.zeros_like(gain)
        tensors = d_x, d_gain, d_out.contiguous(), x, gain
        _unnormalise(*(tensor.numpy(force=True) for tensor in tensors), ctx.epsilon)
        return d_x, d_gain, None
