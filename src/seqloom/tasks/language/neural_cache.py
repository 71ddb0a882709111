"""A neural cache (Grave, Joulin and Usunier, 2017): words that a text has used are likely again.

Each earlier position of a sequence votes for the word that followed it, and its vote weighs

    weight * exp(sharpness * (cosine - 1)) / distance ** fading,

where the cosine is between the model's outputs there and here. The model's own distribution has
one vote, so it stands alone where nothing earlier is alike.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.layout import Indices
from seqloom.kernels.cpu.products import matmul
from seqloom.kernels.devices import take, to_device
from seqloom.tasks.language.corpus import TokenBatch
from seqloom.tasks.language.settings import CACHE_LIMIT
from seqloom.training.optimizers import Optimizer

REACH = 2048
"""The farthest position that votes."""

_ROWS = 128
_FIRST_GUESS = 0.4, 9.0, 0.25
_FITTING_STEPS = 12


class Voters(NamedTuple):
    """Some positions of a batch, each with a row for the positions that may vote there."""

    places: Indices
    losses: Tensor
    """The model's own."""
    cosines: Tensor
    log_distances: Tensor
    may_vote: Tensor
    is_right: Tensor

    def mixed_losses(self, cache: Sequence[float] | Tensor) -> Tensor:
        weight, sharpness, fading = cache
        votes = (sharpness * (self.cosines - 1) - fading * self.log_distances).exp() * self.may_vote
        right = weight * (votes * self.is_right).sum(1)
        log_right = right.where(right > 0, 0).log()  # `where` stops the gradient of log 0
        return (weight * votes.sum(1)).log1p() - log_right.logaddexp(-self.losses)


def voters_in(
    batch: TokenBatch, outputs: Tensor, losses: Tensor, stride: int = 1
) -> Iterator[Voters]:
    """Go through every position of a batch, or with a `stride` through so few of them."""
    order = np.argsort(batch.layout.rows, kind="stable")  # one sequence after another
    reaches = np.minimum(batch.layout.times[order], REACH)
    directions = F.normalize(take(outputs, order).to(losses.dtype))
    words = to_device(batch.targets[order], losses.device)
    numbers = torch.arange(len(order), device=losses.device)
    for first in range(0, len(order), _ROWS * stride):
        here = slice(first, first + _ROWS * stride, stride)
        earlier = slice(first - reaches[first], here.stop)
        distances = (numbers[here, None] - numbers[earlier]).to(losses.dtype)
        yield Voters(
            order[here],
            take(losses, order[here]),
            matmul(directions[here], directions[earlier].T),
            distances.clamp(min=1).log(),
            (distances > 0) & (distances <= to_device(reaches[here, None], losses.device)),
            words[here, None] == words[earlier],
        )


def with_cache(
    batch: TokenBatch, outputs: Tensor, losses: Tensor, cache: Sequence[float]
) -> Tensor:
    """Turn the model's loss at each position of a batch into that of the model with its cache."""
    mixed = torch.empty_like(losses)
    for voters in voters_in(batch, outputs, losses):
        mixed[voters.places] = voters.mixed_losses(cache)
    return mixed


class _LBFGS(torch.optim.LBFGS):
    add_param_group = Optimizer.add_param_group  # which does not import PyTorch's compiler


def fit_cache(sample: Sequence[Voters]) -> list[float]:
    """Find the weight, the sharpness and the fading with the least loss."""
    guess = sample[0].losses.new_tensor(_FIRST_GUESS)
    logits = (guess / CACHE_LIMIT).logit().requires_grad_()
    optimizer = _LBFGS([logits], max_eval=_FITTING_STEPS, line_search_fn="strong_wolfe")
    count = sum(len(voters.places) for voters in sample)

    def mean_loss() -> float:
        logits.grad, total = None, 0.0
        for voters in sample:
            loss = voters.mixed_losses(CACHE_LIMIT * logits.sigmoid()).sum() / count
            loss.backward()
            total += loss.item()
        return total

    optimizer.step(mean_loss)
    return [float(f"{x:.2g}") for x in (CACHE_LIMIT * logits.sigmoid()).tolist()]
