"""Which tokens may extend a hypothesis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.layout import Ids, Indices, Lengths
from seqloom.kernels.cpu.ranking import likeliest

FREE = -1
"""As the predecessor of a sentinel: it has none, and may come anywhere."""


@dataclass(frozen=True)
class Constraints:
    """What the hypotheses of a batch of sentences must keep to.

    Each has from one token to its sentence's limit, none of them banned. It has each of its
    sentence's sentinels exactly once, and after that sentinel's predecessor.
    """

    end_id: int
    limits: Lengths
    banned: Sequence[int] = ()
    """It includes all the sentinels."""
    sentinels: Sequence[int] = ()
    predecessors: Sequence[Sequence[int]] = ()
    """For each sentence, an entry for each sentinel that it has: `FREE`, or an earlier one's
    number."""

    def extensions(
        self,
        output: Callable[[Tensor], Tensor],
        states: Tensor,
        history: Ids,
        owners: Indices,
        count: int,
    ) -> tuple[NDArray[Any], Ids]:
        """Return the log-probabilities and ids of candidates that include each row's `count` best.

        `history` is (rows, time), and starts with the end marker. What may not come has -inf.
        """
        is_first = history.shape[1] == 1
        if not any(self.predecessors):
            banned = [*self.banned, self.end_id] if is_first else self.banned
            return likeliest(output, states, count, banned)

        special = [*self.sentinels, self.end_id]
        gains, tokens = likeliest(output, states, count, [*self.banned, self.end_id], special)
        ordinary_gains, special_gains = np.split(gains, [-len(special)], axis=1)
        is_pending, is_ready = self._sentinels_to_come(history, owners)
        is_owing = is_pending.any(1)
        is_allowed = np.column_stack([is_ready, ~is_owing & (not is_first)])

        # A model that wants to end too soon, or wants another sentinel, gets the next that is due.
        # Otherwise one that has not learned them would ramble up to the limit.
        refused = np.logaddexp.reduce(np.where(is_allowed, -np.inf, special_gains), axis=1)
        special_gains[~is_allowed] = -np.inf
        due = np.flatnonzero(is_owing), is_pending[is_owing].argmax(1)
        special_gains[due] = np.logaddexp(special_gains[due], refused[is_owing])

        room = self.limits[owners] - (history.shape[1] - 1)
        ordinary_gains[is_pending.sum(1) >= room] = -np.inf
        return gains, tokens

    def _sentinels_to_come(self, history: Ids, owners: Indices) -> tuple[NDArray[Any], ...]:
        """Mark the sentinels that each row lacks, and those of them that may come next."""
        counts, predecessors = self._table
        is_placed = (history[:, :, None] == np.asarray(self.sentinels)).any(1)
        is_pending = (np.arange(len(self.sentinels)) < counts[owners, None]) & ~is_placed
        before = predecessors[owners]
        is_unblocked = (before == FREE) | np.take_along_axis(is_placed, before, axis=1)
        return is_pending, is_pending & is_unblocked

    @cached_property
    def _table(self) -> tuple[Lengths, Indices]:
        """Each sentence's number of sentinels, and the predecessors as (sentences, sentinels)."""
        table = np.full((len(self.limits), len(self.sentinels)), FREE)
        for row, own in zip(table, self.predecessors, strict=True):
            row[: len(own)] = own
        return np.array([len(own) for own in self.predecessors]), table
