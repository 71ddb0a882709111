"""Which tokens translate which, learned as by IBM's Model 2 (Brown et al., 1993).

As in fast_align (Dyer et al., 2013), the prior on positions is fixed, and favours the diagonal.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors.numpy import load_file, save_file

from seqloom.data.cache import cached
from seqloom.data.layout import Floats, Ids, Indices, RowMajor
from seqloom.tasks.translation.corpus.parallel_text import EncodedPairs, Sentences

_FILE = "lexicon.safetensors"
_LONGEST = 128  # the tokens on either side of a pair that it learns from
_MOST_LINKS = 4_000_000
_ITERATIONS = 4
_LEAST_PROBABILITY = 1e-3
_UNALIGNED = 0.1  # the weight of a token's own frequency, as a rival to every source token
_NEIGHBOURS = 8  # how much a link gains from the links before and after it on its diagonal


class _Links:
    """Every way to link a target token to a source token of its own pair."""

    def __init__(self, source: Sentences, target: Sentences, vocabulary: int) -> None:
        sources = RowMajor(source.lengths)
        self.targets = targets = RowMajor(target.lengths)
        choices = sources.lengths[targets.rows]
        links = RowMajor(choices)
        self.owners = links.rows
        """Each link's position among the targets."""
        self.places = links.times
        """Each link's place in its source sentence."""
        source_ids = source.ids[sources.offsets[targets.rows][self.owners] + self.places]
        self.keys = source_ids * vocabulary + target.ids[self.owners]
        self.is_copy = source_ids == target.ids[self.owners]
        diagonal = (targets.times + 0.5) * choices / targets.lengths[targets.rows] - 0.5
        distances = self.places - diagonal[self.owners]
        self.priors = self.shares(1 / (1 + 2 * distances**2 / choices[self.owners]))

    def shares(self, scores: Floats, unaligned: Floats | float = 0) -> Floats:
        """Divide each target token among its links, and being linked to nothing."""
        return scores / (np.bincount(self.owners, scores) + unaligned)[self.owners]


@dataclass(frozen=True)
class Lexicon:
    """A sparse table, sorted by its keys: a source's id times the vocabulary, plus a target's."""

    keys: Ids
    probabilities: Floats
    """That of the target token, given the source token."""
    counts: Floats
    """How often the two are expected to be linked."""
    frequencies: Floats
    """Each token's share of the targets."""

    @classmethod
    def of(cls, encoded: EncodedPairs, items: Indices) -> Self:
        """Learn it from evenly spaced pairs among those, or recall it from the cache."""
        lengths = encoded.lengths[items]
        is_short = lengths.max(1) <= max(_LONGEST, lengths.max(1).min())
        sample = items[is_short][:: lengths[is_short].prod(1).sum() // _MOST_LINKS + 1]

        def build(folder: Path) -> None:
            source, target = (Sentences.among(x, sample) for x in (encoded.source, encoded.target))
            save_file(vars(cls.learn(source, target, len(encoded.tokenizer))), folder / _FILE)

        origin = ["lexicon", encoded.text.origin(sample), encoded.tokenizer.identity]
        return cls(**load_file(cached(origin, build) / _FILE))

    @classmethod
    def learn(cls, source: Sentences, target: Sentences, vocabulary: int) -> Self:
        """Run expectation maximisation, from a uniform table."""
        links = _Links(source, target, vocabulary)
        frequencies = (np.bincount(target.ids, minlength=vocabulary) + 1) / len(target.ids)
        keys, entries = np.unique(links.keys, return_inverse=True)
        source_ids = keys // vocabulary
        probabilities = np.full(len(keys), 1 / vocabulary)
        unaligned = _UNALIGNED * frequencies[target.ids]
        for _ in range(_ITERATIONS):
            scores = probabilities[entries] * links.priors
            counts: Any = np.bincount(entries, links.shares(scores, unaligned))
            probabilities = counts / np.bincount(source_ids, counts)[source_ids]
        kept = probabilities >= min(_LEAST_PROBABILITY, probabilities.max())
        return cls(keys[kept], probabilities[kept], counts[kept], frequencies)

    def align(self, source: Sentences, target: Sentences) -> Floats:
        """Return the chance of each link, as (pairs, target places, source places).

        A token that stands on both sides is taken for a copy, even if the table lacks it.
        """
        links = _Links(source, target, len(self.frequencies))
        entries = self.keys.searchsorted(links.keys).clip(max=len(self.keys) - 1)
        probabilities = self.probabilities[entries] * (self.keys[entries] == links.keys)
        scores = (probabilities + links.is_copy) * links.priors
        unaligned = _UNALIGNED * self.frequencies[target.ids]

        rows, times = links.targets.rows[links.owners], links.targets.times[links.owners]
        shape = len(source.lengths), target.lengths.max() + 2, source.lengths.max() + 2
        grid = np.zeros(shape, np.float32)  # with a margin, so that every link has neighbours
        cells = np.ravel_multi_index((rows, times + 1, links.places + 1), shape)
        flat, stride = grid.ravel(), shape[2] + 1
        flat[cells] = links.shares(scores, unaligned)
        support = flat[cells - stride] + flat[cells + stride]
        flat[cells] = links.shares(scores * (1 + _NEIGHBOURS * support), unaligned)
        return grid[:, 1:-1, 1:-1]

    def translations(self, fewest: float, least_dice: float) -> dict[int, int]:
        """Give each source token the target that it is most bound to, if they are bound enough."""
        sources, targets = np.divmod(self.keys, len(self.frequencies))
        both = (
            np.bincount(sources, self.counts)[sources] + np.bincount(targets, self.counts)[targets]
        )
        dice = 2 * self.counts / both
        found = np.flatnonzero((self.counts >= fewest) & (dice >= least_dice))
        found = found[np.argsort(dice[found], kind="stable")]
        return dict(zip(sources[found].tolist(), targets[found].tolist(), strict=True))
