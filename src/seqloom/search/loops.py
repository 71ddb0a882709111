"""Stopping a search that has begun to repeat itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.layout import Ids, Indices
from seqloom.search.constraints import Constraints

_FEWEST_REPEATS = 4
"""People do say a thing three times."""
_FEWEST_TOKENS = 16
_CHECK_EVERY = 4


@dataclass(frozen=True)
class WithoutLoops(Constraints):
    """Ends all of a sentence's hypotheses once its best live one loops."""

    looping: set[int] = field(default_factory=set)
    """The sentences that were ended so."""

    def extensions(
        self,
        output: Callable[[Tensor], Tensor],
        states: Tensor,
        history: Ids,
        owners: Indices,
        count: int,
    ) -> tuple[NDArray[Any], Ids]:
        gains, tokens = super().extensions(output, states, history, owners, count)
        if history.shape[1] % _CHECK_EVERY == 0:
            sentences, best_rows = np.unique(owners, return_index=True)
            looping = sentences[periods_of(history[best_rows]) > 0]
            self.looping.update(looping.tolist())
            is_ended = np.isin(owners, looping)
            gains[is_ended, 1:] = -np.inf
            tokens[is_ended] = self.end_id
        return gains, tokens


def periods_of(rows: Ids) -> Indices:
    """Return the length of the loop that each row ends in, or 0."""
    periods = np.zeros(len(rows), np.int64)
    for period in range(rows.shape[1] // _FEWEST_REPEATS, 0, -1):
        span = max(_FEWEST_TOKENS, _FEWEST_REPEATS * period)
        if span <= rows.shape[1]:
            periods[(rows[:, period - span :] == rows[:, -span:-period]).all(1)] = period
    return periods


def cut_loop(ids: Sequence[int]) -> list[int]:
    """Keep one turn of the loop that the tokens end in, if they do."""
    (period,) = periods_of(np.array([ids]))
    end = len(ids)
    while 0 < period < end and ids[end - 1] == ids[end - 1 - period]:
        end -= 1
    return list(ids[:end])
