"""Labelled examples as a data set: their windows, their augmentation and their batches."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloom.data.cache import cached
from seqloom.data.dataset import Dataset
from seqloom.data.layout import Floats, Ids, Indices, Ints, Lengths, RowMajor, Rows, offsets_of
from seqloom.data.plans import ITEM
from seqloom.data.sequences import Sequences, chunks, open_writer, with_progress
from seqloom.tasks.encoder.labels.examples import (
    Example,
    LabelAssets,
    LabelledCorpora,
    count_meanings,
)
from seqloom.tasks.encoder.labels.settings import LabelSettings
from seqloom.tasks.encoder.labels.words import encode_words, windows_of
from seqloom.tasks.encoder.model import ID, SEGMENT, SequenceBatch, marked, shortened
from seqloom.tasks.encoder.wordpiece import WordPieces

TARGET = 2
"""The column of a labelled sequence that follows those of a marked one."""
NO_TARGET = -1
_WHOLE = -1
_OWNER, _IS_SHORTENED = range(2)
_LEAST_WORK_OF_LANE = 6_000_000
"""Its tokens times the square of the width. With less, lanes only take turns in the interpreter."""


class Augmenter:
    def __init__(self, tokenizer: WordPieces, settings: LabelSettings) -> None:
        self._settings = settings.train
        self._longest = settings.longest
        self._tokenizer = tokenizer
        self._halves = _halves_of(tokenizer) if settings.train.subword_dropout else None

    def __call__(
        self, table: Ids, layout: RowMajor, items: Indices, epoch: int
    ) -> tuple[Ids, RowMajor]:
        """What is drawn depends on the seed, the epoch and the item, and not on its batch."""
        generators = [np.random.default_rng([self._settings.seed, epoch, x]) for x in items]

        def draw(layout: RowMajor) -> Floats:
            pairs = zip(generators, layout.lengths, strict=True)
            return np.concatenate([random.random(length) for random, length in pairs])

        if self._halves is not None:
            is_cut = draw(layout) < self._settings.subword_dropout
            table, layout = self._taken_apart(table, layout, self._halves[table[:, ID]], is_cut)
        is_hidden = draw(layout) < self._settings.token_dropout
        table[is_hidden & self._tokenizer.is_ordinary[table[:, ID]], ID] = self._tokenizer.mask_id
        return table, layout

    def _taken_apart(
        self, table: Ids, layout: RowMajor, halves: Ids, is_cut: NDArray[np.bool_]
    ) -> tuple[Ids, RowMajor]:
        """Cut those pieces in two, while there is room. A first half keeps any label."""
        is_cut &= halves[:, 0] != _WHOLE
        cuts = offsets_of(is_cut)
        own_cuts = cuts[1:] - cuts[layout.offsets[layout.rows]]
        is_cut &= own_cuts <= self._longest - layout.lengths[layout.rows]
        longer, starts = table.repeat(1 + is_cut, axis=0), offsets_of(1 + is_cut)
        firsts = starts[:-1][is_cut]
        longer[firsts, ID], longer[firsts + 1, ID] = halves[is_cut].T
        longer[firsts + 1, TARGET] = NO_TARGET
        return longer, RowMajor(np.diff(starts[layout.offsets]))


def _halves_of(tokenizer: WordPieces) -> Ids:
    """Tabulate, as (tokens, 2), each piece's longest beginning and its rest, if both are pieces."""
    numbers = {piece: number for number, piece in enumerate(tokenizer.symbols)}
    halves = np.full((len(tokenizer), 2), _WHOLE)
    for piece, number in numbers.items():
        for cut in range(3 if piece.startswith("##") else 1, len(piece)):
            if piece[:cut] in numbers and f"##{piece[cut:]}" in numbers:
                halves[number] = numbers[piece[:cut]], numbers[f"##{piece[cut:]}"]
    halves[tokenizer.special_ids] = _WHOLE
    return halves


@dataclass(frozen=True)
class LabelBatch(SequenceBatch):
    labelled: Indices
    """The positions that have a label."""
    cells: Ids
    """The place of each one's among the text's `names`."""
    places: Indices
    """Those of them whose label the model knows."""
    targets: NDArray[Any]
    """For each of those, its class, a flag for each of several labels, or its number."""


class LabelledText(Dataset):
    """Some of the examples of labelled corpora. A long sentence to tag makes several rows."""

    def __init__(
        self,
        text: LabelledCorpora,
        items: Indices | None,
        assets: LabelAssets,
        settings: LabelSettings,
        pools: bool,
        seed: int | None,
    ) -> None:
        """With `pools` an example has one label, and otherwise one for each word."""
        super().__init__(settings.batch, seed, text.sources, text.index.select(items))
        self.text = text
        self.assets = assets
        self.fewest_in_lane = max(_LEAST_WORK_OF_LANE // settings.model.width**2, 1)
        self.sequences, notes = _encode(text, assets.tokenizer, settings.longest, pools)
        self.rows = np.flatnonzero(np.isin(notes[:, _OWNER], self.examples.items))
        """Its own among the `sequences`."""
        self.owners = notes[self.rows, _OWNER]
        self.shortened = self.owners[notes[self.rows, _IS_SHORTENED] > 0]
        """The examples that have lost their ends."""
        self.kind = assets.outputs.kind
        self.meanings = text.meanings(self.kind, assets.labels)
        """The labels in each of the text's `names`, as the model spells them."""
        numbers = {label: number for number, label in enumerate(assets.labels)}
        self._model_ids = [[numbers[x] for x in own if x in numbers] for own in self.meanings]
        self._values = text.numbers() if self.kind == "number" else np.zeros(0)
        self._classes = np.array([(*ids, NO_TARGET)[0] for ids in self._model_ids])
        self._is_majority = np.array([own == [assets.outputs.majority] for own in self.meanings])
        train = settings.train
        varies = seed is not None and (train.subword_dropout or train.token_dropout)
        self._augment = Augmenter(assets.tokenizer, settings) if varies else None

    def lengths(self, epoch: int) -> Lengths:
        return self.sequences.lengths[self.rows, None]

    def corpora(self, epoch: int) -> Ints:
        return self.text.index.corpora[self.owners]

    def collate(self, rows: Rows, epoch: int) -> LabelBatch:
        items = rows[:, ITEM]
        sequences = [self.sequences[row] for row in self.rows[items]]
        table, layout = np.concatenate(sequences, dtype=np.int64), RowMajor([*map(len, sequences)])
        if self._augment:
            table, layout = self._augment(table, layout, items, epoch)
        labelled = np.flatnonzero(table[:, TARGET] != NO_TARGET)
        labels = table[labelled, TARGET]
        is_known = (self._classes[labels] != NO_TARGET) | (self.kind != "class")
        counts = {
            "tokens": len(table),
            "examples": len(rows),
            "labels": len(labels),
            "known_labels": int(is_known.sum()),
            "majority": int(self._is_majority[labels].sum()),
            "unknown": int((table[:, ID] == self.assets.tokenizer.unknown_id).sum()),
        }
        inputs = layout, table[:, ID], table[:, SEGMENT]
        targets = self.targets(labels[is_known])
        return LabelBatch(
            counts, len(table), *inputs, labelled, labels, labelled[is_known], targets
        )

    def true_labels(self) -> list[list[str]]:
        cells = (self.text.labels[item] for item in self.examples.items)
        return [[label for cell in own for label in self.meanings[cell]] for own in cells]

    def count_labels(self) -> Counter[str]:
        return count_meanings(self.meanings, self.text.count_labels(self.examples.items))

    def targets(self, cells: Ids) -> NDArray[Any]:
        """Map places among the text's `names` to targets. An unknown class is `NO_TARGET`."""
        if self.kind == "class":
            return self._classes[cells]
        if self.kind == "number":
            return self._values[cells, None]
        flags = np.zeros((len(cells), len(self.assets.labels)), bool)
        for row, cell in zip(flags, cells.tolist(), strict=True):
            row[self._model_ids[cell]] = True
        return flags

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        if counts := self.count_labels():
            facts["labels"] = len(counts)
            facts["commonest_label_share"] = max(counts.values()) / counts.total()
        unknown = self.sequences.count_in_each(self.assets.tokenizer.unknown_id, ID)[self.rows]
        facts["unknown_share"] = float(unknown.sum() / self.lengths(0).sum())
        return facts | ({"shortened": len(self.shortened)} if len(self.shortened) else {})


def _encode(
    text: LabelledCorpora, tokenizer: WordPieces, longest: int, pools: bool
) -> tuple[Sequences, Ints]:
    """Return the sequences, each (length, 3), and each one's example and whether it lost text."""

    def sequences_of(chunk: list[Example]) -> Iterator[tuple[Iterable[tuple[Ids, Indices]], bool]]:
        texts = [example.texts for example in chunk]
        if pools:
            for parts in tokenizer.encode_groups(texts):
                kept = shortened(parts, longest, tokenizer)
                yield [(marked(kept, tokenizer), np.array([0]))], kept != parts
        else:
            for (ids, places), (_, labels) in zip(
                encode_words(texts, tokenizer), chunk, strict=True
            ):
                yield windows_of(ids, places[list(map(bool, labels))], tokenizer, longest), False

    def build(folder: Path) -> None:
        examples = with_progress(text.examples(), f"Reading {text.label}")
        in_chunks = chunks(examples, characters=Example.characters)
        encoded = chain.from_iterable(map(sequences_of, in_chunks))
        with open_writer(folder / "ids") as sequences, open_writer(folder / "notes") as notes:
            for item, (own, is_shortened) in enumerate(encoded):
                labels = text.labels[item]
                for sequence, places in own:
                    targets = np.full(len(sequence), NO_TARGET)
                    targets[places], labels = np.split(labels, [len(places)])
                    sequences.append(np.column_stack([sequence, targets]))
                    notes.append(np.array([[item, is_shortened]]))

    folder = cached(["labelled", text.origin(), tokenizer.identity, longest], build)
    return Sequences(folder / "ids"), Sequences(folder / "notes").values
