"""Parallel text from one corpus or several, its ids, and what is worth a warning about it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np

from seqloom.data.cache import cached
from seqloom.data.corpora import TextCorpora
from seqloom.data.findings import Finding
from seqloom.data.layout import Floats, Ids, Indices, Layout, Lengths, RowMajor, offsets_of
from seqloom.data.sequences import Sequences, chunks, open_writer, with_progress
from seqloom.errors import InputError, first_few, log
from seqloom.files import read_json, write_json
from seqloom.formats.text import single_spaced
from seqloom.tasks.translation.corpus.files import (
    AlignedFiles,
    BilingualFile,
    Pair,
    PairPart,
    find_parts,
    keyed_files,
)
from seqloom.tasks.translation.settings import PairDataSettings
from seqloom.tasks.translation.text.tokenizer import PairTokenizer

_LEFT_OUT = "left-out.json"
_SLIPS = (1, -1, 2, -2, 3, -3)
_FEWEST_PAIRS = 20
_DOUBT = 0.2
"""What each pair must add to the evidence of a slip, so that chance runs of it die away."""
_SAMPLE_PAIRS = 5000
_COPIED_SHARE = 0.1


class ParallelText(TextCorpora[Pair]):
    """The pairs of one corpus or several."""

    parts: list[PairPart]  # type: ignore[assignment]

    def __init__(self, paths: Sequence[str], data: PairDataSettings) -> None:
        pairs = {path: keyed_files(path, data) for path in paths}
        originals = {Path(x[0]).absolute() for path, x in pairs.items() if x and x[0] != path}
        paths = [
            path for path in paths if Path(path).absolute() not in originals
        ]  # as in en.json,de.json
        super().__init__(paths, lambda path: find_parts(path, data), _as_one_text, _Source())

    def further_references(self) -> list[Iterator[str]]:
        """Read each set of references besides the targets, with a line for each pair."""
        by_part = [
            part.further_references() if isinstance(part, AlignedFiles) else []
            for part in self.parts
        ]
        if len(set(map(len, by_part))) > 1:
            raise InputError(f"{self.name}: every file must have the same number of references")
        return [chain(*lines) for lines in zip(*by_part, strict=True)]

    def encode(self, tokenizer: PairTokenizer) -> "EncodedPairs":
        """Turn both sides into ids, or recall them from the cache."""

        def build(folder: Path) -> None:
            with (
                open_writer(folder / "source") as source_writer,
                open_writer(folder / "target") as target_writer,
            ):
                for part in self.parts:
                    rows = with_progress(part.read(), f"Reading {Path(part.name).name}")
                    for chunk in chunks((pair for _, pair in rows), characters=_characters):
                        sources, targets = tokenizer.encode_pairs(chunk, part.data.target)
                        source_writer.extend(sources, tokenizer.end_id)
                        target_writer.extend(targets, tokenizer.end_id)
            left_out = [x.left_out if isinstance(x, BilingualFile) else [] for x in self.parts]
            write_json(folder / _LEFT_OUT, [(len(lines), lines[:6]) for lines in left_out])

        prefixes = [tokenizer.source_prefix(part.data.target) for part in self.parts]
        folder = cached(["pairs", self.origin(), tokenizer.identity, prefixes], build)
        source = Sequences(folder / "source")
        if len(source.values) == len(source):
            raise InputError(f"{self.parts[0].name} holds no text")
        self._note_left_out(read_json(folder / _LEFT_OUT))
        return EncodedPairs(self, tokenizer, source, Sequences(folder / "target"))

    def _note_left_out(self, by_part: list[tuple[int, list[int]]]) -> None:
        places = [
            f"{Path(part.name).name}, line {first_few(lines)}"
            for part, (count, lines) in zip(self.parts, by_part, strict=True)
            if count
        ]
        if places:
            log.info(
                "%s: entries left out, having no finished translation: %s (%s)",
                self.name,
                f"{sum(count for count, _ in by_part):,}",
                places[0] + "; and in other files" * (len(places) > 1),
            )


@dataclass(frozen=True)
class EncodedPairs:
    """The ids of both sides of a parallel text, each sentence followed by its end marker."""

    text: ParallelText
    tokenizer: PairTokenizer
    source: Sequences
    target: Sequences

    @property
    def lengths(self) -> Lengths:
        """The source's length and the target's, as (pairs, 2)."""
        return np.stack([self.source.lengths, self.target.lengths], axis=1)


@dataclass(frozen=True)
class Sentences:
    """Some sentences one after another, each with its end marker."""

    ids: Ids
    lengths: Lengths

    @classmethod
    def among(cls, sequences: Sequences, items: Indices) -> Self:
        layout = RowMajor(sequences.lengths[items])
        ids = sequences.values[sequences.offsets[items][layout.rows] + layout.times]
        return cls(ids.astype(np.int64), layout.lengths)

    @classmethod
    def of(cls, sentences: Sequence[Sequence[int]], end_id: int) -> Self:
        """Take sentences that are given without their end markers."""
        lengths = np.array([len(ids) + 1 for ids in sentences])
        return cls(np.array([token for ids in sentences for token in (*ids, end_id)]), lengths)

    @property
    def rows(self) -> Indices:
        """The sentence that each id belongs to."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def replaced(self, places: Indices, pairs: Ids) -> Self:
        """Put two ids, from the rows of `pairs`, where each of those places has one."""
        ids = self.ids.copy()
        ids[places] = pairs[:, 1]
        growth = np.bincount(self.rows[places], minlength=len(self.lengths))
        return type(self)(np.insert(ids, places, pairs[:, 0]), self.lengths + growth)

    def without_firsts(self) -> tuple[Ids, Self]:
        """Take the first id off each sentence that has more than its end marker."""
        starts = offsets_of(self.lengths)[:-1]
        has_more = self.lengths > 1
        rest = type(self)(np.delete(self.ids, starts[has_more]), self.lengths - has_more)
        return self.ids[starts], rest

    def after(self, firsts: Ids) -> Self:
        starts = offsets_of(self.lengths)[:-1]
        return type(self)(np.insert(self.ids, starts, firsts), self.lengths + 1)

    def in_layout(self, layout: Layout, shift: int = 0) -> Ids:
        """Lay the ids out. The one before a sentence's first is always some end marker."""
        return self.ids[offsets_of(self.lengths)[layout.rows] + layout.times + shift]


def _characters(pair: Pair) -> int:
    return len(pair[0]) + len(pair[1])


def _as_one_text(pair: Pair) -> str:
    """A pair with a blank side teaches nothing, and counts as blank."""
    source, target = map(single_spaced, pair)
    return f"{source} \0 {target}" if source and target else ""


@dataclass(frozen=True)
class _Source:
    """A model that has learned one translation of a source has seen that source."""

    def __call__(self, text: str) -> str:
        return text.partition("\0")[0]


def find_slip(encoded: EncodedPairs) -> Iterator[Finding]:
    """Report a stretch of pairs whose targets' lengths go with those of other lines' sources."""
    if len(encoded.source) < _FEWEST_PAIRS:
        return
    source, target = np.log(encoded.lengths.T.astype(np.float32) + 1)
    target -= np.median(target - source)

    def misfit(slip: int) -> Floats:
        return np.abs(np.roll(target, -slip) - source)

    in_place = misfit(0)
    strength, start, end, slip = max((*_best_stretch(in_place - misfit(x)), x) for x in _SLIPS)
    if strength < (np.log(len(source)) + 5) / (2 * _DOUBT):  # chance reaches about this
        return
    # In a corpus that is sorted by length, the neighbours on both sides fit well.
    gain, other_way = ((in_place - misfit(x))[start:end].sum() for x in (slip, -slip))
    if gain > 2 * other_way:
        lines = f"{abs(slip)} line{'s' * (abs(slip) > 1)} {'later' if slip > 0 else 'earlier'}"
        yield Finding(
            kind="misaligned",
            message=f"from about {encoded.text.index.name(start)}, and for about {end - start:,} "
            f"pairs, each source's translation seems to stand {lines}, to judge by their lengths. "
            "Look there for a line that one side lacks, or has broken in two",
        )


def _best_stretch(gain: Floats) -> tuple[float, int, int]:
    """Find the run of pairs with the most evidence of a gain. Return that, its start and end."""
    # In a sound corpus most gains are far below 0, which must not make the others seem small.
    scale = np.sqrt(np.mean(np.square(gain[gain > 0]))) if (gain > 0).any() else 1
    evidence = np.append(0, np.cumsum((gain / scale).clip(-2, 2) - _DOUBT, dtype=np.float64))
    end = int(np.argmax(evidence - np.minimum.accumulate(evidence)))
    start = int(np.argmin(evidence[: end + 1]))
    return evidence[end] - evidence[start], start, end


def find_copies(encoded: EncodedPairs) -> Iterator[Finding]:
    """Report a corpus in which many of the targets, to judge by a sample, are their sources."""
    worded = np.flatnonzero(encoded.target.lengths > 1)
    sample = worded[:: len(worded) // _SAMPLE_PAIRS + 1].tolist()
    prefix = len(encoded.tokenizer.source_prefix(encoded.text.parts[0].data.target))
    copies = [
        x for x in sample if encoded.source[x][prefix:].tolist() == encoded.target[x].tolist()
    ]
    if len(copies) > _COPIED_SHARE * len(sample):
        yield Finding(
            kind="untranslated",
            message=f"in {len(copies) / len(sample):.0%} of the pairs of {encoded.text.name} the "
            f"target is a copy of the source, as in {encoded.text.index.name(copies[0])}. The "
            "model will learn to copy. Remove those that were never translated",
        )
