"""Documents as ids, and the masked batches drawn from them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloom.data.arrays import Ints
from seqloom.data.cache import cached, digest
from seqloom.data.dataset import Dataset
from seqloom.data.documents import detect_layout, find_shards, read_sentences
from seqloom.data.layout import RowMajor, cut_long
from seqloom.data.plans import ITEM, LENGTH
from seqloom.data.sequences import Sequences, chunks, occurrences, watched, writing
from seqloom.errors import InputError
from seqloom.models.bert import MaskedBatch
from seqloom.tasks.bert.pairs import A_END, A_START, B_END, B_START, LABEL, SINGLE, draw_sequences
from seqloom.tasks.bert.settings import BertSettings, DocumentData, MaskSettings
from seqloom.tasks.bert.wordpiece import WordPieces


class Shards:
    """The files that a path stands for, and the layout of each."""

    def __init__(self, path: str, data: DocumentData) -> None:
        self.path, self.data = path, data
        self.sources = {file: digest(file) for file in find_shards(path)}
        self.layouts = [
            detect_layout(f, data.encoding) if data.layout == "auto" else data.layout
            for f in self.sources
        ]
        self.origin = [list(self.sources.values()), self.layouts, data.encoding, data.field]

    def sentences(self) -> Iterator[tuple[bool, str]]:
        for file, layout in zip(self.sources, self.layouts, strict=True):
            yield from read_sentences(file, self.data.encoding, layout, self.data.field)

    def encode(self, vocabulary: WordPieces) -> "Documents":
        def build(folder: Path) -> None:
            pending = False
            with writing(folder / "ids") as writer, writing(folder / "firsts", "int64") as firsts:
                for chunk in chunks(watched(self.sentences(), f"Reading {Path(self.path).name}")):
                    begins, text = zip(*chunk, strict=True)
                    kept, starts = list[list[int]](), list[int]()
                    for begin, ids in zip(begins, vocabulary.encode(text), strict=True):
                        pending |= begin
                        if ids:
                            starts += [len(writer.lengths) + len(kept)] * pending
                            kept.append(ids)
                            pending = False
                    writer.extend(kept)
                    firsts.extend([starts])

        folder = cached(["documents", self.origin, vocabulary.identity], build)
        ids, firsts = Sequences(folder / "ids"), Sequences(folder / "firsts").values
        if not len(ids):
            raise InputError(f"{self.path} holds no text")
        return Documents(self, ids.values, ids.offsets, np.append(firsts, len(ids)))


@dataclass(frozen=True)
class Documents:
    shards: Shards
    ids: NDArray[Any]
    sentences: Ints
    documents: Ints

    def between(self, first: int, end: int) -> "Documents":
        """Those sentences only."""
        return replace(self, documents=np.unique(self.documents.clip(first, end)))

    def shortened(self, longest: int) -> "Documents":
        """With longer sentences cut into halves of that. Truncation would waste most of them."""
        sentences = cut_long(self.sentences, longest, longest // 2)
        documents = np.searchsorted(sentences, self.sentences[self.documents])
        return replace(self, sentences=sentences, documents=documents)

    def counts(self, size: int) -> Ints:
        """How often each id occurs."""
        start, end = self.sentences[self.documents[[0, -1]]]
        return occurrences(self.ids[start:end], size)


class Masker:
    def __init__(self, vocabulary: WordPieces, settings: MaskSettings) -> None:
        self.settings, self.mask = settings, vocabulary.mask
        self.is_ordinary = np.ones(len(vocabulary), dtype=bool)
        self.is_ordinary[vocabulary.special] = False
        self.ordinary = np.flatnonzero(self.is_ordinary)
        self.continues = np.array([symbol.startswith("##") for symbol in vocabulary.symbols])

    def __call__(self, ids: Ints, random: np.random.Generator) -> tuple[Ints, Ints]:
        """The positions to predict, in ascending order, and what stands there in the input."""
        eligible = np.flatnonzero(self.is_ordinary[ids])
        wanted = min(self.settings.most, max(1, round(len(ids) * self.settings.share)))
        if self.settings.whole_words:
            chosen = self._whole_words(ids, eligible, wanted, random)
        else:
            chosen = np.sort(random.permutation(eligible)[:wanted])
        fate, others = random.random(len(chosen)), random.choice(self.ordinary, len(chosen))
        return chosen, np.where(fate < 0.8, self.mask, np.where(fate < 0.9, ids[chosen], others))

    def _whole_words(
        self, ids: Ints, eligible: Ints, wanted: int, random: np.random.Generator
    ) -> Ints:
        starts = ~self.continues[ids[eligible]] | (np.diff(eligible, prepend=-2) > 1)
        words, chosen = np.split(eligible, np.flatnonzero(starts)[1:]), list[int]()
        for index in random.permutation(len(words)):
            if not chosen or len(chosen) + len(words[index]) <= wanted:
                chosen.extend(words[index])
        return np.sort(np.array(chosen, dtype=np.int64))


class MaskedText(Dataset):
    """Sequences and masks are drawn anew each epoch in training, and once for all in evaluation."""

    def __init__(
        self,
        text: Documents,
        vocabulary: WordPieces,
        surprisals: NDArray[Any] | None,
        settings: BertSettings,
        seed: int | None,
    ) -> None:
        super().__init__(settings.batch, seed, text.shards.sources)
        self.data, self.vocabulary, self.surprisals = settings.data, vocabulary, surprisals
        self.text = text.shortened(settings.data.max_length - 3)
        self.masker = Masker(vocabulary, settings.masking)
        self._drawn: dict[int, Ints] = {}

    def sequences(self, epoch: int) -> Ints:
        if epoch not in self._drawn:
            rows = draw_sequences(
                self.text.sentences,
                self.text.documents,
                longest=self.data.max_length,
                short_share=self.data.short_share,
                paired=self.data.next_sentence,
                seed=f"{self.seed} {epoch}",
            )
            self._drawn = {0: self._drawn[0]} if 0 in self._drawn else {}
            self._drawn[epoch] = rows
        return self._drawn[epoch]

    def lengths(self, epoch: int) -> Ints:
        rows = self.sequences(epoch)
        text = rows[:, A_END] - rows[:, A_START] + rows[:, B_END] - rows[:, B_START]
        return (text + 2 + (rows[:, LABEL] != SINGLE))[:, None]

    def collate(self, rows: Ints, epoch: int) -> MaskedBatch:
        drawn = self.sequences(epoch)[rows[:, ITEM]]
        layout = RowMajor(rows[:, LENGTH])
        ids = np.concatenate([piece for row in drawn for piece in self._pieces(row)])
        places, inputs = [], []
        for item, (start, end) in zip(rows[:, ITEM], pairwise(layout.offsets), strict=True):
            position = [item] if self.seed is None else [self.seed, epoch, item, 1]
            own, shown = self.masker(ids[start:end], np.random.default_rng(position))
            places.append(start + own)
            inputs.append(shown)
        chosen = np.concatenate(places)
        targets, ids[chosen] = ids[chosen], np.concatenate(inputs)
        hidden = np.flatnonzero(ids[chosen] == self.vocabulary.mask)
        paired = np.flatnonzero(drawn[:, LABEL] != SINGLE)
        first_lengths = drawn[:, A_END] - drawn[:, A_START] + 2
        segments = (layout.times >= first_lengths[layout.rows]).astype(np.int64)
        counts: dict[str, Any] = {
            "tokens": len(ids),
            "examples": len(rows),
            "chosen": len(chosen),
            "hidden": len(hidden),
            "pairs": len(paired),
            "unknown": int((ids == self.vocabulary.unknown).sum()),
        }
        if self.surprisals is not None:
            counts["unigram_loss"] = float(self.surprisals[targets[hidden]].sum())
        labels = drawn[paired, LABEL]
        return MaskedBatch(
            counts, len(ids), layout, ids, segments, chosen, targets, hidden, paired, labels
        )

    def _pieces(self, row: Ints) -> list[Any]:
        ids, start, separator = self.text.ids, [self.vocabulary.start], [self.vocabulary.separator]
        second = [] if row[LABEL] == SINGLE else [ids[row[B_START] : row[B_END]], separator]
        return [start, ids[row[A_START] : row[A_END]], separator, *second]

    def facts(self) -> dict[str, Any]:
        documents, counts = self.text.documents, self.text.counts(len(self.vocabulary))
        return {
            "layout": ", ".join(dict.fromkeys(self.text.shards.layouts)),
            "files": len(self.sources),
            "documents": len(documents) - 1,
            "sentences": int(documents[-1] - documents[0]),
            "unknown_share": float(counts[self.vocabulary.unknown] / counts.sum()),
        }
