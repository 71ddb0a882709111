"""What a data set makes of some planned rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from seqloom.data.layout import TimeMajor


@dataclass(frozen=True)
class Batch:
    """The arrays that a model is given. Each task adds its own."""

    counts: Mapping[str, float]
    """What losses are divided by: `tokens`, `examples`, and whatever else the task counts."""
    positions: int
    """How many vectors the model holds between two of its layers."""

    def chunks(self, count: int) -> Sequence["Batch"]:
        """Cut the batch into at most that many stretches of time, each with all the rows."""
        return [self]


@dataclass(frozen=True)
class RecurrentBatch(Batch):
    """A batch that is laid out a time step after another."""

    layout: TimeMajor

    def chunks(self, count: int) -> list[Self]:
        """Cut it in time. Each of its arrays must have a row for each position."""
        arrays = {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        size = -(-self.layout.longest // count)
        chunks = []
        for first in range(0, self.layout.longest, size):
            layout = TimeMajor((self.layout.lengths - first).clip(0, size))
            places = self.layout.positions(layout.rows, layout.times + first)
            parts: dict[str, Any] = {name: array[places] for name, array in arrays.items()}
            chunks.append(replace(self, positions=len(places), layout=layout, **parts))
        return chunks
