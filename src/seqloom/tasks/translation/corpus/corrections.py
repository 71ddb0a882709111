"""Fine-tuning on a few corrections, which are learned by heart among pairs of the earlier data."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from seqloom.data.layout import Indices, Lengths, Rows
from seqloom.data.plans import ITEM
from seqloom.errors import InputError, log, saying_things_once
from seqloom.formats.text import single_spaced
from seqloom.runs.folder import RunFolder
from seqloom.settings.data import as_paths
from seqloom.settings.resolve import resolve
from seqloom.settings.schema import Flat
from seqloom.tasks.builder import Bundle
from seqloom.tasks.translation.corpus.pairs import PairBatch, Pairs
from seqloom.tasks.translation.corpus.parallel_text import ParallelText, Sentences
from seqloom.tasks.translation.text.rehearsal import Example, Rehearsal, by_language

MOST_CORRECTIONS = 500
_LEAST_EARLIER = 5
"""A start must have learned so many pairs for each new one, if those are to be corrections."""
_REHEARSED = 3
"""The earlier pairs in an epoch, for each correction."""
_LEAST_REHEARSED = 200
_MOST_EARLIER = 50_000


def implied_by_corrections(source: Bundle, chosen: Flat) -> Flat:
    """Tell how the new pairs are learned, if they are corrections of a trained model."""
    earlier = source.settings.data
    keys = {"data.source": earlier.source, "data.target": earlier.target}
    languages = {key: value for key, value in keys.items() if value}
    given = str(chosen.get("train.corrections", "")).lower()
    if given in ("false", "0") or not (given or _are_few(source, languages, chosen)):
        return {}
    implied: Flat = languages | {
        "train.corrections": True,
        "train.final": "last",
        "train.guided_alignment": 0,
        "train.subword_dropout": 0,
        "train.epochs": 25,
        "train.validate_epochs": 10,
        "model.dropout": 0,
        "batch.tokens": 1024,
        "batch.mixed": True,
        "decode.alpha": source.settings.decode.alpha,
    }
    if str(chosen.get("decode.valid_beam")) != "0":
        implied["train.metric"] = "corrected"
    if earlier.valid and not earlier.columns and "data.columns" not in chosen:
        with suppress(InputError), saying_things_once(silent=True):
            next(source.builder.open(as_paths(earlier.valid)).examples())  # type: ignore[attr-defined]
            implied["data.valid"] = earlier.valid
    return implied


def _are_few(source: Bundle, languages: Flat, chosen: Flat) -> bool:
    if chosen.get("data.weights") or any(chosen.get(x, y) != y for x, y in languages.items()):
        return False
    most = MOST_CORRECTIONS
    if source.described_data and not _earlier_rehearsal(source):
        most = min(source.described_data()["train"]["examples"] // _LEAST_EARLIER, most)
    given = languages | {key: x for key, x in chosen.items() if key.startswith("data.")}
    with suppress(InputError), saying_things_once(silent=True):  # training will name the fault
        data = resolve(type(source.settings), {"task": source.settings.task}, given).data
        if data.train:
            pairs = ParallelText(as_paths(data.train), data).examples()
            return len(list(islice(pairs, most + 1))) <= most
    return False


def rehearsal_for(text: ParallelText, source: Bundle) -> Rehearsal:
    """Gather what the start has learned, where that can still be read."""
    corrections = [x for x in _examples(text, text.index.items) if x[0].strip() and x[1].strip()]
    builder: Any = source.builder
    earlier: list[Example] = []
    with suppress(InputError), saying_things_once(silent=True):
        items = builder.training_items
        earlier += _examples(builder.training_text, items[:: len(items) // _MOST_EARLIER + 1])
    if before := _earlier_rehearsal(source):
        repeats = len(before.earlier) // (_REHEARSED * len(before.corrections)) + 1
        earlier = before.corrections * repeats + before.earlier[:_MOST_EARLIER]
    corrected = {single_spaced(source) for source, _, _ in corrections}
    earlier = [x for x in earlier if single_spaced(x[0]) not in corrected]
    if earlier:
        log.info("the pairs are taken for corrections, and learned among those of the start")
    else:
        log.warning(
            "the pairs are taken for corrections, but the start's own data is not at hand, so the "
            "model may forget some of that; if you have its run, give that as train.init_from"
        )
    return Rehearsal(corrections, earlier)


def _earlier_rehearsal(source: Bundle) -> Rehearsal | None:
    """Find that of a start which is itself a run on corrections."""
    assets = RunFolder(source.folder).assets if source.folder else None
    return Rehearsal.load(assets) if assets and (assets / Rehearsal.file_name).is_file() else None


def _examples(text: ParallelText, items: Indices) -> Iterator[Example]:
    parts: Iterable[int] = text.parts_of(items)
    for (source, target), part in zip(text.examples(items), parts, strict=True):
        yield source, target, text.parts[part].data.target


class RehearsedPairs(Pairs):
    """Each epoch has all the corrections, and then the next few of the earlier pairs."""

    def rehearse(self, earlier: list[Example], longest: int) -> None:
        encoded = self.encoded
        sides: Any = encoded.source, encoded.target
        self._pairs = [tuple(side[x][:-1].tolist() for side in sides) for x in self.items]
        for language, pairs in by_language(earlier).items():
            sides = zip(*encoded.tokenizer.encode_pairs(pairs, language), strict=True)
            self._pairs += [x for x in sides if all(0 < len(ids) <= longest for ids in x)]
        self._all_lengths = np.array([[len(ids) + 1 for ids in pair] for pair in self._pairs])
        own = len(self.items)
        self._order = own + np.random.default_rng(self.seed).permutation(len(self._pairs) - own)

    def lengths(self, epoch: int) -> Lengths:
        return self._all_lengths[self._drawn(epoch)]

    def example_lengths(self) -> Lengths:
        return self._lengths[:, -1]

    def collate(self, rows: Rows, epoch: int) -> PairBatch:
        items = self._drawn(epoch)[rows[:, ITEM]]
        end_id = self.encoded.tokenizer.end_id
        source, target = (
            Sentences.of([self._pairs[x][side] for x in items], end_id) for side in (0, 1)
        )
        return self._batch_of(source, target, items, epoch)

    def _drawn(self, epoch: int) -> Indices:
        count = min(max(_REHEARSED * len(self.items), _LEAST_REHEARSED), len(self._order))
        rehearsed = self._order[(epoch * count + np.arange(count)) % max(len(self._order), 1)]
        turns = max(count // (_REHEARSED * len(self.items)), 1)  # a few must not be drowned
        return np.concatenate([np.tile(np.arange(len(self.items)), turns), rehearsed])
