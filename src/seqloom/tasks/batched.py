"""Running a model over examples that are at hand, in batches of similar length."""

from collections.abc import Callable, Iterable, Sized
from typing import TypeVar

from seqloom.data.arrays import Ints
from seqloom.data.plans import POSITIONS, similar_lengths
from seqloom.training.lanes import Lanes

R = TypeVar("R")


def map_batched(
    run: Callable[[Ints], Iterable[R]],
    lengths: Sized,
    size: int,
    lanes: Lanes,
    positions: int = POSITIONS,
) -> list[R]:
    """Each example's result, in order. `run` gives the results of the examples that it is named."""
    batches = similar_lengths(lengths, min(size, -(-len(lengths) // lanes.count)), positions)
    found: dict[int, R] = {}
    for items, results in zip(batches, lanes.map(run, batches), strict=True):
        found.update(zip(items, results, strict=True))
    return [found[item] for item in range(len(lengths))]
