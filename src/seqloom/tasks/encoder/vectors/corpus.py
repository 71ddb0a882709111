"""Pairs of texts that match or have a score, as a data set."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from seqloom.data.cache import cached
from seqloom.data.corpora import FilePart, Keys, TextCorpora, key_of
from seqloom.data.dataset import Dataset
from seqloom.data.layout import Floats, Indices, Ints, Lengths, RowMajor, Rows
from seqloom.data.plans import ITEM
from seqloom.data.sequences import Sequences, chunks, open_writer, with_progress
from seqloom.errors import InputError, log
from seqloom.formats.folders import tables_in
from seqloom.formats.tables.labels import number_in
from seqloom.formats.tables.texts import read_pairs_of_texts
from seqloom.formats.text import single_spaced
from seqloom.tasks.encoder.assets import EncoderAssets, read_encoder_assets
from seqloom.tasks.encoder.model import ID, SEGMENT, SequenceBatch, marked, shortened
from seqloom.tasks.encoder.pooling import Pooling
from seqloom.tasks.encoder.vectors.settings import EmbedSettings
from seqloom.tasks.encoder.vocabulary import Folding

_PROMPTS = ("query",), ("document", "passage")
"""What a model may call its prompts for the two texts of a match."""


@dataclass(frozen=True)
class EmbedAssets(EncoderAssets):
    own_pooling: Pooling = field(default_factory=Pooling)

    def pooling(self) -> Pooling:
        return super().pooling() if self.imported else self.own_pooling

    @classmethod
    def load(cls, folder: Path) -> Self:
        tokenizer, origin = read_encoder_assets(folder)
        return cls(tokenizer, Pooling.load(folder), origin=origin)

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.own_pooling.save(folder)


class PairCorpora(TextCorpora[list[str]]):
    """An example is a row's two texts, and its score if it has one."""

    def __init__(self, paths: Sequence[str], settings: EmbedSettings) -> None:
        rules = settings.data.encoding, settings.data.columns
        super().__init__(
            paths,
            lambda path: [FilePart(file, read_pairs_of_texts, *rules) for file in tables_in(path)],
            lambda cells: "\t".join(map(single_spaced, cells[:2])),
            Folding.of(settings.vocab),
        )

    @cached_property
    def scores(self) -> Floats | None:
        """Each example's, from 0 for the lowest to 1 for the highest."""
        cells = [own[2:] for own in self.examples()]
        if not any(cells):
            return None
        if [] in cells:
            raise InputError(f"{self.index.name(cells.index([]))} has no score, as other pairs do")
        scores = np.array([number_in(cell) for (cell,) in cells])
        return (scores - scores.min()) / np.ptp(scores) if np.ptp(scores) else None


@dataclass(frozen=True)
class PairBatch(SequenceBatch):
    """Its sequences are the first texts of all its pairs, and then the second ones."""

    skipped: Ints
    """The tokens of each that are not pooled."""
    scores: Floats | None
    keys: Keys
    """A digest of each text, as (2, pairs)."""


class Pairs(Dataset):
    def __init__(
        self,
        text: PairCorpora,
        items: Indices | None,
        assets: EmbedAssets,
        settings: EmbedSettings,
        seed: int | None,
    ) -> None:
        super().__init__(settings.batch, seed, text.sources, text.index.select(items))
        self.text = text
        self.tokenizer = assets.tokenizer
        self.scores = None if text.scores is None else text.scores[self.examples.items]
        pooling = assets.pooling()
        names = [next((x for x in own if x in pooling.prompts), None) for own in _PROMPTS]
        if self.scores is None:
            self.fewest_rows = sys.maxsize  # the pairs of a batch are each other's wrong answers
        prompts = [pooling.prompt_named(x if self.scores is None else None) for x in names]
        self._skipped = np.array([pooling.skipped(x, self.tokenizer) for x in prompts])
        longest = pooling.longest(min(settings.data.max_length, settings.model.positions))
        self._sequences, notes = self._encode(pooling, prompts, longest)
        self._rows = 2 * self.examples.items + np.arange(2)[:, None]
        self.keys = notes[self._rows, 0]
        if len(cut := self.examples.items[notes[self._rows, 1].any(0)]):
            log.warning(
                "%s: %s of the pairs had a text of more than %d tokens, which lost its end (%s)",
                text.name,
                f"{len(cut):,}",
                longest,
                text.name_lines(cut),
            )

    def lengths(self, epoch: int) -> Lengths:
        return self._sequences.lengths[self._rows].sum(0)[:, None]

    def collate(self, rows: Rows, epoch: int) -> PairBatch:
        items = rows[:, ITEM]
        sequences = [self._sequences[row] for row in self._rows[:, items].ravel().tolist()]
        table = np.concatenate(sequences, dtype=np.int64)
        return PairBatch(
            {"tokens": len(table), "examples": len(rows)},
            len(table),
            RowMajor(list(map(len, sequences))),
            table[:, ID],
            table[:, SEGMENT],
            self._skipped.repeat(len(rows)),
            None if self.scores is None else self.scores[items],
            self.keys[:, items],
        )

    def facts(self) -> dict[str, Any]:
        unknown = self._sequences.count_in_each(self.tokenizer.unknown_id, ID)[self._rows]
        return {"unknown_share": float(unknown.sum() / self.lengths(0).sum())}

    def _encode(self, pooling: Pooling, prompts: list[str], longest: int) -> tuple[Sequences, Ints]:
        """Return two sequences for each example, and each one's digest and whether it was cut."""

        def texts() -> Iterator[str]:
            for cells in with_progress(self.text.examples(), f"Reading {self.text.label}"):
                yield from map(pooling.prompted, prompts, cells)

        def build(folder: Path) -> None:
            with (
                open_writer(folder / "ids") as ids,
                open_writer(folder / "notes", "int64") as notes,
            ):
                for chunk in chunks(texts()):
                    for whole in self.tokenizer.encode_groups([[text] for text in chunk]):
                        kept = shortened(whole, longest, self.tokenizer)
                        ids.append(sequence := marked(kept, self.tokenizer))
                        notes.append(np.array([[key_of(sequence.tobytes()), kept != whole]]))

        rules = self.tokenizer.identity, asdict(pooling), prompts, longest
        folder = cached(["pairs of texts", self.text.origin(), rules], build)
        return Sequences(folder / "ids"), Sequences(folder / "notes").values
