"""A neural cache (Grave, Joulin and Usunier, 2017): words that a text has used are likely again.

Each earlier position of a sequence votes for the word that followed it, and its vote weighs

    weight * exp(sharpness * (cosine - 1)) / distance ** fading,

where the cosine is between the model's outputs there and here. The model's own distribution has
one vote, so it stands alone where nothing earlier is alike.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.layout import Ids, Indices
from seqloom.kernels.cpu.kernel import compiles
from seqloom.kernels.cpu.products import matmul
from seqloom.kernels.cpu.votes import count_votes
from seqloom.kernels.devices import take, to_device
from seqloom.tasks.language.corpus import TokenBatch
from seqloom.tasks.language.settings import CACHE_LIMIT
from seqloom.training.optimizers import Optimizer

REACH = 2048
"""The farthest position that votes."""

_ROWS = 256
_FIRST_GUESS = 0.4, 9.0, 0.25
_FITTING_STEPS = 12


@dataclass(frozen=True)
class Voters:
    """Some positions of a batch, each with a row for the positions that may vote there."""

    places: Indices
    losses: Tensor
    """The model's own."""
    cosines: Tensor
    words: Ids
    """The word that followed each column."""
    columns: Indices
    """Each position's own."""
    reaches: Indices

    def mixed_losses(self, cache: Sequence[float] | Tensor) -> Tensor:
        """A cache that is being fitted is a tensor, and needs the gradient of the plain way."""
        weight, sharpness, fading = cache
        is_plain = isinstance(cache, Tensor) or not compiles(self.cosines)
        count = self._count_plainly if is_plain else self._count_compiled
        every, right = weight * count(sharpness, fading)
        log_right = right.where(right > 0, 0).log()  # `where` stops the gradient of log 0
        return every.log1p() - log_right.logaddexp(-self.losses)

    def _count_plainly(self, sharpness: Any, fading: Any) -> Tensor:
        log_distances, may_vote, is_right = self._pairs
        votes = (sharpness * (self.cosines - 1) - fading * log_distances).exp() * may_vote
        return torch.stack([votes.sum(1), (votes * is_right).sum(1)])

    def _count_compiled(self, sharpness: Any, fading: Any) -> Tensor:
        out = np.empty((2, len(self.places)), np.float32)
        fades = np.arange(self.reaches.max(), 0, -1, dtype=np.float32) ** np.float32(-fading)
        voters = self.cosines.numpy(), self.words.astype(np.float32), self.columns, self.reaches
        count_votes(out, *voters, fades, float(sharpness))
        return torch.from_numpy(out)

    @cached_property
    def _pairs(self) -> tuple[Tensor, Tensor, Tensor]:
        device, arrays = self.losses.device, (self.words, self.columns, self.reaches)
        words, columns, reaches = (to_device(x, device) for x in arrays)
        distances = columns[:, None] - torch.arange(len(words), device=device)
        return (
            distances.clamp(min=1).to(self.losses.dtype).log(),
            (distances > 0) & (distances <= reaches[:, None]),
            words[columns, None] == words,
        )


def voters_in(
    batch: TokenBatch, outputs: Tensor, losses: Tensor, stride: int = 1
) -> Iterator[Voters]:
    """Go through every position of a batch, or with a `stride` through so few of them."""
    order = np.argsort(batch.layout.rows, kind="stable")  # one sequence after another
    reaches, words = np.minimum(batch.layout.times[order], REACH), batch.targets[order]
    directions = F.normalize(take(outputs, order).to(losses.dtype))
    for first in range(0, len(order), _ROWS * stride):
        here = np.arange(first, min(first + _ROWS * stride, len(order)), stride)
        earlier = slice(first - reaches[first], here[-1] + 1)
        yield Voters(
            order[here],
            take(losses, order[here]),
            matmul(take(directions, here), directions[earlier].T),
            words[earlier],
            here - earlier.start,
            reaches[here],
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
