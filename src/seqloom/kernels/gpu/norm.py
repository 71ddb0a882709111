"""Layer normalisation on a GPU. PyTorch's own takes several times as long as reading its input."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqloom.kernels.devices import Tensors, kept_on
from seqloom.kernels.gpu.fusion import Fused
from seqloom.kernels.gpu.graphs import may_replay

_LEAST_NUMBERS = 2**22  # with fewer, the host takes longer over the call than the GPU saves


def suits_fused_norm(x: Tensor) -> bool:
    return x.numel() >= _LEAST_NUMBERS and x.dim() == 2 and may_replay()


def fused_norm(x: Tensor, gain: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    return _Normalised.apply(x, gain, bias, kept_on(x.device, np.atleast_1d, epsilon))


class _Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, bias: Tensor, epsilon: Tensor) -> Tensor:
        ctx.save_for_backward(x, gain, epsilon)
        return _forward(x, gain, bias, epsilon)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        # The compiler would split a sum over the rows by the size of the first batch that it saw,
        # and a resumed run would then round otherwise.
        d_x, d_gains = _backward(d_out, *ctx.saved_tensors)
        return d_x, d_gains.sum(0), d_out.sum(0), None


@Fused
def _forward(x: Tensor, gain: Tensor, bias: Tensor, epsilon: Tensor) -> Tensors:
    standard, _ = _standardised(x.to(gain.dtype), epsilon)
    return (standard * gain + bias,)


@Fused
def _backward(d_out: Tensor, x: Tensor, gain: Tensor, epsilon: Tensor) -> Tensors:
    standard, scale = _standardised(x.to(gain.dtype), epsilon)
    d_standard = d_out * gain
    along = (d_standard * standard).mean(1, keepdim=True)
    d_x = (d_standard - d_standard.mean(1, keepdim=True) - standard * along) * scale
    return d_x.to(x.dtype), d_out * standard


def _standardised(x: Tensor, epsilon: Tensor) -> tuple[Tensor, Tensor]:
    centred = x - x.mean(1, keepdim=True)
    scale = ((centred * centred).mean(1, keepdim=True) + epsilon.to(x.dtype)).rsqrt()
    return centred * scale, scale
