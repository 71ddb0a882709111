"""Beam search over a batch of sentences. Only live hypotheses are ever given to the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from seqloom.data.layout import Ids, Indices
from seqloom.kernels.cpu.beams import first_beams, next_beams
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
    end_id, limits = constraints.end_id, np.asarray(constraints.limits)
    slots, live = first_beams(len(limits), beam, end_id)
    while len(live.owners):
        states = step(live.history[:, -1], live.parents, live.owners)
        found = constraints.extensions(output, states, live.history, live.owners, beam)
        penalty = float(length_penalty(live.history.shape[1], alpha, k))
        slots, live = next_beams(slots, live.log_probabilities, *found, penalty, limits, end_id)
    lengths = (slots.history != end_id).sum(2)
    sentences = zip(slots.history.tolist(), lengths.tolist(), slots.scores.tolist(), strict=True)
    return [
        [
            Hypothesis(ids[1 : 1 + length], score)
            for ids, length, score in zip(*sentence, strict=True)
            if score > -np.inf
        ]
        for sentence in sentences
    ]
