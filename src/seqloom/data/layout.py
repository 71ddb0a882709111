"""Two ways to lay out sequences of unequal length in one matrix, without padding.

Both give `rows` and `times`: for each position of the matrix, the sequence it belongs to and
its place in that sequence. Indices stay NumPy arrays, so using them never waits for a device.
"""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from seqloom.data.arrays import Ints


def offsets_of(lengths: ArrayLike) -> Ints:
    """Where each of several consecutive runs starts, followed by where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def cut_long(offsets: Ints, longest: int, piece: int) -> Ints:
    """The offsets of consecutive runs, after those above `longest` are cut into pieces."""
    long = np.flatnonzero(np.diff(offsets) > longest)
    cuts = [np.arange(offsets[run] + piece, offsets[run + 1], piece) for run in long]
    return np.sort(np.concatenate([offsets, *cuts])) if cuts else offsets


class RowMajor:
    """One sequence after another: the layout for attention."""

    def __init__(self, lengths: ArrayLike) -> None:
        self.lengths = np.asarray(lengths, dtype=np.int64)
        self.offsets = offsets_of(self.lengths)
        self.longest = int(self.lengths.max())
        self.rows = np.repeat(np.arange(len(self.lengths)), self.lengths)
        self.times = np.arange(len(self.rows)) - self.offsets[self.rows]

    @cached_property
    def mask(self) -> NDArray[np.bool_]:
        """Which cells of the padded (sequence, time) grid are real."""
        return np.arange(self.longest) < self.lengths[:, None]


class TimeMajor:
    """One time step after another, the longest sequences first: the layout for recurrence.

    A recurrent layer keeps its *history* in a matrix with one more block in front, which holds
    the initial state. `starts[t]` is where the state that step `t` reads begins in it.
    """

    def __init__(self, lengths: ArrayLike) -> None:
        self.lengths = np.asarray(lengths, dtype=np.int64)
        self.longest = int(self.lengths.max())
        self.order = np.argsort(-self.lengths, kind="stable")
        self.ranks = np.argsort(self.order)
        running = np.arange(self.longest)[:, None] < self.lengths[self.order]
        self.times, self._places = np.nonzero(running)
        self.rows = self.order[self._places]
        self.sizes = np.bincount(self.times, minlength=self.longest)
        self.starts = offsets_of([len(self.lengths), *self.sizes])

    @cached_property
    def previous(self) -> Ints:
        """For each position, the row of the history that came before it."""
        return self.starts[self.times] + self._places

    @cached_property
    def final(self) -> Ints:
        """For each sequence, its last row of the history."""
        return self.starts[self.lengths] + self.ranks

    @cached_property
    def reversal(self) -> Ints:
        """The permutation of positions that turns every sequence round; its own inverse."""
        return self.positions(self.rows, self.lengths[self.rows] - 1 - self.times)

    def positions(self, rows: Ints, times: Ints) -> Ints:
        """Where these steps of these sequences lie."""
        return self.starts[times + 1] - len(self.lengths) + self.ranks[rows]


Layout = RowMajor | TimeMajor
