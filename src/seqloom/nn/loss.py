"""The output layer and its cross-entropy, a few rows at a time, so the logits never exist whole."""

from typing import Any

import torch
from torch import Tensor

from seqloom.nn.kernel import Kernel, each_block, each_row, exp, scalar, total

_CPU_ROWS = 384  # enough for full speed in the products, while the logits stay in the cache
_DEVICE_ROWS = 8192


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The cross-entropy of `x @ weight.T + bias` against `targets`.

    Returns the smoothed loss summed over rows, which is differentiable, and each row's
    unsmoothed loss, which is not.
    """
    return _Chunked.apply(x, weight, bias, targets, smoothing, torch.is_grad_enabled())


@torch.no_grad()
def best_classes(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Each row's class with the highest logit."""
    chunks = x.split(_CPU_ROWS if x.is_cpu else _DEVICE_ROWS)
    return torch.cat([torch.addmm(bias, chunk, weight.T).argmax(1) for chunk in chunks])


@Kernel
def _softmax(logits: Tensor, peaks: Tensor, sums: Tensor, floor: float) -> None:
    """Turn logits into probabilities less `floor`, leaving each row's normaliser in `sums`."""
    for r in each_row(logits):
        peak = scalar(peaks, r)
        for u in each_block(logits):
            logits[r, u] = exp(logits[r, u] - peak)
        mass: Any = 0.0
        for u in each_block(logits):
            mass = mass + logits[r, u]
        for u in each_block(sums):
            sums[r, u] = total(mass)
        share = 1 / scalar(sums, r)
        for u in each_block(logits):
            logits[r, u] = logits[r, u] * share - floor


class _Chunked(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk's probabilities are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        targets: Tensor,
        smoothing: float,
        differentiate: bool,
    ) -> tuple[Tensor, Tensor]:
        x = x.to(weight.dtype)
        chunks = max(1, -(-len(x) // (_CPU_ROWS if x.is_cpu else _DEVICE_ROWS)))
        losses, smoothed = [], x.new_zeros(())
        d_x, d_weight, d_bias = [], None, torch.zeros_like(bias)
        for rows, wanted in zip(x.tensor_split(chunks), targets[:, None].tensor_split(chunks), strict=True):
            logits = torch.addmm(bias, rows, weight.T).to(weight.dtype)
            chosen, peaks = logits.gather(1, wanted), logits.amax(1, keepdim=True)
            if smoothing:
                smoothed += smoothing * (chosen[:, 0] - logits.mean(1)).sum()
            sums = torch.empty_like(peaks)
            _softmax(logits, peaks, sums, smoothing / len(weight))
            losses.append((sums.log() + (peaks - chosen))[:, 0])
            if differentiate:
                d_logits = logits.scatter_add_(1, wanted, torch.full_like(peaks, smoothing - 1))
                d_x.append((d_logits @ weight).to(weight.dtype))
                d_weight = _accumulate(d_weight, d_logits.T, rows)
                d_bias += d_logits.sum(0)
        if differentiate:
            ctx.save_for_backward(torch.cat(d_x), d_weight, d_bias)
        each = torch.cat(losses)
        ctx.mark_non_differentiable(each)
        return each.sum() + smoothed, each

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * scale for gradient in ctx.saved_tensors), None, None, None


def _accumulate(sum_: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """sum + left @ right, kept in full precision when autocast lowers that of the product."""
    if sum_ is None:
        return (left @ right).to(right.dtype)
    if torch.is_autocast_enabled(right.device.type):
        return sum_.add_(left @ right)
    return sum_.addmm_(left, right)
