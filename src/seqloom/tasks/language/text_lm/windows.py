"""Documents cut into windows that fit the model's context, and packed into batches.

A window never reaches into another document, and a batch has no padding.
"""

from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from seqloom.data.dataset import Batch, Dataset
from seqloom.data.layout import Ids, Indices, Ints, Lengths, Offsets, RowMajor, Rows, offsets_of
from seqloom.data.plans import ITEM
from seqloom.settings.data import BatchSettings
from seqloom.tasks.language.text import EncodedText
from seqloom.tasks.language.text_lm.tokenizer import TextTokenizer


@dataclass(frozen=True)
class WindowBatch(Batch):
    layout: RowMajor
    inputs: Ids
    scored: Indices
    """The positions whose next token is predicted. The others are only context."""
    targets: Ids
    """The token that follows each of those."""


@dataclass(frozen=True)
class Windows:
    """Stretches of a text. Together they predict each of its tokens once."""

    documents: Indices
    """The document that each lies in."""
    starts: Indices
    firsts: Indices
    """The first token that each is to predict. Those from its start to there are context."""
    ends: Indices

    @classmethod
    def adjoining(cls, documents: Offsets, context: int, random: np.random.Generator) -> Self:
        """Cut the documents that are too long, with the first cut of each at a random place."""
        lengths = np.diff(documents)
        drawn = random.integers(context, size=len(lengths)) + 1
        leads = np.where(lengths > context, drawn, context)
        owners, firsts, ends = _cut(documents, leads, context)
        return cls(owners, firsts, firsts, ends)

    @classmethod
    def overlapping(cls, documents: Offsets, context: int, overlap: int) -> Self:
        """Cut them so that a token is predicted from that many, or with 0 from half a context."""
        stride = context - overlap if overlap else context // 2
        owners, firsts, ends = _cut(documents, np.full(len(documents) - 1, context), stride)
        return cls(owners, np.maximum(firsts + stride - context, documents[owners]), firsts, ends)

    @property
    def lengths(self) -> Lengths:
        return self.ends - self.starts

    def batch(
        self, items: Indices, ids: NDArray[Any], start_id: int, bytes_per_token: float = 0
    ) -> WindowBatch:
        """Make the batch of some windows. `start_id` is read before a document's first token."""
        layout = RowMajor(self.ends[items] - self.starts[items])
        places = self.starts[items][layout.rows] + layout.times
        scored = np.flatnonzero(places >= self.firsts[items][layout.rows])
        inputs = ids[places - 1].astype(np.int64)
        begins = (items == 0) | (self.documents[items] != self.documents[items - 1])
        inputs[layout.offsets[:-1][begins]] = start_id
        targets = ids[places[scored]].astype(np.int64)
        counts = {
            "tokens": len(scored),
            "examples": len(items),
            "bytes": len(scored) * bytes_per_token,
        }
        return WindowBatch(counts, len(places), layout, inputs, scored, targets)


class PackedText(Dataset):
    """A text whose examples are windows. Training cuts them anew in each epoch."""

    def __init__(
        self, text: EncodedText, context: int, batch: BatchSettings, seed: int | None
    ) -> None:
        super().__init__(batch, seed, text.corpora.sources, text.examples)
        self.text = text
        self.context = context
        self._tokenizer = cast(TextTokenizer, text.tokenizer)
        self.most_positions = self._tokenizer.most_positions
        self._first_lines = text.first_lines_of_documents()
        self._latest: tuple[int, Windows] | None = None

    def lengths(self, epoch: int) -> Lengths:
        return self._windows(epoch).lengths[:, None]

    def example_lengths(self) -> Lengths:
        return self.text.lines.lengths

    def corpora(self, epoch: int) -> Ints:
        return self.examples.corpora[self._first_lines[self._windows(epoch).documents]]

    def collate(self, rows: Rows, epoch: int) -> WindowBatch:
        ids, start_id = self.text.lines.values, self._tokenizer.start_id
        return self._windows(epoch).batch(rows[:, ITEM], ids, start_id, self.text.bytes_per_token)

    def facts(self) -> dict[str, Any]:
        return {"documents": len(self._first_lines), "bytes_per_token": self.text.bytes_per_token}

    def _windows(self, epoch: int) -> Windows:
        latest = self._latest
        if latest is None or latest[0] != epoch:
            documents = self.text.lines.offsets[np.append(self._first_lines, -1)]
            if self.seed is None:
                windows = Windows.overlapping(
                    documents, self.context, self._tokenizer.overlap(self.context)
                )
            else:
                random = np.random.default_rng([self.seed, epoch, 1])  # not the plan's numbers
                windows = Windows.adjoining(documents, self.context, random)
            self._latest = latest = epoch, windows
        return latest[1]


def _cut(documents: Offsets, leads: Lengths, stride: int) -> tuple[Indices, Indices, Indices]:
    """Cut each document after its lead and then at every stride.

    Return each part's document, start and end.
    """
    counts = 1 + (-(-(np.diff(documents) - leads) // stride)).clip(0)
    owners = np.repeat(np.arange(len(counts)), counts)
    numbers = np.arange(len(owners)) - offsets_of(counts)[owners]
    ends = np.minimum((documents[:-1] + leads)[owners] + numbers * stride, documents[owners + 1])
    return owners, np.append(documents[0], ends[:-1]), ends
