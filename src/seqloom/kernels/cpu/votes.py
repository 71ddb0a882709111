"""Counting the votes of a neural cache, in one pass over each position's cosines."""

from typing import Any

from seqloom.kernels.cpu.kernel import each_block, exceeds, exp
from seqloom.kernels.cpu.simd import horizontal_sum
from seqloom.kernels.numba_internals import jit


@jit(error_model="numpy", counts_references=False)
def count_votes(
    out: Any, cosines: Any, words: Any, columns: Any, reaches: Any, fades: Any, sharpness: float
) -> None:
    """Write the sum of each row's votes, and of those for its own word, to `out[0]` and `out[1]`.

    A row's voters are as many as its reach, and end before its own column. `fades` ends with the
    factor of the nearest. `words` has each column's id, as a float.
    """
    for r in range(len(cosines)):
        voters = slice(columns[r] - reaches[r], columns[r])
        alike, said, fade = cosines[r, voters], words[voters], fades[len(fades) - reaches[r] :]
        every: Any = 0.0
        right: Any = 0.0
        for u in each_block(alike):
            vote = exp((alike[u] - 1) * sharpness) * fade[u]
            gap = said[u] - words[columns[r]]
            every = every + vote
            right = right + vote * exceeds(1, gap * gap)
        out[0, r], out[1, r] = horizontal_sum(every), horizontal_sum(right)
