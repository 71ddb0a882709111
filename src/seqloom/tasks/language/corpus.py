"""Text for language models: one stream of ids, with an end marker after each line."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloom.data.dataset import Dataset, RecurrentBatch
from seqloom.data.layout import (
    Ids,
    Indices,
    Ints,
    Lengths,
    Offsets,
    Rows,
    TimeMajor,
    cut_long,
    offsets_of,
)
from seqloom.data.plans import (
    ITEM,
    LENGTH,
    START,
    Plan,
    draw_examples,
    plan_of,
    similar_lengths,
    training_plan,
)
from seqloom.data.sequences import Sequences, count_ids
from seqloom.data.tokenizers import Tokenizer
from seqloom.tasks.language.settings import LanguageBatchSettings
from seqloom.tasks.language.text import EncodedText

SEGMENT = 4096
"""Evaluation restarts the state after this many tokens, whatever its batch size."""
_WHOLE_POSITIONS = 3 * SEGMENT


@dataclass(frozen=True)
class TokenBatch(RecurrentBatch):
    inputs: Ids
    targets: Ids
    """The token that follows each input."""


class TokenStream(Dataset):
    """A text whose examples are its lines or, with `batch.window`, equal strips of it.

    The stream is a ring, so the first token follows an end marker as every line's does.
    """

    def __init__(self, text: EncodedText, batch: LanguageBatchSettings, seed: int | None) -> None:
        super().__init__(batch, seed, text.corpora.sources, text.examples)
        self.text = text
        self.ids = text.lines.values
        self.has_strips = batch.window > 0 and seed is not None
        self.rotates = batch.rotate and seed is not None
        self.streams = batch.streams if self.has_strips else 0
        self._mixed: tuple[int, Ring] | None = None
        whole = np.array([0, len(self.ids)]) if batch.window else text.lines.offsets
        self.offsets = cut_long(whole, SEGMENT, SEGMENT)

    def lengths(self, epoch: int) -> Lengths:
        return np.diff(self._example_offsets(epoch))[:, None]

    def example_lengths(self) -> Lengths:
        return self.text.lines.lengths

    def corpora(self, epoch: int) -> Ints:
        if self.has_strips:  # these are drawn from the lines, and have no corpus of their own
            return self.examples.corpora
        lines = np.searchsorted(self.text.lines.offsets, self.offsets[:-1], side="right") - 1
        return self.examples.corpora[lines]

    def plan(self, epoch: int = 0) -> Plan:
        if self.has_strips:
            return training_plan(self.lengths(epoch), self.batch, self.seed or 0, epoch)
        return super().plan(epoch)

    def whole_examples(self, tokens: int = 0) -> Plan:
        """Plan to read them without windows: all, or evenly spaced ones of about so many tokens."""
        lengths = self.lengths(0)
        items = np.arange(len(lengths))[:: -(-len(self.ids) // tokens) if tokens else 1]
        batches = similar_lengths(lengths[items], self.batch.eval_size, _WHOLE_POSITIONS)
        return plan_of(lengths, [items[batch] for batch in batches])

    def collate(self, rows: Rows, epoch: int) -> TokenBatch:
        ring = self._ring(epoch)
        starts = self._example_offsets(epoch)[rows[:, ITEM]] + rows[:, START]
        if self.rotates:
            starts += np.random.default_rng([self.seed or 0, epoch]).integers(ring.length)
        layout = TimeMajor(rows[:, LENGTH])
        places = ring.places(starts[layout.rows] + layout.times)
        return _make_batch(self.ids, places, layout, self.text.tokenizer, self.text.bytes_per_token)

    def facts(self) -> dict[str, Any]:
        tokenizer = self.text.tokenizer
        counts = count_ids(self.ids, len(tokenizer))
        return {"unknown_share": float(counts[tokenizer.unknown_id] / counts.sum())}

    def _example_offsets(self, epoch: int) -> Offsets:
        if not self.has_strips:
            return self.offsets
        length = self._ring(epoch).length
        strips = min(self.streams, length)
        return np.arange(strips + 1) * length // strips

    def _ring(self, epoch: int) -> "Ring":
        """Return the epoch's text: all of it once or, for weighted strips, the lines drawn."""
        if not (self.has_strips and self.weights):
            return Ring(np.array([0]), np.array([0, len(self.ids)]))
        if self._mixed is None or self._mixed[0] != epoch:
            lines = draw_examples(self.examples.corpora, self.weights, epoch, seed=None)
            self._mixed = epoch, Ring.of_lines(lines, self.text.lines)
        return self._mixed[1]


@dataclass(frozen=True)
class Ring:
    """Some stretches of a text, one after another, of which the first follows the last."""

    starts: Indices
    """Where each stretch starts in the text."""
    offsets: Offsets
    """Where each starts in the ring."""

    @classmethod
    def of_lines(cls, lines: Indices, text: Sequences) -> "Ring":
        firsts = np.flatnonzero(np.diff(lines, prepend=-2) != 1)
        offsets = offsets_of(text.lengths[lines])
        return cls(text.offsets[lines[firsts]], np.append(offsets[firsts], offsets[-1]))

    @property
    def length(self) -> int:
        return int(self.offsets[-1])

    def places(self, positions: Indices) -> Indices:
        """Find in the text these positions of the ring."""
        positions = positions % self.length
        stretches = np.searchsorted(self.offsets, positions, side="right") - 1
        return self.starts[stretches] + positions - self.offsets[stretches]


def batch_predicting(lines: Sequence[Sequence[int]], tokenizer: Tokenizer) -> TokenBatch:
    """Make a batch whose targets are each of these lines and its end marker."""
    layout = TimeMajor([len(line) + 1 for line in lines])
    ids = np.array([token for line in lines for token in (*line, tokenizer.end_id)])
    places = offsets_of(layout.lengths)[layout.rows] + layout.times
    return _make_batch(ids, places, layout, tokenizer)


def batch_reading(tokens: Sequence[int], tokenizer: Tokenizer) -> TokenBatch:
    """Make a batch of one sequence whose inputs are these tokens."""
    layout = TimeMajor([len(tokens)])
    return _make_batch(np.array([*tokens, tokenizer.end_id]), layout.times + 1, layout, tokenizer)


def _make_batch(
    ids: NDArray[Any],
    places: Indices,
    layout: TimeMajor,
    tokenizer: Tokenizer,
    bytes_per_token: float = 0,
) -> TokenBatch:
    """Make a batch whose targets are at those places in a ring of ids."""
    inputs = ids[places - 1].astype(np.int64)
    targets = ids[places].astype(np.int64)
    counts = {
        "tokens": len(places),
        "examples": len(layout.lengths),
        "bytes": len(places) * bytes_per_token,
        "unknown": int((targets == tokenizer.unknown_id).sum()),
    }
    return TokenBatch(counts, len(places), layout, inputs, targets)
