"""The ids of one side of a batch, before they are laid out for a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from seqloom.data.arrays import Ids, Indices, Lengths
from seqloom.data.layout import Layout, RowMajor, offsets_of
from seqloom.data.sequences import Sequences


@dataclass(frozen=True)
class Sentences:
    """Some sentences one after another, each with its end marker."""

    ids: Ids
    lengths: Lengths

    @classmethod
    def among(cls, sequences: Sequences, items: Indices) -> Self:
        layout = RowMajor(sequences.lengths[items])
        ids = sequences.values[sequences.offsets[items][layout.rows] + layout.times]
        return cls(ids.astype(np.int64), layout.lengths)

    @classmethod
    def of(cls, sentences: Sequence[Sequence[int]], end_id: int) -> Self:
        """Take sentences that are given without their end markers."""
        lengths = np.array([len(ids) + 1 for ids in sentences])
        return cls(np.array([token for ids in sentences for token in (*ids, end_id)]), lengths)

    @property
    def rows(self) -> Indices:
        """The sentence that each id belongs to."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def replaced(self, places: Indices, pairs: Ids) -> Self:
        """Put two ids, from the rows of `pairs`, where each of those places has one."""
        ids = self.ids.copy()
        ids[places] = pairs[:, 1]
        growth = np.bincount(self.rows[places], minlength=len(self.lengths))
        return type(self)(np.insert(ids, places, pairs[:, 0]), self.lengths + growth)

    def in_layout(self, layout: Layout, shift: int = 0) -> Ids:
        """Lay the ids out. The one before a sentence's first is always some end marker."""
        return self.ids[offsets_of(self.lengths)[layout.rows] + layout.times + shift]
