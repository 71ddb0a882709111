"""Parallel text from one corpus or several, and its ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from seqloom.data.arrays import Lengths
from seqloom.data.cache import cached
from seqloom.data.corpora import TextCorpora
from seqloom.data.sequences import Sequences, chunks, open_writer, with_progress
from seqloom.data.text import single_spaced
from seqloom.errors import InputError
from seqloom.tasks.translation.finding import find_parts
from seqloom.tasks.translation.parts import AlignedFiles, Pair, PairPart
from seqloom.tasks.translation.settings import PairDataSettings
from seqloom.tasks.translation.tokenizer import PairTokenizer


class ParallelText(TextCorpora[Pair]):
    """The pairs of one corpus or several."""

    parts: list[PairPart]  # type: ignore[assignment]

    def __init__(
        self, paths: Sequence[str], data: PairDataSettings, is_format_1: bool = False
    ) -> None:
        super().__init__(paths, lambda path: find_parts(path, data, is_format_1), _as_one_text)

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

        prefixes = [tokenizer.source_prefix(part.data.target) for part in self.parts]
        folder = cached(["pairs", self.origin(), tokenizer.identity, prefixes], build)
        source = Sequences(folder / "source")
        if len(source.values) == len(source):
            raise InputError(f"{self.parts[0].name} holds no text")
        return EncodedPairs(self, tokenizer, source, Sequences(folder / "target"))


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


def _characters(pair: Pair) -> int:
    return len(pair[0]) + len(pair[1])


def _as_one_text(pair: Pair) -> str:
    """A pair with a blank side teaches nothing, and counts as blank."""
    source = single_spaced(pair[0])
    target = single_spaced(pair[1])
    return f"{source} \0 {target}" if source and target else ""
