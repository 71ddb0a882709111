"""The output layer and its cross-entropy, a few rows at a time, so the logits never exist whole."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqloom.nn.kernel import (
    Kernel,
    across_rows,
    each_block,
    each_row,
    exceeds,
    exp,
    highest,
    larger,
    scalar,
    total,
)

_LOGITS = 6_000_000  # in one chunk on the CPU
_DEVICE_ROWS = 8192


class Loss(NamedTuple):
    total: Tensor
    """The smoothed loss, summed over rows. Only this is differentiable."""
    each: Tensor
    """Each row's unsmoothed loss."""
    correct: Tensor
    """Whether each row's target is likelier than every other class."""


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, smoothing: float = 0.0
) -> Loss:
    """The cross-entropy of `x @ weight.T + bias` against `targets`."""
    return Loss(*_Chunked.apply(x, weight, bias, targets, smoothing, torch.is_grad_enabled()))


def _chunks(rows: Tensor, classes: int) -> tuple[Tensor, ...]:
    """Equal parts, large enough that preparing the weights for each product is a small cost."""
    most = max(_LOGITS // classes, 256) if rows.is_cpu else _DEVICE_ROWS
    return rows.tensor_split(max(1, -(-len(rows) // most)))


@Kernel
def _softmax(
    logits: Tensor,
    bias: Tensor,
    chosen: Tensor,
    figures: tuple[Tensor, ...],
    floor: float,
    d_bias: Tensor,
) -> None:
    """Turn products into probabilities less `floor`, visiting each row while it is in the cache.

    Logits are measured from the target's, so the peak is never below the 0 of an unused lane.
    """
    peaks, masses, sums, beaten = figures
    for r in each_row(logits):
        target = scalar(chosen, r)
        peak: Any = 0.0
        mass: Any = 0.0
        sum_: Any = 0.0
        lower: Any = 0.0
        for u in each_block(logits):
            logits[r, u] = (logits[r, u] + bias[u]) - target
        for u in each_block(logits):
            lower = lower + exceeds(0 - logits[r, u], 0)
            peak, sum_ = larger(logits[r, u], peak), sum_ + logits[r, u]
        peak = highest(peak)
        for u in each_block(logits):
            logits[r, u] = exp(logits[r, u] - peak)
            mass = mass + logits[r, u]
        mass = total(mass)
        share = 1 / mass
        for u in each_block(logits):
            logits[r, u] = logits[r, u] * share - floor
            d_bias[u] += across_rows(logits[r, u])
        for u in each_block(peaks):
            peaks[r, u], masses[r, u] = peak, mass
            sums[r, u], beaten[r, u] = total(sum_), total(lower)


class _Chunked(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk's probabilities are at hand.

    The backward pass scales them in place, so it can run only once.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        targets: Tensor,
        smoothing: float,
        differentiate: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        x = x.to(weight.dtype)
        classes, losses, wins, smoothed = len(weight), [], [], x.new_zeros(())
        d_x, d_weight, d_bias = [], None, torch.zeros_like(bias)
        chunks = _chunks(x, classes), _chunks(targets[:, None], classes)
        for rows, wanted in zip(*chunks, strict=True):
            logits = (rows @ weight.T).to(weight.dtype)
            chosen = logits.gather(1, wanted) + bias[wanted]
            peaks, masses, sums, beaten = figures = chosen.new_empty(4, *chosen.shape).unbind()
            _softmax(logits, bias, chosen, figures, smoothing / classes, d_bias)
            losses.append((masses.log() + peaks)[:, 0])
            wins.append(beaten[:, 0] == classes - 1)
            smoothed -= sums.sum() * (smoothing / classes)
            if differentiate:
                hits = torch.full_like(chosen, smoothing - 1)
                logits.scatter_add_(1, wanted, hits)
                d_bias.index_add_(0, wanted[:, 0], hits[:, 0])
                d_x.append((logits @ weight).to(weight.dtype))
                d_weight = _accumulate(d_weight, logits.T, rows)
        if differentiate:
            ctx.save_for_backward(torch.cat(d_x), d_weight, d_bias)
        each, correct = torch.cat(losses), torch.cat(wins)
        ctx.mark_non_differentiable(each, correct)
        return each.sum() + smoothed, each, correct

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient.mul_(scale) for gradient in ctx.saved_tensors), None, None, None


def _accumulate(sum_: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """sum + left @ right, kept in full precision when autocast lowers that of the product."""
    if sum_ is None:
        return (left @ right).to(right.dtype)
    if torch.is_autocast_enabled(right.device.type):
        return sum_.add_(left @ right)
    return sum_.addmm_(left, right)
