"""What the trainer sees of any task's data."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from seqloom.data.arrays import Ints
from seqloom.data.plans import ITEM, LENGTH, Plan, evaluation_plan, training_plan
from seqloom.data.settings import BatchSettings
from seqloom.errors import InputError, log

_HELD_OUT_SHARE = 0.05


@dataclass(frozen=True)
class Batch:
    """Arrays for a model. Each task adds its own."""

    counts: Mapping[str, float]
    """What losses are divided by: `tokens`, `examples`, and whatever else the task counts."""
    positions: int
    """How many vectors the model holds between two of its layers."""

    def chunks(self, count: int) -> Sequence["Batch"]:
        """The batch as at most that many stretches of time, each with all the rows."""
        return [self]


class Dataset(ABC):
    """Examples that can be planned into batches, for training or for evaluation."""

    def __init__(self, batch: BatchSettings, seed: int | None, sources: dict[str, str]) -> None:
        self.batch = batch
        self.seed = seed
        """None for evaluation, where nothing is shuffled or drawn anew."""
        self.sources = sources
        """The files that it came from, each with the digest of its content."""

    @abstractmethod
    def lengths(self, epoch: int) -> Ints:
        """A row for each example. The last column counts its tokens."""

    @abstractmethod
    def collate(self, rows: Ints, epoch: int) -> Batch:
        """The arrays for some rows of a plan, which do not depend on what other rows there are."""

    def plan(self, epoch: int = 0) -> Plan:
        if self.seed is None:
            return evaluation_plan(self.lengths(0), self.batch)
        return training_plan(self.lengths(epoch), self.batch, self.seed, epoch)

    def facts(self) -> dict[str, Any]:
        """What else `check` should say about the data."""
        return {}

    def example_lengths(self) -> Ints:
        """The lengths of the examples as the user knows them."""
        return self.lengths(0)[:, -1]

    def describe(self) -> dict[str, Any]:
        table, plan, lengths = self.lengths(0), self.plan(), self.example_lengths()
        real = padded = 0
        for rows in plan:
            sizes = rows[:, [LENGTH]] if plan.window else table[rows[:, ITEM]]
            real, padded = real + sizes.sum(), padded + sizes.max(0).sum() * len(sizes)
        bins = min(int(np.ptp(lengths)) + 1, 60)
        counts, edges = np.histogram(lengths, bins, (lengths.min() - 0.5, lengths.max() + 0.5))
        description = {
            "examples": len(lengths),
            "tokens": int(lengths.sum()),
            "shortest": int(lengths.min()),
            "median": int(np.median(lengths)),
            "longest": int(lengths.max()),
            "batches": plan.count,
            "padding_share": float(1 - real / padded),
            "histogram": {"counts": counts.tolist(), "edges": edges.tolist()},
        }
        if plan.buckets:
            description["bucket_keys"] = plan.buckets.bucket_keys
            description["bucket_counts"] = plan.buckets.bucket_counts
            description["bucket_batch_sizes"] = plan.buckets.bucket_batch_sizes
        return description | self.facts()


def hold_out(count: int, unit: str, *, most: int, runs: int = 0) -> tuple[Ints, Ints]:
    """Split a corpus's examples into training and validation, the same way for every seed.

    Those held out are scattered at random or, where context matters, form evenly spaced `runs`.
    """
    if count < 2:
        raise InputError(f"data.train has too few {unit} to hold some out; add more, or data.valid")
    size = min(max(round(count * _HELD_OUT_SHARE), 1), most)
    if runs := min(runs, size):
        sections = np.arange(size) * runs // size + 1
        held = np.arange(size) + (count - size) * sections // runs  # each run ends its section
    else:
        held = np.sort(np.random.default_rng(0).permutation(count)[-size:])
    log.info(f"no data.valid: {size:,} of the {count:,} {unit} are held out for validation")
    return np.delete(np.arange(count), held), held
