"""Text for language models: one stream of ids, with an end marker after each line."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloom.data.arrays import Ids, Indices, Lengths, Rows
from seqloom.data.batches import RecurrentBatch
from seqloom.data.cache import cached, digest
from seqloom.data.dataset import Dataset, hold_out
from seqloom.data.layout import TimeMajor, cut_long, offsets_of
from seqloom.data.plans import ITEM, LENGTH, START
from seqloom.data.sequences import Sequences, chunks, count_ids, open_writer, with_progress
from seqloom.data.tokenizers import Tokenizer
from seqloom.errors import InputError
from seqloom.tasks.language.settings import LanguageBatchSettings

SEGMENT = 4096
"""Evaluation restarts the state after this many tokens, whatever its batch size."""


@dataclass(frozen=True)
class TokenBatch(RecurrentBatch):
    inputs: Ids
    targets: Ids
    """The token that follows each input."""


@dataclass(frozen=True)
class EncodedText:
    """The ids of each line of a file, its end marker included."""

    lines: Sequences
    tokenizer: Tokenizer
    sources: dict[str, str]

    def split(self) -> tuple["EncodedText", "EncodedText"]:
        """Divide it into text for training and for validation.

        The second is taken from all through the text, since holding out its end would hide a whole
        subject from training, and validate on that alone.
        """
        training, held_out = hold_out(len(self.lines), "lines", most=5000, runs=20)

        def build(folder: Path) -> None:
            for name, items in ("train", training), ("valid", held_out):
                with open_writer(folder / name) as writer:
                    writer.copy(self.lines, items)

        folder = cached(["held out", self.lines.stem.parent.name], build)
        return (
            EncodedText(Sequences(folder / "train"), self.tokenizer, self.sources),
            EncodedText(Sequences(folder / "valid"), self.tokenizer, self.sources),
        )


def encode_text(lines: Iterable[str], tokenizer: Tokenizer, path: str, rules: Any) -> EncodedText:
    """Encode the lines, or recall them. `rules` are the settings by which the file gave them."""

    def build(folder: Path) -> None:
        with open_writer(folder / "ids") as writer:
            for chunk in chunks(with_progress(lines, f"Reading {Path(path).name}")):
                writer.extend([[*ids, tokenizer.end_id] for ids in tokenizer.encode(chunk)])

    content = digest(path)
    encoded = Sequences(cached(["lines", content, rules, tokenizer.identity], build) / "ids")
    if len(encoded.values) == len(encoded):
        raise InputError(f"{path} holds no text")
    return EncodedText(encoded, tokenizer, {path: content})


class TokenStream(Dataset):
    """A text whose examples are its lines or, with `batch.window`, equal strips of it.

    The stream is a ring, so the first token follows an end marker as every line's does.
    """

    def __init__(self, text: EncodedText, batch: LanguageBatchSettings, seed: int | None) -> None:
        super().__init__(batch, seed, text.sources)
        self.text = text
        self.ids = text.lines.values
        self.rotates = batch.rotate and seed is not None
        if not batch.window:
            self.offsets = cut_long(text.lines.offsets, SEGMENT, SEGMENT)
        elif seed is None:
            self.offsets = cut_long(np.array([0, len(self.ids)]), SEGMENT, SEGMENT)
        else:
            strips = min(batch.streams, len(self.ids))
            self.offsets = np.arange(strips + 1) * len(self.ids) // strips

    def lengths(self, epoch: int) -> Lengths:
        return np.diff(self.offsets)[:, None]

    def example_lengths(self) -> Lengths:
        return self.text.lines.lengths

    def collate(self, rows: Rows, epoch: int) -> TokenBatch:
        starts = self.offsets[rows[:, ITEM]] + rows[:, START]
        if self.rotates:
            starts += np.random.default_rng([self.seed or 0, epoch]).integers(len(self.ids))
        return _cut_batch(self.ids, starts, rows[:, LENGTH], self.text.tokenizer)

    def facts(self) -> dict[str, Any]:
        tokenizer = self.text.tokenizer
        counts = count_ids(self.ids, len(tokenizer))
        return {"unknown_share": float(counts[tokenizer.unknown_id] / counts.sum())}


def batch_predicting(lines: Sequence[Sequence[int]], tokenizer: Tokenizer) -> TokenBatch:
    """Make a batch whose targets are each of these lines and its end marker."""
    lengths = np.array([len(line) + 1 for line in lines])
    ids = np.array([token for line in lines for token in (*line, tokenizer.end_id)])
    return _cut_batch(ids, offsets_of(lengths)[:-1], lengths, tokenizer)


def batch_reading(tokens: Sequence[int], tokenizer: Tokenizer) -> TokenBatch:
    """Make a batch of one sequence whose inputs are these tokens."""
    ids = np.array([*tokens, tokenizer.end_id])
    return _cut_batch(ids, np.array([1]), np.array([len(tokens)]), tokenizer)


def _cut_batch(
    ids: NDArray[Any], starts: Indices, lengths: Lengths, tokenizer: Tokenizer
) -> TokenBatch:
    """Make a batch whose targets are those stretches of a ring of ids."""
    layout = TimeMajor(lengths)
    places = (starts[layout.rows] + layout.times) % len(ids)
    inputs = ids[places - 1].astype(np.int64)
    targets = ids[places].astype(np.int64)
    counts = {
        "tokens": len(places),
        "examples": len(lengths),
        "unknown": int((targets == tokenizer.unknown_id).sum()),
    }
    return TokenBatch(counts, len(places), layout, inputs, targets)
