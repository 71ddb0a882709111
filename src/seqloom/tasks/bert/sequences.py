"""What the encoder reads: one text or two, between markers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from seqloom.data.arrays import Ids
from seqloom.data.batches import Batch
from seqloom.data.layout import RowMajor
from seqloom.tasks.bert.wordpiece import WordPieces

ID, SEGMENT = range(2)
"""The columns of a marked sequence."""


@dataclass(frozen=True)
class SequenceBatch(Batch):
    layout: RowMajor
    ids: Ids
    segments: Ids

    @classmethod
    def of(cls, sequences: Sequence[Ids]) -> Self:
        """Make a batch, which counts nothing, of what `marked` has made."""
        table = np.concatenate(sequences, dtype=np.int64)
        layout = RowMajor(list(map(len, sequences)))
        return cls({}, len(table), layout, table[:, ID], table[:, SEGMENT])


def marked(parts: Sequence[list[int]], tokenizer: WordPieces) -> Ids:
    """Put the markers round the ids of a text or a pair. The result is (length, 2)."""
    rows = [(tokenizer.start_id, 0)]
    for segment, ids in enumerate(parts):
        rows += [(token, segment) for token in (*ids, tokenizer.end_id)]
    return np.array(rows, np.int64)


def shortened(parts: list[list[int]], longest: int) -> list[list[int]]:
    """Cut a text or a pair so that it fits with its markers. The longer part loses first."""
    room = longest - 1 - len(parts)
    if len(parts) == 1:
        return [parts[0][:room]]
    first, second = parts
    kept = min(len(first), len(second), room // 2)  # of the shorter part
    if len(first) > len(second):
        return [first[: room - kept], second[:kept]]
    return [first[:kept], second[: room - kept]]
