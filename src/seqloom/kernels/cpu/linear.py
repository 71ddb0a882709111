"""The linear layer, on the products of `seqloom.kernels.cpu.products`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.kernels.cpu.kernel import Kernel, across_rows, compiles, each_block, each_row, exceeds
from seqloom.kernels.cpu.products import by_weight, input_gradient, weight_gradient


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, rectify: bool = False) -> Tensor:
    """Compute `F.linear`, and with `rectify` the ReLU of that."""
    if not _takes_products(x):
        out = F.linear(x, widened(weight, x), bias)
        return out.relu() if rectify else out
    if x.dim() != 2:
        rows = linear(x.reshape(-1, x.shape[-1]), weight, bias, rectify)
        return rows.view(*x.shape[:-1], len(weight))
    if torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias, rectify)
    return by_weight(x, weight, bias, rectify)


def adapted_linear(x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """Compute `linear` by `weight + b @ a`, where the weight and the bias are frozen."""
    if not _takes_products(x):
        return linear(x, weight, bias) + linear(linear(x, a), b)
    rows = _Adapted.apply(x.reshape(-1, x.shape[-1]), weight, bias, a, b)
    return rows if x.dim() == 2 else rows.view(*x.shape[:-1], len(weight))


def widened(weight: Tensor, x: Tensor) -> Tensor:
    """Make a weight that is held in 16 bits fit for a product with `x`."""
    if weight.itemsize > 2 or _takes_products(x):
        return weight
    return weight if torch.is_autocast_enabled(x.device.type) else weight.to(x.dtype)


def _takes_products(x: Tensor) -> bool:
    return compiles(x) and not torch.is_autocast_enabled("cpu")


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
            d_out, d_bias = torch.empty_like(rectified), x.new_zeros(len(weight))
            _unrectify(d_out, d_bias, d_rectified, rectified)
        elif needs_bias:
            d_bias = d_out.sum(0)
        return (
            input_gradient(d_out, weight) if needs_x else None,
            weight_gradient(d_out, x) if needs_weight else None,
            d_bias if needs_bias else None,
            None,
        )


class _Adapted(torch.autograd.Function):
    """The large product starts from the small one's result, so no pass goes to adding them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor
    ) -> Tensor:
        low = by_weight(x, a, None)
        ctx.save_for_backward(x, weight, a, b, low)
        return by_weight(x, weight, by_weight(low, b, bias))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, low = ctx.saved_tensors
        d_low = input_gradient(d_out, b)
        d_x = None
        if ctx.needs_input_grad[0]:
            d_x = input_gradient(d_out, weight, onto=input_gradient(d_low, a))
        return d_x, None, None, weight_gradient(d_low, x), weight_gradient(low, d_out).T
