"""Beam search over a batch of sentences. Only live hypotheses are ever given to the model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from seqloom.data.layout import Ids, Indices
from seqloom.search.constraints import Constraints


class DecoderStep(Protocol):
    """A decoder that is part-way through some sentences, and keeps its own state."""

    def __call__(self, tokens: Ids, parents: Indices, owners: Indices, /) -> Tensor:
        """Read a token for each row, and return what the next is predicted from, (rows, width).

        Row i extends row `parents[i]` of the last call (at first, that sentence) and belongs to
        sentence `owners[i]`. Owners ascend, and a finished sentence has no rows.
        """


@dataclass(frozen=True)
class Hypothesis:
    ids: list[int]
    """The tokens, without the end marker."""
    score: float


def length_penalty(length: int, alpha: float, k: float) -> float:
    """Return what the log-probability of that many tokens is divided by (Wu et al., 2016)."""
    return ((k + length) / (k + 1)) ** alpha


def beam_search(
    step: DecoderStep,
    output: Callable[[Tensor], Tensor],
    constraints: Constraints,
    beam: int,
    alpha: float = 0.0,
    k: float = 5.0,
) -> list[list[Hypothesis]]:
    """Find each sentence's hypotheses, best first.

    `output` turns what `step` returns into logits.

    A hypothesis scores its log-probability over the length penalty. Finished ones keep their slot
    and their score, until better ones push them out.
    """
    end_id = constraints.end_id
    limits = constraints.limits
    count = len(limits)
    sentences = np.arange(count)[:, None]
    # These are all (sentence, slot), and the history is (sentence, slot, time).
    scores = np.full((count, beam), -np.inf)
    log_probabilities = np.zeros((count, beam))
    parents = np.repeat(sentences, beam, axis=1)
    live = np.zeros((count, beam), dtype=bool)
    live[:, 0] = True
    history = np.full((count, beam, 1), end_id)
    while live.any():
        owners, slots = np.nonzero(live)
        length = history.shape[2]
        states = step(history[owners, slots, -1], parents[owners, slots], owners)
        gains, tokens = constraints.extensions(output, states, history[owners, slots], owners, beam)
        extended = log_probabilities[owners, slots, None] + gains

        # A live slot's candidates are its best extensions. A finished one has only itself, with
        # another end marker.
        shape = (count, beam, gains.shape[1])
        candidate_scores = np.full(shape, -np.inf)
        candidate_scores[:, :, 0] = scores
        candidate_scores[owners, slots] = extended / length_penalty(length, alpha, k)
        candidate_log_probabilities = np.zeros(shape)
        candidate_log_probabilities[owners, slots] = extended
        candidate_tokens = np.full(shape, end_id)
        candidate_tokens[owners, slots] = tokens

        best = np.argsort(-candidate_scores.reshape(count, -1), axis=1, kind="stable")[:, :beam]
        origins, choices = np.divmod(best, shape[2])
        parents[owners, slots] = np.arange(len(owners))
        parents = parents[sentences, origins]
        scores = candidate_scores[sentences, origins, choices]
        log_probabilities = candidate_log_probabilities[sentences, origins, choices]
        newest = candidate_tokens[sentences, origins, choices]
        history = np.concatenate([history[sentences, origins], newest[..., None]], axis=2)
        live = (newest != end_id) & np.isfinite(scores) & (length < limits[:, None])
    return [_hypotheses(*sentence, end_id) for sentence in zip(history, scores, strict=True)]


def _hypotheses(history: Ids, scores: Iterable[float], end_id: int) -> list[Hypothesis]:
    return [
        Hypothesis(ids[ids != end_id].tolist(), float(score))
        for ids, score in zip(history, scores, strict=True)
        if score > -np.inf
    ]
