"""What the trainer sees of any task's data: data sets, and the batches that they make."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from seqloom.data.corpora import ExampleIndex
from seqloom.data.layout import Ints, Lengths, Rows, TimeMajor
from seqloom.data.plans import (
    ITEM,
    LENGTH,
    POSITIONS,
    Plan,
    draw_examples,
    evaluation_plan,
    training_plan,
)
from seqloom.settings.data import BatchSettings

_HISTOGRAM_BINS = 60


@dataclass(frozen=True)
class Batch:
    """The arrays that a model is given. Each task adds its own."""

    counts: Mapping[str, float]
    """What losses are divided by: `tokens`, `examples`, and whatever else the task counts."""
    positions: int
    """How many vectors the model holds between two of its layers."""

    def chunks(self, count: int) -> Sequence["Batch"]:
        """Cut the batch into at most that many stretches of time, each with all the rows."""
        return [self]


@dataclass(frozen=True)
class RecurrentBatch(Batch):
    """A batch that is laid out a time step after another."""

    layout: TimeMajor

    def chunks(self, count: int) -> list[Self]:
        """Cut it in time. Each of its arrays must have a row for each position."""
        arrays = {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        size = -(-self.layout.longest // count)
        chunks = []
        for first in range(0, self.layout.longest, size):
            layout = TimeMajor((self.layout.lengths - first).clip(0, size))
            places = self.layout.positions(layout.rows, layout.times + first)
            parts: dict[str, Any] = {name: array[places] for name, array in arrays.items()}
            chunks.append(replace(self, positions=len(places), layout=layout, **parts))
        return chunks


class Dataset(ABC):
    """Examples that can be planned into batches, for training or for evaluation."""

    fewest_rows = 1
    """A batch is never divided into micro-batches of fewer examples than this."""

    fewest_in_lane = 1
    """A batch gets a lane for each so many of its tokens."""

    most_positions = POSITIONS
    """Of a batch of evaluation."""

    def __init__(
        self,
        batch: BatchSettings,
        seed: int | None,
        sources: dict[str, str],
        examples: ExampleIndex,
    ) -> None:
        self.batch = batch
        self.seed = seed
        """It is None for evaluation, where nothing is shuffled or drawn anew."""
        self.sources = sources
        """The files that the data came from, each with the digest of its content."""
        self.examples = examples
        """The examples as the user knows them."""
        self.weights: Sequence[float] | None = None
        """Each corpus's share of a training epoch, if every example is not to be drawn once."""

    @abstractmethod
    def lengths(self, epoch: int) -> Lengths:
        """Return a row of lengths for each example. The last column counts its tokens."""

    @abstractmethod
    def collate(self, rows: Rows, epoch: int) -> Batch:
        """Make the arrays for some rows of a plan. A row's do not depend on the other rows."""

    def plan(self, epoch: int = 0) -> Plan:
        if self.seed is None:
            return evaluation_plan(self.lengths(0), self.batch, self.most_positions)
        if not self.weights:
            return training_plan(self.lengths(epoch), self.batch, self.seed, epoch)
        drawn = draw_examples(self.corpora(epoch), self.weights, epoch, self.seed)
        plan = training_plan(self.lengths(epoch)[drawn], self.batch, self.seed, epoch)
        return plan.for_items(drawn)

    def corpora(self, epoch: int) -> Ints:
        """Return the corpus of each row of `lengths`."""
        return self.examples.corpora

    def facts(self) -> dict[str, Any]:
        """Return what else `check` should say about the data."""
        return {}

    def example_lengths(self) -> Lengths:
        """Return the lengths of the examples as the user knows them."""
        return self.lengths(0)[:, -1]

    def describe(self) -> dict[str, Any]:
        """Sum up the examples and their batches, for `check` and the report."""
        plan = self.plan()
        lengths = self.example_lengths()
        bins = min(int(np.ptp(lengths)) + 1, _HISTOGRAM_BINS)
        counts, edges = np.histogram(lengths, bins, (lengths.min() - 0.5, lengths.max() + 0.5))
        description = {
            "examples": len(lengths),
            "tokens": int(lengths.sum()),
            "shortest": int(lengths.min()),
            "median": int(np.median(lengths)),
            "longest": int(lengths.max()),
            "batches": plan.count,
            "padding_share": self._padding_share(plan),
            "histogram": {"counts": counts.tolist(), "edges": edges.tolist()},
        }
        if self.examples.corpora.any():
            description["examples_by_corpus"] = np.bincount(self.examples.corpora).tolist()
        if plan.buckets:
            description["bucket_keys"] = plan.buckets.bucket_keys
            description["bucket_counts"] = plan.buckets.bucket_counts
            description["bucket_batch_sizes"] = plan.buckets.bucket_batch_sizes
        return description | self.facts()

    def _padding_share(self, plan: Plan) -> float:
        lengths = self.lengths(0)
        real = 0
        padded = 0
        for rows in plan:
            sizes = rows[:, [LENGTH]] if plan.window else lengths[rows[:, ITEM]]
            real += sizes.sum()
            padded += sizes.max(0).sum() * len(sizes)
        return float(1 - real / padded)


@dataclass(frozen=True)
class Splits:
    """The data sets of a run."""

    train: Dataset
    valid: Dataset
    test: Dataset | None = None

    def named(self) -> dict[str, Dataset]:
        return {name: dataset for name, dataset in vars(self).items() if dataset}

    def in_words(self) -> dict[str, Any]:
        """Return the data sets by what messages call them."""
        words = {"train": "training", "valid": "validation"}
        return {words.get(name, name): dataset for name, dataset in self.named().items()}
