"""Documents as a data set of masked sequences, and its batches."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from seqloom.data.dataset import Dataset
from seqloom.data.layout import Ids, Indices, Ints, Lengths, RowMajor, Rows
from seqloom.data.plans import ITEM, LENGTH
from seqloom.tasks.encoder.model import SequenceBatch
from seqloom.tasks.encoder.pretraining.documents import BertAssets, Documents
from seqloom.tasks.encoder.pretraining.sampling import (
    A_END,
    A_START,
    B_END,
    B_START,
    LABEL,
    SINGLE,
    Masker,
    draw_sequences,
)
from seqloom.tasks.encoder.settings import BertSettings


@dataclass(frozen=True)
class MaskedBatch(SequenceBatch):
    """Sequences with what the two pre-training tasks are to predict."""

    chosen: Indices
    """The positions to predict."""
    targets: Ids
    masked: Indices
    """Which of the chosen positions hold the mask token."""
    paired: Indices
    """The sequences that have two parts."""
    labels: Ids
    """For each of those, 1 if the second part is from another document."""


class MaskedText(Dataset):
    """Sequences and masks are drawn anew each epoch in training, and once for all in evaluation."""

    def __init__(
        self, text: Documents, assets: BertAssets, settings: BertSettings, seed: int | None
    ) -> None:
        super().__init__(settings.batch, seed, text.corpora.sources, text.examples)
        self.data = settings.data
        self.tokenizer = assets.tokenizer
        self.surprisals = assets.surprisals
        self.text = text.cut_to(settings.data.max_length - 3)
        self._sentence_starts = text.sentences
        self.masker = Masker(assets.tokenizer, settings.masking)
        self._sequences_by_epoch: dict[int, Ints] = {}

    def sequences(self, epoch: int) -> Ints:
        """Return the epoch's rows of `draw_sequences`. The first's and the latest's are kept."""
        drawn = self._sequences_by_epoch
        if epoch not in drawn:
            for earlier in drawn.keys() - {0}:
                del drawn[earlier]
            drawn[epoch] = draw_sequences(
                self.text.sentences,
                self.text.documents,
                longest=self.data.max_length,
                short_share=self.data.short_share,
                paired=self.data.next_sentence,
                seed=f"{self.seed} {epoch}",
            )
        return drawn[epoch]

    def lengths(self, epoch: int) -> Lengths:
        rows = self.sequences(epoch)
        text = rows[:, A_END] - rows[:, A_START] + rows[:, B_END] - rows[:, B_START]
        markers = np.where(rows[:, LABEL] == SINGLE, 2, 3)
        return (text + markers)[:, None]

    def corpora(self, epoch: int) -> Ints:
        starts = self.sequences(epoch)[:, A_START]
        sentences = np.searchsorted(self._sentence_starts, starts, side="right") - 1
        return self.text.examples.corpora[sentences]

    def collate(self, rows: Rows, epoch: int) -> MaskedBatch:
        sequences = self.sequences(epoch)[rows[:, ITEM]]
        layout = RowMajor(rows[:, LENGTH])
        ids = np.concatenate([piece for row in sequences for piece in self._pieces(row)])
        first_lengths = sequences[:, A_END] - sequences[:, A_START] + 2
        segments = (layout.times >= first_lengths[layout.rows]).astype(np.int64)

        chosen, replacements = self._draw_masks(ids, layout, rows[:, ITEM], epoch)
        targets = ids[chosen]
        ids[chosen] = replacements
        masked = np.flatnonzero(replacements == self.tokenizer.mask_id)
        paired = np.flatnonzero(sequences[:, LABEL] != SINGLE)
        counts: dict[str, float] = {
            "tokens": len(ids),
            "examples": len(rows),
            "chosen": len(chosen),
            "masked": len(masked),
            "pairs": len(paired),
            # In a single document every second part follows its first, so no figure would tell.
            "telling_pairs": len(paired) if len(self.text.documents) > 2 else 0,
            "unknown": int((ids == self.tokenizer.unknown_id).sum()),
        }
        if self.surprisals is not None:
            counts["unigram_loss"] = float(self.surprisals[targets[masked]].sum())
        labels = sequences[paired, LABEL]
        return MaskedBatch(
            counts, len(ids), layout, ids, segments, chosen, targets, masked, paired, labels
        )

    def facts(self) -> dict[str, Any]:
        documents = self.text.documents
        counts = self.text.counts(len(self.tokenizer))
        return {
            "layout": ", ".join(dict.fromkeys(file.layout for file in self.text.corpora.parts)),
            "files": len(self.sources),
            "documents": len(documents) - 1,
            "sentences": int(documents[-1]),
            "unknown_share": float(counts[self.tokenizer.unknown_id] / counts.sum()),
        }

    def _pieces(self, row: Ints) -> list[Any]:
        """Return the runs of ids that make a sequence, its markers included."""
        ids = self.text.ids
        separator = [self.tokenizer.end_id]
        pieces = [[self.tokenizer.start_id], ids[row[A_START] : row[A_END]], separator]
        if row[LABEL] != SINGLE:
            pieces += [ids[row[B_START] : row[B_END]], separator]
        return pieces

    def _draw_masks(
        self, ids: Ids, layout: RowMajor, items: Indices, epoch: int
    ) -> tuple[Indices, Ids]:
        """Mask each sequence by a generator of its own, so that its batch makes no difference."""
        positions = []
        replacements = []
        for item, (start, end) in zip(items, pairwise(layout.offsets), strict=True):
            key = [item] if self.seed is None else [self.seed, epoch, item, 1]
            chosen, shown = self.masker(ids[start:end], np.random.default_rng(key))
            positions.append(start + chosen)
            replacements.append(shown)
        return np.concatenate(positions), np.concatenate(replacements)
