"""Two ways to lay out sequences of unequal length in one matrix, without padding.

Both give `rows` and `times`: for each position of the matrix, the sequence it belongs to and
its place in that sequence. Indices stay NumPy arrays, so using them never waits for a device.

The names of the kinds of array that all the packages pass around are here too.
"""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.floating]
Ints = NDArray[np.int64]
"""Integers of none of the kinds below, such as counts."""

Ids = Ints
"""Tokens or classes."""

Indices = Ints
"""Places in another array, or the numbers of some examples."""

Lengths = Ints
"""The length of each sequence. With several lengths for each, as for pairs, a row each."""

Offsets = Ints
"""Where each of several consecutive runs starts, followed by where the last one ends."""

Rows = Ints
"""A planned batch: a row for each example, with the columns that `data.plans` names."""


def offsets_of(lengths: ArrayLike) -> Offsets:
    """Return where each of several consecutive runs starts, followed by where the last one ends."""
    ends = np.asarray(lengths).cumsum()
    offsets = np.zeros(len(ends) + 1, np.int64)
    offsets[1:] = ends
    return offsets


def cut_long(offsets: Offsets, longest: int, piece: int) -> Offsets:
    """Cut the runs above `longest` into pieces of length `piece`, and return the new offsets."""
    long_runs = np.flatnonzero(np.diff(offsets) > longest)
    cuts = [np.arange(offsets[run] + piece, offsets[run + 1], piece) for run in long_runs]
    return np.sort(np.concatenate([offsets, *cuts])) if cuts else offsets


class RowMajor:
    """Lays out one sequence after another, as attention needs them."""

    def __init__(self, lengths: ArrayLike, longest: int = 0) -> None:
        self.lengths = np.asarray(lengths, dtype=np.int64)
        self.offsets = offsets_of(self.lengths)
        self.longest = max(int(self.lengths.max()), longest)
        """The length that a padded grid gives each sequence."""
        self.rows = np.arange(len(self.lengths)).repeat(self.lengths)
        self.times = np.arange(len(self.rows)) - self.offsets[self.rows]
        self.is_even = len(self.rows) == len(self.lengths) * self.longest
        """Whether all have one length, so that the matrix is its own padded grid."""

    @cached_property
    def mask(self) -> NDArray[np.bool_]:
        """Mark the cells of the padded (sequences, time) grid that are real."""
        return np.arange(self.longest) < self.lengths[:, None]


class TimeMajor:
    """Lays out one time step after another, the longest sequences first, as recurrence needs them.

    `order` lists the sequences from longest to shortest, and `ranks` is its inverse. `sizes[t]` is
    the number of sequences that reach step `t`.

    A recurrent layer keeps its *history* in a matrix with one more block in front, which holds
    the initial state. `starts[t]` is where the state that step `t` reads begins in it.
    """

    def __init__(self, lengths: ArrayLike) -> None:
        self.lengths = np.asarray(lengths, dtype=np.int64)
        self.longest = int(self.lengths.max())
        self.order = np.argsort(-self.lengths, kind="stable")
        self.ranks = np.argsort(self.order)
        active = np.arange(self.longest)[:, None] < self.lengths[self.order]  # (time, sequences)
        self.times, self._position_ranks = np.nonzero(active)
        self.rows = self.order[self._position_ranks]
        self.sizes = np.bincount(self.times, minlength=self.longest)
        self.starts = offsets_of([len(self.lengths), *self.sizes])

    @cached_property
    def previous(self) -> Indices:
        """Give, for each position, the row of the history that came before it."""
        return self.starts[self.times] + self._position_ranks

    @cached_property
    def final(self) -> Indices:
        """Give each sequence's last row of the history."""
        return self.starts[self.lengths] + self.ranks

    @cached_property
    def reversal(self) -> Indices:
        """Give the permutation of positions that reverses every sequence. It is its own inverse."""
        return self.positions(self.rows, self.lengths[self.rows] - 1 - self.times)

    def positions(self, rows: Indices, times: Indices) -> Indices:
        """Return where these steps of these sequences lie."""
        return self.starts[times + 1] - len(self.lengths) + self.ranks[rows]


Layout = RowMajor | TimeMajor


class PrefixTree:
    """The different beginnings of some sequences. A causal model computes each only once.

    Each *node* is a token with all that comes before it. `nodes` gives each position's, and
    `firsts` one position for each node. A node's number is above those of the tokens before it.
    """

    def __init__(self, ids: Ids, layout: RowMajor) -> None:
        self.nodes = np.empty(len(ids), np.int64)
        sequences = np.split(ids, layout.offsets[1:-1])
        numbers = np.split(self.nodes, layout.offsets[1:-1])
        firsts, count = [], 0
        last_ids = last_nodes = ids[:0]
        for row in sorted(range(len(sequences)), key=lambda row: sequences[row].tobytes()):
            own, both = sequences[row], min(len(sequences[row]), len(last_ids))
            shared = int(np.append(own[:both] == last_ids[:both], False).argmin())
            numbers[row][:shared] = last_nodes[:shared]
            numbers[row][shared:] = np.arange(count, count + len(own) - shared)
            firsts.append(np.arange(layout.offsets[row] + shared, layout.offsets[row + 1]))
            count += len(own) - shared
            last_ids, last_nodes = own, numbers[row]
        self.firsts = np.concatenate(firsts)
