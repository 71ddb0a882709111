"""The linear layer, on the products of `seqloom.kernels.cpu.products`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.kernels.cpu.kernel import Kernel, across_rows, compiles, each_block, each_row, exceeds
from seqloom.kernels.cpu.products import by_weight, input_gradient, weight_gradient


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, rectify: bool = False) -> Tensor:
    """Compute `F.linear`, and with `rectify` the ReLU of that."""
    if not compiles(x) or torch.is_autocast_enabled("cpu"):
        out = F.linear(x, weight, bias)
        return out.relu() if rectify else out
    if x.dim() != 2:
        rows = linear(x.reshape(-1, x.shape[-1]), weight, bias, rectify)
        return rows.view(*x.shape[:-1], len(weight))
    if torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias, rectify)
    return by_weight(x, weight, bias, rectify)


@Kernel
def _unrectify(d_out: Tensor, d_bias: Tensor, d_rectified: Tensor, rectified: Tensor) -> None:
    """Take a gradient back through the ReLU, and sum its rows in the same pass."""
    for r in each_row(d_out):
        for u in each_block(d_out):
            d_out[r, u] = d_rectified[r, u] * exceeds(rectified[r, u], 0)
            d_bias[u] += across_rows(d_out[r, u])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rectify: bool) -> Tensor:
        out = by_weight(x, weight, bias, rectify)
        ctx.save_for_backward(x, weight, out if rectify else None)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rectified = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        if rectified is not None:
            d_rectified = d_out.contiguous()
            d_out, d_bias = torch.empty_like(rectified), weight.new_zeros(len(weight))
            _unrectify(d_out, d_bias, d_rectified, rectified)
        elif needs_bias:
            d_bias = d_out.sum(0)
        return (
            input_gradient(d_out, weight) if needs_x else None,
            weight_gradient(d_out, x) if needs_weight else None,
            d_bias if needs_bias else None,
            None,
        )
