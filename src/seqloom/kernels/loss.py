"""The output layer and its cross-entropy, a few rows at a time, so the logits never exist whole."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqloom.kernels.cpu.kernel import (
    Kernel,
    across_rows,
    each_block,
    each_row,
    exceeds,
    exp,
    fetch_next_row,
    highest,
    larger,
    scalar,
    total,
)
from seqloom.kernels.cpu.products import by_weight, input_gradient, weight_gradient
from seqloom.kernels.devices import on_cpu, on_gpu
from seqloom.kernels.gpu.fusion import Fused

_CPU_CHUNK_LOGITS = 6_000_000
_DEVICE_CHUNK_ROWS = 8192


class Loss(NamedTuple):
    """Holds a batch's cross-entropy, both summed for training and by row for metrics."""

    total: Tensor
    """The smoothed loss, summed over rows. Only this is differentiable."""
    per_row: Tensor
    """Each row's unsmoothed loss."""
    correct: Tensor
    """Whether each row's target is likelier than every other class."""


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, smoothing: float = 0.0
) -> Loss:
    """Compute the cross-entropy of `x @ weight.T + bias` against `targets`.

    `x` is (rows, width), `weight` (classes, width), `bias` (classes,) and `targets` (rows,).
    """
    return Loss(*_Chunked.apply(x, weight, bias, targets, smoothing, torch.is_grad_enabled()))


def _chunks(rows: Tensor, classes: int) -> tuple[Tensor, ...]:
    """Split rows evenly, into chunks so large that preparing the weights for each costs little."""
    max_rows = max(_CPU_CHUNK_LOGITS // classes, 256) if on_cpu(rows) else _DEVICE_CHUNK_ROWS
    chunk_count = max(1, -(-len(rows) // max_rows))
    return rows.tensor_split(chunk_count)


@Kernel
def _softmax(
    logits: Tensor,
    target_logits: Tensor,
    statistics: tuple[Tensor, ...],
    floor: float,
    d_bias: Tensor | None,
) -> None:
    """Turn logits into probabilities less `floor`, visiting each row while it is in the cache.

    Without `d_bias` no gradient is wanted, and only the statistics count.
    Logits are measured from the target's, so the peak is never below the 0 of an unused element.
    `statistics` are four (rows, 1) tensors. They receive each row's largest logit, its softmax's
    denominator, the sum of its logits, and the number of classes that rank below its target.
    """
    peaks, masses, logit_sums, lower_counts = statistics
    for r in each_row(logits):
        target_logit = scalar(target_logits, r)
        peak: Any = 0.0
        mass: Any = 0.0
        logit_sum: Any = 0.0
        lower_count: Any = 0.0
        for u in each_block(logits):
            logits[r, u] = logits[r, u] - target_logit
            lower_count = lower_count + exceeds(0 - logits[r, u], 0)
            peak = larger(logits[r, u], peak)
            logit_sum = logit_sum + logits[r, u]
        peak = highest(peak)
        for u in each_block(logits):
            fetch_next_row(logits, r, u)
            logits[r, u] = exp(logits[r, u] - peak)
            mass = mass + logits[r, u]
        mass = total(mass)
        if d_bias is not None:
            normaliser = 1 / mass
            for u in each_block(logits):
                logits[r, u] = logits[r, u] * normaliser - floor
                d_bias[u] += across_rows(logits[r, u])
        for u in each_block(peaks):
            peaks[r, u] = peak
            masses[r, u] = mass
            logit_sums[r, u] = total(logit_sum)
            lower_counts[r, u] = total(lower_count)


class _Scored(NamedTuple):
    """What a chunk of rows comes to."""

    losses: Tensor
    correct: Tensor
    logit_sums: Tensor
    """Each row's sum of logits, measured from its target's."""
    d_logits: Tensor


def _score(
    rows: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, smoothing: float, d_bias: Any
) -> _Scored:
    """Score (rows, width) against (rows, 1) targets, and add to the gradient of the bias."""
    classes = len(weight)
    logits = by_weight(rows, weight, bias)  # (rows, classes)
    target_logits = logits.gather(1, targets)  # (rows, 1)
    statistics = target_logits.new_empty(4, *target_logits.shape).unbind()
    _softmax(logits, target_logits, statistics, smoothing / classes, d_bias)
    peaks, masses, logit_sums, lower_counts = statistics
    if d_bias is not None:  # with the targets' own term added, `logits` holds their gradient
        target_terms = torch.full_like(target_logits, smoothing - 1)
        logits.scatter_add_(1, targets, target_terms)
        d_bias.index_add_(0, targets[:, 0], target_terms[:, 0])
    losses = (masses.log() + peaks)[:, 0]
    return _Scored(losses, lower_counts[:, 0] == classes - 1, logit_sums, logits)


def _score_fused(
    rows: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, smoothing: float, d_bias: Any
) -> _Scored:
    """Do the same on a GPU. Under autocast, the logits and their gradient stay in 16 bits."""
    shares = bias.new_full((1,), smoothing)
    scored = _Scored(*_fused_softmax(rows @ weight.T, bias, targets, shares))
    if d_bias is not None:
        d_bias += scored.d_logits.sum(0, dtype=d_bias.dtype)
    return scored


@Fused
def _fused_softmax(
    products: Tensor, bias: Tensor, targets: Tensor, smoothing: Tensor
) -> tuple[Tensor, ...]:
    classes = len(bias)
    logits = products + bias
    logits = logits - logits.gather(1, targets)
    losses = logits.logsumexp(1, keepdim=True)
    is_target = torch.arange(classes, device=targets.device) == targets
    wanted = smoothing / classes + (1 - smoothing) * is_target
    d_logits = ((logits - losses).exp() - wanted).to(products.dtype)
    return losses[:, 0], (logits < 0).sum(1) == classes - 1, logits.sum(1), d_logits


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
        x = x.to(bias.dtype)
        classes = len(weight)
        score = _score_fused if on_gpu(x) else _score
        # The results have their memory from the start. Small tensors that outlived each chunk
        # would split the heap's free space, and the next chunk's logits would not fit into it.
        losses = x.new_empty(len(x))
        correct = x.new_empty(len(x), dtype=torch.bool)
        d_x = x.new_empty(x.shape)
        smoothing_loss = x.new_zeros(())
        d_weight = None
        d_bias = torch.zeros_like(bias) if differentiate else None
        chunks = (_chunks(whole, classes) for whole in (x, targets[:, None], losses, correct, d_x))
        for rows, target_ids, row_losses, row_correct, d_rows in zip(*chunks, strict=True):
            scored = score(rows, weight, bias, target_ids, smoothing, d_bias)
            row_losses.copy_(scored.losses)
            row_correct.copy_(scored.correct)
            smoothing_loss -= scored.logit_sums.sum() * (smoothing / classes)
            if differentiate:
                d_rows.copy_(input_gradient(scored.d_logits, weight))
            if differentiate and ctx.needs_input_grad[1]:
                d_weight = weight_gradient(scored.d_logits, rows, onto=d_weight)
            del scored
        if differentiate:
            ctx.save_for_backward(d_x, d_weight, d_bias)
        ctx.mark_non_differentiable(losses, correct)
        return losses.sum() + smoothing_loss, losses, correct

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        d_x, d_weight, d_bias = ctx.saved_tensors
        d_weight = None if d_weight is None else d_weight.mul_(scale)
        return d_x.mul_(scale), d_weight, d_bias.mul_(scale), None, None, None
