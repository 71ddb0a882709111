"""The likeliest few classes of each row, without sorting or normalising the rest."""

from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.arrays import Ints
from seqloom.nn.kernel import compiles, each_block, exp
from seqloom.nn.simd import lane_sum


def top_k(logits: Tensor, count: int, banned: int = -1) -> tuple[NDArray[Any], Ints]:
    """Each row's `count` largest log-probabilities in falling order, and their classes.

    The `banned` class keeps its share of the probability, but is ranked as if it had none.
    The logits may be overwritten.
    """
    if not compiles(logits):
        return top_k_reference(logits, count, banned)
    shape = len(logits), min(count, logits.shape[1])
    gains, classes = np.full(shape, -np.inf, np.float32), np.zeros(shape, np.int64)
    _rank(gains, classes, logits.contiguous().numpy(), banned)
    return gains, classes


def top_k_reference(logits: Tensor, count: int, banned: int = -1) -> tuple[NDArray[Any], Ints]:
    """The reference, and the path for other devices and types."""
    log_probabilities = logits.log_softmax(1)
    if banned >= 0:
        log_probabilities[:, banned] = -torch.inf
    gains, classes = log_probabilities.topk(min(count, logits.shape[1]))
    return gains.cpu().numpy(), classes.cpu().numpy()


@numba.njit(nogil=True, cache=True)
def _rank(gains: Any, classes: Any, logits: Any, banned: int) -> None:
    for r in range(len(logits)):
        row, best, named = logits[r], gains[r], classes[r]
        worst = best[-1]
        for index in range(len(row)):
            if row[index] > worst and index != banned:
                at = len(best) - 1
                while at > 0 and row[index] > best[at - 1]:
                    best[at], named[at] = best[at - 1], named[at - 1]
                    at -= 1
                best[at], named[at] = row[index], index
                worst = best[-1]
        peak = best[0] if banned < 0 else max(best[0], row[banned])
        mass: Any = 0.0
        for u in each_block(row):
            row[u] = exp(row[u] - peak)
            mass = mass + row[u]  # read back, so that lanes past the end add nothing
        for at in range(len(best)):
            best[at] = (best[at] - peak) - np.log(lane_sum(mass))
