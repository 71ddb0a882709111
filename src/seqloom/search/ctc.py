"""Finding the symbols in CTC's log-posteriors, which are (steps, symbols), and their steps."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloom.data.layout import Indices
from seqloom.kernels.numba_internals import jit
from seqloom.search.spelling import Spelled, WordScorer

_LEAST_POSTERIOR = 1e-4
_ALIGNMENT_CELLS = 1 << 28  # of a byte each
_NARROWEST_BAND = 256
# In nats a step. Free ends would hold a band at the start, and free pauses would stretch words.
_COST_AT_ENDS = 2.0
_COST_OF_UNKNOWN = 2.5
_COST_BETWEEN_WORDS = 3.0
_COST_OF_LINGERING = 0.1


def best_path(log_posteriors: NDArray[Any], blank: int) -> list[int]:
    """Take the best symbol at each step, and drop the repeats and the blanks."""
    path = log_posteriors.argmax(1)
    is_new = np.diff(path, prepend=blank) != 0
    return path[is_new & (path != blank)].tolist()


@dataclass(eq=False, slots=True)
class _Prefix:
    """The symbols of a hypothesis, as a node in the tree of all hypotheses."""

    parent: "_Prefix | None"
    symbol: int
    spelled: Spelled
    children: dict[int, "_Prefix"] = field(default_factory=dict)

    def symbols(self) -> list[int]:
        symbols = []
        prefix = self
        while prefix.parent:
            symbols.append(prefix.symbol)
            prefix = prefix.parent
        return symbols[::-1]


_Beam = dict[_Prefix, list[float]]
"""For each prefix, the probability of its alignments that end in a blank, and that of the others.
Only their ratios to each other count."""


def prefix_search(
    log_posteriors: NDArray[Any],
    blank: int,
    size: int,
    words: WordScorer | None = None,
    least: float = _LEAST_POSTERIOR,
) -> list[int]:
    """Search for the symbols whose alignments are likeliest together (Hannun et al., 2014).

    At each step it tries up to `size` symbols, of those with a posterior above `least`. It keeps up
    to `size` hypotheses, of those that score above that share of the best one.
    """
    posteriors = np.exp(log_posteriors)
    is_tried = posteriors > least
    is_tried[:, blank] = False
    # Of the steps that have only a blank, the first ends a symbol and the others change nothing.
    is_busy = is_tried.any(1)
    is_busy[1:] |= is_busy[:-1].copy()

    beam: _Beam = {_Prefix(None, blank, Spelled()): [1.0, 0.0]}
    for step in np.flatnonzero(is_busy):
        row = posteriors[step].tolist()
        tried = heapq.nlargest(size, np.flatnonzero(is_tried[step]).tolist(), key=row.__getitem__)
        beam = _best_of(_advanced(beam, row, tried, blank, words), size, least)

    def final_score(prefix: _Prefix) -> float:
        return math.log(sum(beam[prefix])) + (words.finish(prefix.spelled) if words else 0)

    return max(beam, key=final_score).symbols()


def _advanced(
    beam: _Beam, posteriors: list[float], tried: list[int], blank: int, words: WordScorer | None
) -> _Beam:
    advanced: _Beam = defaultdict(lambda: [0.0, 0.0])
    for prefix, (after_blank, after_symbol) in beam.items():
        both = after_blank + after_symbol
        advanced[prefix][0] += both * posteriors[blank]
        advanced[prefix][1] += after_symbol * posteriors[prefix.symbol]
        for symbol in tried:
            child = prefix.children.get(symbol)
            if child is None:
                spelled = words.extend(prefix.spelled, symbol) if words else prefix.spelled
                child = _Prefix(prefix, symbol, spelled)
            # A symbol can follow itself only after a blank.
            before = after_blank if symbol == prefix.symbol else both
            advanced[child][1] += before * posteriors[symbol]
    return advanced


def _best_of(candidates: _Beam, size: int, least: float) -> _Beam:
    """Keep the best, and scale them so that they do not vanish. Only these join the tree."""
    scores = {x: math.log(p + q) + x.spelled.score for x, (p, q) in candidates.items() if p + q}
    kept = heapq.nlargest(size, scores, key=scores.__getitem__)
    kept = [prefix for prefix in kept if math.exp(scores[prefix] - scores[kept[0]]) >= least]
    highest = max(sum(candidates[prefix]) for prefix in kept)
    for prefix in kept:
        if prefix.parent:
            prefix.parent.children[prefix.symbol] = prefix
    return {prefix: [p / highest for p in candidates[prefix]] for prefix in kept}


def steps_needed(symbols: Sequence[int]) -> int:
    """Count a step for each symbol, and one for a blank between two that are alike."""
    return len(symbols) + int((np.diff(symbols) == 0).sum())


def align(
    log_posteriors: NDArray[Any],
    symbols: Sequence[int],
    blank: int | Sequence[int],
    cells: int = _ALIGNMENT_CELLS,
) -> tuple[Indices, Indices]:
    """Return each symbol's first step on the likeliest alignment, and the step after its last.

    `blank` may name a column of its own for the place before each symbol, and that after the last.
    There must be `steps_needed`. If steps x states is above `cells`, the search keeps to a band of
    states around the best one so far.
    """
    states = np.empty(2 * len(symbols) + 1, np.int64)  # a blank, a symbol, a blank and so on
    states[::2] = blank
    states[1::2] = symbols
    may_skip = np.zeros(len(states), dtype=bool)  # whether a state may follow the last but one
    may_skip[3::2] = np.diff(symbols) != 0
    steps = len(log_posteriors)
    width = min(max(cells // steps, _NARROWEST_BAND), len(states))
    path = _viterbi(np.ascontiguousarray(log_posteriors, np.float32), states, may_skip, width)
    own_states = np.arange(1, len(states), 2)
    return np.searchsorted(path, own_states), np.searchsorted(path, own_states, side="right")


def align_words(
    log_posteriors: NDArray[Any],
    symbols: Sequence[int],
    is_in_word: Sequence[bool],
    blank: int,
    unknown: int,
) -> tuple[Indices, Indices]:
    """Align a transcript that may leave out some of the speech, and return what `align` does.

    Outside words, any symbol can stand for a blank, at a cost. So can any for an `unknown` one.
    `is_in_word` says of each symbol but the first whether it goes on with the word before it.
    """
    blanks, best = log_posteriors[:, blank], log_posteriors.max(1)
    spoken = np.delete(log_posteriors, blank, 1).max(1)
    at_ends, between, within, anything = log_posteriors.shape[1] + np.arange(4)
    columns = [
        log_posteriors,
        np.maximum(blanks, best - _COST_AT_ENDS),
        np.maximum(blanks, best - _COST_BETWEEN_WORDS),
        blanks - _COST_OF_LINGERING,
        np.maximum(blanks - 2 * _COST_OF_LINGERING, spoken - _COST_OF_UNKNOWN),
    ]
    gaps = [at_ends, *np.where(is_in_word, within, between), at_ends]
    wanted = [anything if symbol == unknown else symbol for symbol in symbols]
    return align(np.column_stack(columns), wanted, gaps)


@jit()
def _viterbi(log_posteriors: Any, states: Any, may_skip: Any, width: int) -> Any:
    """Return the state at each step."""
    steps, count = len(log_posteriors), len(states)
    to_go = np.zeros(count, np.int64)  # the fewest further steps from each state to the end
    for s in range(count - 3, -1, -1):
        to_go[s] = 1 + to_go[s + 2 if may_skip[s + 2] else s + 1]

    scores = np.full(count, -np.inf)
    scores[0] = 0
    moves = np.zeros((steps, width), np.uint8)
    firsts = np.zeros(steps, np.int64)
    first = best = 0
    for t in range(steps):
        before, first = first, max(first, min(best - width // 2, count - width))
        firsts[t] = first
        highest = -np.inf
        for s in range(first + width - 1, first - 1, -1):  # downwards, so it can work in place
            move = 1 if s > 0 and scores[s - 1] > scores[s] else 0
            if may_skip[s] and scores[s - 2] > scores[s - move]:
                move = 2
            moves[t, s - first] = move
            score = scores[s - move] + log_posteriors[t, states[s]]
            scores[s] = score if t + to_go[s] < steps else -np.inf
            if scores[s] > highest:
                best, highest = s, scores[s]
        scores[before:first] = -np.inf

    path = np.empty(steps, np.int64)
    for t in range(steps - 1, -1, -1):
        path[t] = best
        best -= int(moves[t, best - firsts[t]])
    return path
