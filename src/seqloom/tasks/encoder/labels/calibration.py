"""Making probabilities mean what they say, and choosing where to cut them."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

_BINS = 15
_WIDEST_FACTOR = 10
_HALVINGS = 12


def fit_temperature(logits: Tensor, flags: Tensor, squash: Callable[[Tensor], Tensor]) -> float:
    """Find the one with the least cross-entropy (Guo et al., 2017). `flags` mark the true labels.

    One more example is imagined, with no preference, so a few right answers do not make it certain.
    """
    targets = (flags * len(flags) + squash(0 * logits)) / (len(flags) + 1)
    low, high = 1 / _WIDEST_FACTOR, float(_WIDEST_FACTOR)
    for _ in range(_HALVINGS):
        middle = (low * high) ** 0.5
        is_too_sure = ((squash(logits / middle) - targets) * logits).sum() > 0
        low, high = (middle, high) if is_too_sure else (low, middle)
    return float(f"{(low * high) ** 0.5:.3g}")


def fit_thresholds(probabilities: Tensor, flags: Tensor) -> list[float]:
    """Give each label half of the best F1 that any threshold has for it.

    For true probabilities that is the best threshold (Lipton et al., 2014), and on a few examples
    it is far steadier than the one that did best.
    """
    right = flags.gather(0, probabilities.argsort(dim=0, descending=True, stable=True)).cumsum(0)
    given = right.new_ones(right.shape).cumsum(0)
    best = (2 * right / (given + right[-1])).amax(0)
    return [float(f"{x / 2:.3g}") if x else 0.5 for x in best.tolist()]


def calibration_error(probabilities: Tensor, is_right: Tensor) -> float:
    """Take the mean gap between confidence and accuracy, in bins of equal width."""
    chances = probabilities.nan_to_num().flatten().double().numpy()
    bins = np.minimum(chances * _BINS, _BINS - 1).astype(np.int64)
    return float(abs(np.bincount(bins, chances - is_right.flatten().numpy())).sum() / len(bins))
