"""Planners: an epoch's batches as a pure function of the lengths, the seed and the epoch.

A planned batch is a matrix with a row for each example: its number, where in it the batch
starts, and how many steps it takes. So any batch can be found without replaying earlier ones,
and sharing it among ranks or micro-batches is slicing.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from seqloom.data.buckets import BucketSampler
from seqloom.data.layout import Indices, Ints, Lengths, Rows, offsets_of
from seqloom.errors import InputError, log
from seqloom.settings.data import BatchSettings, StreamSettings

ITEM, START, LENGTH = range(3)
"""The columns of a planned batch."""

POSITIONS = 32768
"""The most that a batch outside training is padded to, which bounds its memory."""


@dataclass(frozen=True)
class Plan:
    """An epoch's batches: how many there are, and the rows of each by its number."""

    count: int
    rows: Callable[[int], Rows]
    window: int = 0
    """Above 0 the rows are streams: row i of each batch goes on from row i of the one before."""
    buckets: BucketSampler | None = None
    window_tokens: int = 0
    """The tokens of a batch in which all the streams that were asked for are full."""

    def for_items(self, items: Indices) -> "Plan":
        """Turn a plan whose examples are places in `items` into a plan of those items."""

        def rows(index: int) -> Rows:
            planned = self.rows(index)
            planned[:, ITEM] = items[planned[:, ITEM]]
            return planned

        return replace(self, rows=rows)

    def __iter__(self) -> Iterator[Rows]:
        return map(self.rows, range(self.count))


def training_plan(lengths: Lengths, batch: BatchSettings, seed: int, epoch: int) -> Plan:
    """Plan an epoch. `lengths` has a row for each example, whose last column counts its tokens."""
    random = np.random.default_rng([seed, epoch])
    if isinstance(batch, StreamSettings) and batch.window:
        order = random.permutation(len(lengths))
        return _stream_plan(lengths[:, -1], order, batch.streams, batch.window)
    if batch.buckets:
        sampler = _bucket_sampler(lengths, batch, seed)
        return plan_of(lengths, sampler.batches(epoch), sampler)
    order = random.permutation(len(lengths))
    if not batch.mixed:
        order = _by_length(lengths, order)
    costs = lengths[order, -1] if batch.tokens else np.ones_like(order)
    batches = _fill(order, costs, batch.tokens or batch.size or 1)
    return plan_of(lengths, [batches[index] for index in random.permutation(len(batches))])


def evaluation_plan(lengths: Lengths, batch: BatchSettings, positions: int = POSITIONS) -> Plan:
    """Plan one pass over every example, with nothing shuffled."""
    order = np.arange(len(lengths))
    if isinstance(batch, StreamSettings) and batch.window:
        return _stream_plan(lengths[:, -1], order, batch.eval_size, batch.window)
    return plan_of(lengths, similar_lengths(lengths, batch.eval_size, positions))


def similar_lengths(lengths: Any, size: int, positions: int = POSITIONS) -> list[Indices]:
    """Group examples by length, `size` at a time, or fewer if they would pad past `positions`."""
    if len(lengths) == 1:  # sorting would add a twentieth to a short text's time
        return [np.zeros(1, np.int64)]
    table = np.asarray(lengths, dtype=np.int64).reshape(len(lengths), -1 if len(lengths) else 1)
    longest = table.max(1)
    order = np.argsort(-longest, kind="stable")
    batches = []
    while len(order):
        count = max(min(size, positions // max(int(longest[order[0]]), 1)), 1)
        batches.append(order[:count])
        order = order[count:]
    return batches


def plan_of(lengths: Lengths, batches: list[Indices], buckets: BucketSampler | None = None) -> Plan:
    """Make the plan that has these batches of whole examples."""

    def rows(index: int) -> Rows:
        items = batches[index]
        return np.stack([items, np.zeros_like(items), lengths[items, -1]], axis=1)

    return Plan(len(batches), rows, buckets=buckets)


def draw_examples(corpora: Ints, weights: Sequence[float], epoch: int, seed: int | None) -> Indices:
    """Draw as many examples as there are, given the corpus of each.

    Each corpus is read round and round, from where the last epoch left off, so that its examples
    are all seen equally often. With a seed their order is shuffled; without, it is the corpus's.
    """
    shares = np.cumsum([0, *weights]) / sum(weights)
    quotas = np.diff(np.round(shares * len(corpora))).astype(np.int64)
    drawn = []
    for corpus, quota in enumerate(quotas.tolist()):
        members = np.flatnonzero(corpora == corpus)
        if seed is not None:
            members = np.random.default_rng([seed, corpus, 2]).permutation(members)
        if len(members):
            drawn.append(members[(epoch * quota + np.arange(quota)) % len(members)])
    return np.concatenate(drawn)


def _stream_plan(lengths: Lengths, order: Indices, streams: int, window: int) -> Plan:
    """Each stream reads an example a window at a time, then takes the next one in `order`.

    A stream with nothing left has rows of no length, and there are no more streams than examples.
    """
    window_tokens = streams * window
    streams = min(streams, len(order))
    free = [(0, stream) for stream in range(streams)]
    taken = []
    window_counts = -(-lengths[order] // window)
    for item, windows in zip(order.tolist(), window_counts.tolist(), strict=True):
        first, stream = free[0]
        heapq.heapreplace(free, (first + windows, stream))
        taken.append((stream, first, item))
    count = max(end for end, _ in free)
    owners, firsts, items = np.array(sorted(taken)).T
    keys = owners * count + firsts
    all_streams = np.arange(streams)

    def rows(index: int) -> Rows:
        current = np.searchsorted(keys, all_streams * count + index, side="right") - 1
        starts = (index - firsts[current]) * window
        left = np.where(owners[current] == all_streams, lengths[items[current]] - starts, 0)
        return np.stack([items[current], starts, left.clip(0, window)], axis=1)

    return Plan(count, rows, window, window_tokens=window_tokens)


def _by_length(lengths: Lengths, shuffled: Indices) -> Indices:
    """Sort by the last length, and within it by the first: up and down in turn, so that a batch
    that spans two of the one is still alike in the other."""
    first = lengths[shuffled, 0]
    last = lengths[shuffled, -1]
    return shuffled[np.lexsort([np.where(last % 2, first, -first), last])]


def _fill(order: Indices, costs: Ints, budget: int) -> list[Indices]:
    """Cut into runs that cost at most the budget. One example always fits."""
    spent = offsets_of(costs)
    cuts = [0]
    while cuts[-1] < len(order):
        end = int(np.searchsorted(spent, spent[cuts[-1]] + budget, side="right")) - 1
        cuts.append(max(end, cuts[-1] + 1))
    return [order[start:end] for start, end in pairwise(cuts)]


def _bucket_sampler(lengths: Lengths, batch: BatchSettings, seed: int) -> BucketSampler:
    count = None
    keys = None
    if isinstance(batch.buckets, int):
        count = batch.buckets
    else:
        table = np.array(batch.buckets).reshape(len(batch.buckets), -1)
        if table.shape[1] > lengths.shape[1]:
            raise InputError("batch.buckets: this task's examples have one length, not a pair")
        keys = np.broadcast_to(table, (len(table), lengths.shape[1])).tolist()
        over = int((~np.any([(lengths <= key).all(1) for key in keys], axis=0)).sum())
        if over:
            keys.append(np.maximum(lengths.max(0), table.max(0)).tolist())
            log.info("%d examples are longer than batch.buckets; they get one more bucket", over)
    return BucketSampler(
        lengths if lengths.shape[1] > 1 else lengths[:, 0],
        batch.tokens or batch.size or 1,
        count,
        keys,
        ratio=batch.ratio,
        scheme=batch.scheme,
        bucket_len_step=batch.growth,
        use_average_length=batch.tokens is not None,
        shuffle=True,
        seed=seed,
    )
