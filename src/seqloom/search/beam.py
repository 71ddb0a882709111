"""Beam search over a batch of sentences. Only live hypotheses are ever given to the model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from seqloom.data.arrays import Ints
from seqloom.data.vocabulary import END
from seqloom.nn.ranking import top_k


class Step(Protocol):
    def __call__(self, tokens: Ints, parents: Ints, owners: Ints, /) -> Tensor:
        """The logits after each row's token.

        Row i extends row `parents[i]` of the last call (at first, that sentence) and belongs to
        sentence `owners[i]`. Owners ascend, and a finished sentence has no rows.
        """


@dataclass(frozen=True)
class Hypothesis:
    ids: list[int]
    """Without the end marker."""
    score: float


def beam_search(
    step: Step, limits: Ints, beam: int, alpha: float = 0.0, k: float = 5.0
) -> list[list[Hypothesis]]:
    """Each sentence's hypotheses, best first: at least one token long, and at most its limit.

    A hypothesis of t tokens scores its log-probability over ((k + t) / (k + 1)) ** alpha. Finished
    ones keep their slot and their score, until better ones push them out.
    """
    count = len(limits)
    sentences = np.arange(count)[:, None]
    scores = np.full((count, beam), -np.inf)
    totals, parents = np.zeros((count, beam)), np.repeat(sentences, beam, axis=1)
    live = np.zeros((count, beam), dtype=bool)
    live[:, 0] = True
    history = np.full((count, beam, 1), END)
    while live.any():
        owners, slots = np.nonzero(live)
        length = history.shape[2]
        logits = step(history[owners, slots, -1], parents[owners, slots], owners)
        gains, tokens = top_k(logits, beam, banned=END if length == 1 else -1)

        # A live slot offers its best extensions; a finished one offers itself, with another END.
        shape = (count, beam, gains.shape[1])
        offers, sums, offered = np.full(shape, -np.inf), np.zeros(shape), np.full(shape, END)
        offers[:, :, 0] = scores
        sums[owners, slots] = totals[owners, slots, None] + gains
        offers[owners, slots] = sums[owners, slots] / ((k + length) / (k + 1)) ** alpha
        offered[owners, slots] = tokens
        best = np.argsort(-offers.reshape(count, -1), axis=1, kind="stable")[:, :beam]
        chosen = (sentences, *np.divmod(best, shape[2]))

        parents[owners, slots] = np.arange(len(owners))
        parents, scores, totals = parents[chosen[:2]], offers[chosen], sums[chosen]
        history = np.concatenate([history[chosen[:2]], offered[chosen][..., None]], axis=2)
        live = (history[..., -1] != END) & np.isfinite(scores) & (length < limits[:, None])
    return list(map(_hypotheses, history, scores))


def _hypotheses(history: Ints, scores: Iterable[float]) -> list[Hypothesis]:
    filled = ((ids, score) for ids, score in zip(history, scores, strict=True) if score > -np.inf)
    return [Hypothesis(ids[ids != END].tolist(), float(score)) for ids, score in filled]
