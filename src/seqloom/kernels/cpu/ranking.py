"""The likeliest few classes of each row, without sorting or normalising the rest."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.layout import Floats, Ids
from seqloom.kernels.cpu.kernel import compiles, each_block, exp, fetch_next_row, helper
from seqloom.kernels.cpu.simd import VECTOR_WIDTH, any_exceeds, horizontal_sum
from seqloom.kernels.numba_internals import jit

_CPU_CHUNK_ROWS = 96  # enough to hide the time that the output layer's weights take to arrive


def likeliest(
    output: Callable[[Tensor], Tensor],
    states: Tensor,
    count: int,
    banned: Sequence[int] = (),
    wanted: Sequence[int] = (),
) -> tuple[NDArray[Any], Ids]:
    """Compute `top_k` of `output(states)`. On the CPU only a few rows of logits exist at a time."""
    if not states.is_cpu or len(states) <= _CPU_CHUNK_ROWS:
        return top_k(output(states), count, banned, wanted)
    chunks = states.tensor_split(-(-len(states) // _CPU_CHUNK_ROWS))
    ranked = (top_k(output(rows), count, banned, wanted) for rows in chunks)
    scores, classes = zip(*ranked, strict=True)
    return np.concatenate(scores), np.concatenate(classes)


def top_k(
    logits: Tensor, count: int, banned: Sequence[int] = (), wanted: Sequence[int] = ()
) -> tuple[NDArray[Any], Ids]:
    """Return each row's `count` largest log-probabilities in falling order, and their classes.

    `logits` is (rows, classes), and may be overwritten. The `banned` classes keep their share of
    the probability, but are ranked as if they had none. The `wanted` classes, banned or not,
    follow in further columns.
    """
    if not compiles(logits):
        return top_k_reference(logits, count, banned, wanted)
    count = min(count, logits.shape[1])
    scores = np.full((len(logits), count + len(wanted)), -np.inf, np.float32)
    classes = np.zeros(scores.shape, np.int64)
    classes[:, count:] = wanted
    is_banned = _marked(logits.shape[1], *banned)
    _rank(scores, classes, logits.contiguous().numpy(), count, is_banned)
    return scores, classes


@lru_cache(maxsize=8)
def _marked(size: int, *classes: int) -> NDArray[np.bool_]:
    return np.isin(np.arange(size), classes)


def top_k_reference(
    logits: Tensor, count: int, banned: Sequence[int] = (), wanted: Sequence[int] = ()
) -> tuple[NDArray[Any], Ids]:
    """Compute `top_k` in tensor operations, as the reference and for other devices and types."""
    log_probabilities = logits.log_softmax(1)
    wanted_classes = torch.tensor(wanted, dtype=torch.int64, device=logits.device)
    wanted_scores = log_probabilities[:, wanted_classes]
    log_probabilities[:, list(banned)] = -torch.inf
    scores, classes = log_probabilities.topk(min(count, logits.shape[1]))
    scores = torch.cat([scores, wanted_scores], dim=1)
    classes = torch.cat([classes, wanted_classes.expand(len(logits), -1)], dim=1)
    return scores.cpu().numpy(), classes.cpu().numpy()


@helper
def insert(best: Any, best_classes: Any, logit: float, index: int) -> None:
    """Put a logit in its place among the best, which drops the last of them."""
    rank = len(best) - 1
    while rank > 0 and logit > best[rank - 1]:
        best[rank] = best[rank - 1]
        best_classes[rank] = best_classes[rank - 1]
        rank -= 1
    best[rank] = logit
    best_classes[rank] = index


@jit(counts_references=False)
def _rank(scores: Any, classes: Any, logits: Any, count: int, is_banned: Any) -> None:
    """Keep each row's largest logits in order by insertion, then normalise only those."""
    for r in range(len(logits)):
        row = logits[r]
        for column in range(count, scores.shape[1]):
            scores[r, column] = row[classes[r, column]]

        best, peak = scores[r, :count], np.float32(-np.inf)
        for block, u in enumerate(each_block(row)):
            if any_exceeds(row[u], best[-1]):
                first = block * VECTOR_WIDTH
                for index in range(first, min(first + VECTOR_WIDTH, len(row))):
                    if row[index] > best[-1]:
                        peak = max(peak, row[index])
                        if not is_banned[index]:
                            insert(best, classes[r], row[index], index)
        mass: Any = 0.0
        for u in each_block(row):
            fetch_next_row(logits, r, u)
            row[u] = exp(row[u] - peak)
            mass = mass + row[u]  # read back, so that elements past the end add nothing
        log_mass = np.log(horizontal_sum(mass))
        for column in range(scores.shape[1]):
            scores[r, column] = (scores[r, column] - peak) - log_mass


@jit(nogil=False)
def place_of_share(weights: Floats, share: float) -> int:
    """Find where the running sum of the weights passes a share of the whole, which is below 1."""
    whole = running = 0.0
    for weight in weights:
        whole += weight
    for place, weight in enumerate(weights):
        running += weight
        if running > share * whole:
            return place
    return len(weights) - 1
