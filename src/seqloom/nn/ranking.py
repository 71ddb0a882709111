"""The likeliest few classes of each row, without sorting or normalising the rest."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.arrays import Ids
from seqloom.nn.jit import jit
from seqloom.nn.kernel import compiles, each_block, exp, fetch_next_row, helper
from seqloom.nn.simd import VECTOR_WIDTH, any_exceeds, lane_sum

_CPU_CHUNK_ROWS = 96  # enough to hide the time that the output layer's weights take to arrive


def likeliest(
    output: Callable[[Tensor], Tensor], states: Tensor, count: int, banned: int = -1
) -> tuple[NDArray[Any], Ids]:
    """Compute `top_k` of `output(states)`. On the CPU only a few rows of logits exist at a time."""
    chunks = states.tensor_split(-(-len(states) // _CPU_CHUNK_ROWS) if states.is_cpu else 1)
    scores, classes = zip(*(top_k(output(rows), count, banned) for rows in chunks), strict=True)
    return np.concatenate(scores), np.concatenate(classes)


def top_k(logits: Tensor, count: int, banned: int = -1) -> tuple[NDArray[Any], Ids]:
    """Return each row's `count` largest log-probabilities in falling order, and their classes.

    `logits` is (rows, classes), and may be overwritten. Both results are (rows, count).
    The `banned` class keeps its share of the probability, but is ranked as if it had none.
    """
    if not compiles(logits):
        return top_k_reference(logits, count, banned)
    shape = (len(logits), min(count, logits.shape[1]))
    scores = np.full(shape, -np.inf, np.float32)
    classes = np.zeros(shape, np.int64)
    _rank(scores, classes, logits.contiguous().numpy(), banned)
    return scores, classes


def top_k_reference(logits: Tensor, count: int, banned: int = -1) -> tuple[NDArray[Any], Ids]:
    """Compute `top_k` in tensor operations, as the reference and for other devices and types."""
    log_probabilities = logits.log_softmax(1)
    if banned >= 0:
        log_probabilities[:, banned] = -torch.inf
    scores, classes = log_probabilities.topk(min(count, logits.shape[1]))
    return scores.cpu().numpy(), classes.cpu().numpy()


@helper
def _insert(best: Any, best_classes: Any, logit: float, index: int) -> None:
    """Put a logit in its place among the best, which drops the last of them."""
    rank = len(best) - 1
    while rank > 0 and logit > best[rank - 1]:
        best[rank] = best[rank - 1]
        best_classes[rank] = best_classes[rank - 1]
        rank -= 1
    best[rank] = logit
    best_classes[rank] = index


@jit(_nrt=False)
def _rank(scores: Any, classes: Any, logits: Any, banned: int) -> None:
    """Keep each row's largest logits in order by insertion, then normalise only those."""
    for r in range(len(logits)):
        row = logits[r]
        best = scores[r]
        for block, u in enumerate(each_block(row)):
            if any_exceeds(row[u], best[-1]):
                first = block * VECTOR_WIDTH
                for index in range(first, min(first + VECTOR_WIDTH, len(row))):
                    if row[index] > best[-1] and index != banned:
                        _insert(best, classes[r], row[index], index)
        peak = best[0] if banned < 0 else max(best[0], row[banned])
        mass: Any = 0.0
        for u in each_block(row):
            fetch_next_row(logits, r, u)
            row[u] = exp(row[u] - peak)
            mass = mass + row[u]  # read back, so that lanes past the end add nothing
        for rank in range(len(best)):
            best[rank] = (best[rank] - peak) - np.log(lane_sum(mass))
