"""Planners: an epoch's batches as a pure function of the lengths, the seed and the epoch.

A planned batch is a matrix with a row for each example: its number, where in it the batch
starts, and how many steps it takes. So any batch can be found without replaying earlier ones,
and sharing it among ranks or micro-batches is slicing.
"""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from seqloom.data.arrays import Ints
from seqloom.data.buckets import BucketSampler
from seqloom.data.layout import offsets_of
from seqloom.data.settings import BatchSettings, StreamSettings
from seqloom.errors import InputError, log

ITEM, START, LENGTH = range(3)
POSITIONS = 32768
"""The most that a batch outside training is padded to, which bounds its memory."""


@dataclass(frozen=True)
class Plan:
    count: int
    rows: Callable[[int], Ints]
    window: int = 0
    """Above 0 the rows are streams: row i of each batch goes on from row i of the one before."""
    buckets: BucketSampler | None = None

    def __iter__(self) -> Iterator[Ints]:
        return map(self.rows, range(self.count))


def training_plan(lengths: Ints, batch: BatchSettings, seed: int, epoch: int) -> Plan:
    """`lengths` has a row for each example; its last column counts the tokens that are scored."""
    random = np.random.default_rng([seed, epoch])
    if isinstance(batch, StreamSettings) and batch.window:
        order = random.permutation(len(lengths))
        return stream_plan(lengths[:, -1], order, batch.streams, batch.window)
    if batch.buckets:
        sampler = _bucket_sampler(lengths, batch, seed)
        return _whole(lengths, sampler.batches(epoch), sampler)
    order = _by_length(lengths, random.permutation(len(lengths)))
    costs = lengths[order, -1] if batch.tokens else np.ones_like(order)
    batches = _fill(order, costs, batch.tokens or batch.size or 1)
    return _whole(lengths, [batches[index] for index in random.permutation(len(batches))])


def evaluation_plan(lengths: Ints, batch: BatchSettings) -> Plan:
    order = np.arange(len(lengths))
    if isinstance(batch, StreamSettings) and batch.window:
        return stream_plan(lengths[:, -1], order, min(batch.eval_size, len(order)), batch.window)
    return _whole(lengths, similar_lengths(lengths, batch.eval_size))


def similar_lengths(lengths: Any, size: int, positions: int = POSITIONS) -> list[Ints]:
    """Indices in batches of at most `size`; fewer, where that many would pad past `positions`."""
    table = np.asarray(lengths, dtype=np.int64).reshape(len(lengths), -1 if len(lengths) else 1)
    longest = table.max(1)
    order, batches = np.argsort(-longest, kind="stable"), []
    while len(order):
        count = max(min(size, positions // max(int(longest[order[0]]), 1)), 1)
        batches.append(order[:count])
        order = order[count:]
    return batches


def stream_plan(lengths: Ints, order: Ints, streams: int, window: int) -> Plan:
    """Each stream reads an example a window at a time, then takes the next one in `order`.

    A stream with nothing left has rows of no length.
    """
    free = [(0, stream) for stream in range(streams)]
    taken = []
    for item, windows in zip(order.tolist(), (-(-lengths[order] // window)).tolist(), strict=True):
        first, stream = free[0]
        heapq.heapreplace(free, (first + windows, stream))
        taken.append((stream, first, item))
    count = max(end for end, _ in free)
    owners, firsts, items = np.array(sorted(taken)).T
    keys, everyone = owners * count + firsts, np.arange(streams)

    def rows(index: int) -> Ints:
        at = np.searchsorted(keys, everyone * count + index, side="right") - 1
        starts = (index - firsts[at]) * window
        left = np.where(owners[at] == everyone, lengths[items[at]] - starts, 0)
        return np.stack([items[at], starts, left.clip(0, window)], axis=1)

    return Plan(count, rows, window)


def _whole(lengths: Ints, batches: list[Ints], buckets: BucketSampler | None = None) -> Plan:
    def rows(index: int) -> Ints:
        items = batches[index]
        return np.stack([items, np.zeros_like(items), lengths[items, -1]], axis=1)

    return Plan(len(batches), rows, buckets=buckets)


def _by_length(lengths: Ints, shuffled: Ints) -> Ints:
    """Sort by the last length, and within it by the first: up and down in turn, so that a batch
    that spans two of the one is still alike in the other."""
    first, last = lengths[shuffled, 0], lengths[shuffled, -1]
    return shuffled[np.lexsort([np.where(last % 2, first, -first), last])]


def _fill(order: Ints, costs: Ints, budget: int) -> list[Ints]:
    """Cut into runs that cost at most the budget. One example always fits."""
    spent, cuts = offsets_of(costs), [0]
    while cuts[-1] < len(order):
        end = int(np.searchsorted(spent, spent[cuts[-1]] + budget, side="right")) - 1
        cuts.append(max(end, cuts[-1] + 1))
    return [order[start:end] for start, end in pairwise(cuts)]


def _bucket_sampler(lengths: Ints, batch: BatchSettings, seed: int) -> BucketSampler:
    count, keys = None, None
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
