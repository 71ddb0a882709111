"""Text for language models: one stream of ids, with an end marker after each line."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloom.data.arrays import Ints
from seqloom.data.cache import cached, digest
from seqloom.data.dataset import Dataset, hold_out
from seqloom.data.layout import TimeMajor, cut_long, offsets_of
from seqloom.data.plans import ITEM, LENGTH, START
from seqloom.data.sequences import Sequences, chunks, watched, writing
from seqloom.data.settings import StreamSettings
from seqloom.data.vocabulary import END, UNKNOWN, Vocabulary
from seqloom.errors import InputError
from seqloom.models.language import TokenBatch

SEGMENT = 4096
"""Evaluation restarts the state after this many tokens, whatever its batch size."""


def encode_lines(
    lines: Iterable[str], vocabulary: Vocabulary, path: str, rules: Any
) -> tuple[Sequences, dict[str, str]]:
    """The lines of the file at `path`, as `rules` made them, and that file's digest."""

    def build(folder: Path) -> None:
        with writing(folder / "ids") as writer:
            for chunk in chunks(watched(lines, f"Reading {Path(path).name}")):
                writer.extend([[*ids, END] for ids in vocabulary.encode(chunk)])

    content = digest(path)
    encoded = Sequences(cached(["lines", content, rules, vocabulary.identity], build) / "ids")
    if len(encoded.values) == len(encoded):
        raise InputError(f"{path} holds no text")
    return encoded, {path: content}


def split_lines(text: Sequences) -> tuple[Sequences, Sequences]:
    """For training and for validation. The second is taken from all through the text, since
    holding out its end would hide a whole subject from training, and validate on that alone."""
    kept, held = hold_out(len(text), "lines", most=5000, runs=20)

    def build(folder: Path) -> None:
        for name, items in ("train", kept), ("valid", held):
            with writing(folder / name) as writer:
                writer.copy(text, items)

    folder = cached(["held out", text.stem.parent.name], build)
    return Sequences(folder / "train"), Sequences(folder / "valid")


class TokenStream(Dataset):
    """Examples are stretches of the stream: its lines or, with `batch.window`, equal strips.

    The stream is a ring, so the first token follows an end marker as every line's does.
    """

    def __init__(
        self,
        text: Sequences,
        batch: StreamSettings,
        seed: int | None,
        sources: dict[str, str],
        rotate: bool = False,
    ) -> None:
        super().__init__(batch, seed, sources)
        self.text, self.rotate = text, rotate
        self.ids = ids = text.values
        if batch.window and seed is not None:
            strips = min(batch.streams, len(ids))
            self.cuts = np.arange(strips + 1) * len(ids) // strips
        else:
            starts = np.array([0, len(ids)]) if batch.window else text.offsets
            self.cuts = cut_long(starts, SEGMENT, SEGMENT)

    def lengths(self, epoch: int) -> Ints:
        return np.diff(self.cuts)[:, None]

    def example_lengths(self) -> Ints:
        return self.text.lengths

    def collate(self, rows: Ints, epoch: int) -> TokenBatch:
        starts = self.cuts[rows[:, ITEM]] + rows[:, START]
        if self.rotate and self.seed is not None:
            starts += np.random.default_rng([self.seed, epoch]).integers(len(self.ids))
        return _stretches(self.ids, starts, rows[:, LENGTH])

    def facts(self) -> dict[str, Any]:
        return {"unknown_share": 1 - np.count_nonzero(self.ids) / len(self.ids)}


def batch_of(lines: Sequence[Sequence[int]]) -> TokenBatch:
    """A batch that predicts each of these lines and its end marker."""
    lengths = np.array([len(line) + 1 for line in lines])
    ids = np.array([token for line in lines for token in (*line, END)])
    return _stretches(ids, offsets_of(lengths)[:-1], lengths)


def reading(tokens: Sequence[int]) -> TokenBatch:
    """A batch that only reads these tokens."""
    return _stretches(np.array([*tokens, END]), np.array([1]), np.array([len(tokens)]))


def _stretches(ids: NDArray[Any], starts: Ints, lengths: Ints) -> TokenBatch:
    layout = TimeMajor(lengths)
    places = (starts[layout.rows] + layout.times) % len(ids)
    inputs, targets = ids[places - 1].astype(np.int64), ids[places].astype(np.int64)
    counts = {
        "tokens": len(places),
        "examples": len(lengths),
        "unknown": int((targets == UNKNOWN).sum()),
    }
    return TokenBatch(counts, len(places), layout, inputs, targets)
