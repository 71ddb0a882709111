"""A training loss that scores each target against a sample of the classes, and not all of them.

The classes are cut into strata, and one is drawn from each. A row's target joins those, and every
logit is raised by the log of its stratum's size. The model that minimises this loss is, nearly, the
one that minimises the full cross-entropy (Bengio and Senécal, 2008).
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqloom.data.layout import Ids
from seqloom.kernels.devices import take, to_device
from seqloom.kernels.loss import linear_cross_entropy

_ABSENT = -50.0
"""A logit that has next to no probability. A lower one would give subnormal numbers, which some
CPUs multiply slowly."""


class SampledLoss(NamedTuple):
    total: Tensor
    """The loss among the sampled classes, summed over rows. Only this is differentiable."""
    full: Tensor
    """An estimate of that sum among all the classes."""


class Strata:
    """Runs of classes that are about equally frequent in all, if the classes follow Zipf's law.

    The commonest classes come first. Each of them is a stratum, and so is in every sample.
    """

    def __init__(self, classes: int, count: int) -> None:
        ends = [0]
        for left in range(count, 0, -1):  # each grows by the factor that would use up the rest
            growth = ((classes + 1) / (ends[-1] + 1)) ** (1 / left)
            ends.append(max(round((ends[-1] + 1) * growth) - 1, ends[-1] + 1))
        self.starts = np.array(ends[:-1])
        self.sizes = np.diff(ends)
        self.of_class = np.repeat(np.arange(count), self.sizes)

    def draw(self, random: np.random.Generator) -> Ids:
        return self.starts + random.integers(self.sizes)


def sampled_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor, targets: Ids, strata: Strata, drawn: Ids
) -> SampledLoss:
    """Score `x @ weight.T + bias` against the targets, among them and the classes `drawn`.

    `x` is (rows, width), `weight` (classes, width), `bias` (classes,) and `targets` (rows,).
    """
    x = x.to(weight.dtype)
    classes = np.concatenate([drawn, targets])
    parts = [len(drawn), len(targets)]
    sizes = to_device(strata.sizes[strata.of_class[classes]], x.device).to(bias.dtype)
    drawn_weight, target_weight = take(weight, classes).split(parts)
    drawn_bias, target_bias = (take(bias, classes) + sizes.log()).split(parts)

    # One more class stands for whichever target a row has, unless that was drawn. Its logit comes
    # in as one more feature, which only that class reads.
    places = strata.of_class[targets]
    is_drawn = drawn[places] == targets
    target_logits = (x * target_weight).sum(1) + target_bias
    target_logits = target_logits.masked_fill(to_device(is_drawn, x.device), _ABSENT)
    loss = linear_cross_entropy(
        torch.cat([x, target_logits[:, None]], dim=1),
        torch.block_diag(drawn_weight, weight.new_ones(1, 1)),
        torch.cat([drawn_bias, bias.new_zeros(1)]),
        to_device(np.where(is_drawn, places, len(drawn)), x.device),
    )

    # The target was counted as often as its stratum has classes, and the estimate takes that back.
    target_sizes = sizes[len(drawn) :]
    excess = (target_sizes - (target_sizes - 1) * (-loss.per_row).exp()).log()
    return SampledLoss(loss.total, (loss.per_row + excess).sum())
