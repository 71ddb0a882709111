"""The bookkeeping of a step of search, on any device.

In NumPy it would be some thirty small operations, at each of which the lanes change places in the
interpreter.
"""

from typing import Any, NamedTuple

import numpy as np

from seqloom.data.layout import Floats, Ids, Indices, Lengths
from seqloom.kernels.cpu.kernel import helper
from seqloom.kernels.cpu.ranking import insert
from seqloom.kernels.numba_internals import jit

_NO_ROW = -1


class Slots(NamedTuple):
    """Each sentence's best hypotheses, in order. All are (sentence, slot), and then time."""

    scores: Floats
    history: Ids
    rows: Indices
    """Where a live one is in `Live`."""


class Live(NamedTuple):
    """The hypotheses that go on, a row for each."""

    parents: Indices
    owners: Indices
    log_probabilities: Floats
    history: Ids


def first_beams(count: int, beam: int, start_id: int) -> tuple[Slots, Live]:
    sentences = np.arange(count)
    rows = np.full((count, beam), _NO_ROW)
    rows[:, 0] = sentences
    slots = Slots(np.full((count, beam), -np.inf), np.full((count, beam, 1), start_id), rows)
    return slots, Live(sentences, sentences, np.zeros(count), np.full((count, 1), start_id))


@helper
def _copy(out: Any, x: Any) -> None:
    """Numba takes seconds to compile an assignment to a slice."""
    for place in range(len(x)):
        out[place] = x[place]


@jit(nogil=False)
def next_beams(
    slots: Slots,
    log_probabilities: Floats,
    gains: Floats,
    tokens: Ids,
    penalty: float,
    limits: Lengths,
    end_id: int,
) -> tuple[Slots, Live]:
    """Keep the best candidates: each live row's `tokens`, and each finished hypothesis as it is."""
    count, beam, length = slots.history.shape
    width = gains.shape[1]
    scores, rows = np.full((count, beam), -np.inf), np.full((count, beam), _NO_ROW)
    history = np.full((count, beam, length + 1), end_id)
    parents, owners, picks = np.empty((3, count * beam), np.int64)
    totals, prefixes = np.empty(count * beam), np.empty((count * beam, length + 1), np.int64)
    live = 0
    for sentence in range(count):
        best = scores[sentence]
        for slot, row in enumerate(slots.rows[sentence]):
            for choice in range(1 if row == _NO_ROW else width):
                score = slots.scores[sentence, slot]
                if row != _NO_ROW:
                    score = (log_probabilities[row] + gains[row, choice]) / penalty
                if score > best[-1]:
                    insert(best, picks, score, slot * width + choice)
        for slot in range(beam):
            if best[slot] == -np.inf:
                break
            origin, choice = divmod(picks[slot], width)
            row, own = slots.rows[sentence, origin], history[sentence, slot]
            _copy(own, slots.history[sentence, origin])
            own[length] = end_id if row == _NO_ROW else tokens[row, choice]
            if own[length] != end_id and length < limits[sentence]:
                rows[sentence, slot], parents[live], owners[live] = live, row, sentence
                totals[live] = log_probabilities[row] + gains[row, choice]
                _copy(prefixes[live], own)
                live += 1
    going_on = Live(parents[:live], owners[:live], totals[:live], prefixes[:live])
    return Slots(scores, history, rows), going_on


@jit(nogil=False)
def next_places(places: Indices, parents: Indices, size: int) -> Indices:
    """Give each row its parent's places in a cache of that size, and the first that none lists."""
    extended = np.empty((len(parents), places.shape[1] + 1), np.int64)
    is_taken = np.zeros(size + len(parents), np.bool_)
    for row, parent in enumerate(parents):
        for time, place in enumerate(places[parent]):
            extended[row, time], is_taken[place] = place, True
    free = 0
    for row in range(len(parents)):
        while is_taken[free]:
            free += 1
        extended[row, -1], is_taken[free] = free, True
    return extended
