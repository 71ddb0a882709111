"""Batches of samples of similar length, from fixed buckets."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seqloom.data.layout import Indices, Lengths
from seqloom.errors import InputError, log


class BucketSampler:
    """Puts samples of similar length together, as the `batch_sampler` of any `DataLoader`.

    Args:
        lengths: Each sample's length, or a tuple of lengths such as (source, target).
        batch_size: Samples in a batch; with `use_average_length`, tokens.
        num_buckets: How many keys to generate.
        bucket_keys: The longest lengths that each bucket holds, in place of generated keys.
        ratio: Above 0, shorter buckets get larger batches: `ratio` x longest key / own key times.
        scheme: The widths of the buckets: "constant", "linear" or "exp".
        bucket_len_step: For "exp", each bucket's width over that of the one before.
        use_average_length: Size batches by a bucket's mean length plus its standard deviation.
        num_shards: Above 0, yield lists of that many batches; empty ones fill the last list.
        shuffle: Draw new batches, in a new order, on every pass.
        seed: With the number of the pass, decides the shuffling.
    """

    def __init__(
        self,
        lengths: ArrayLike,
        batch_size: int,
        num_buckets: int | None = 10,
        bucket_keys: Sequence[Any] | None = None,
        ratio: float = 0,
        scheme: str = "constant",
        bucket_len_step: float | None = 1.1,
        use_average_length: bool = False,
        num_shards: int = 0,
        shuffle: bool = False,
        seed: int = 0,
    ) -> None:
        table = _as_table(lengths, "lengths")
        if batch_size < 1 or ratio < 0 or num_shards < 0:
            raise InputError("batch_size must be at least 1, and ratio and num_shards at least 0")
        if bucket_keys is None:
            columns = [_keys(column, num_buckets, scheme, bucket_len_step) for column in table.T]
            keys = np.array(columns).T
        else:
            keys = _as_table(bucket_keys, "bucket_keys")
            if keys.shape[1] != table.shape[1]:
                raise InputError("each of bucket_keys must have as many parts as each of lengths")
        keys = np.unique(keys, axis=0)
        sample_buckets = _assign(table, keys)
        occupied = np.unique(sample_buckets)
        if np.ndim(lengths) == 2:
            plain_keys = [tuple(key) for key in keys.tolist()]
        else:
            plain_keys = keys[:, 0].tolist()
        if len(occupied) < len(keys):
            empty = [key for bucket, key in enumerate(plain_keys) if bucket not in occupied]
            log.warning("empty buckets removed: %s", empty)

        self._members = [np.flatnonzero(sample_buckets == bucket) for bucket in occupied]
        if use_average_length:
            sizes = [
                batch_size / (table[members].mean() + table[members].std())
                for members in self._members
            ]
        else:
            key_lengths = keys[occupied].sum(1)
            scaled_sizes = key_lengths.max() / key_lengths * ratio * batch_size
            sizes = np.maximum(scaled_sizes, batch_size).tolist()
        self.bucket_keys = [plain_keys[bucket] for bucket in occupied]
        self.bucket_counts = [len(members) for members in self._members]
        self.bucket_batch_sizes = [max(int(size), 1) for size in sizes]
        self._batch_starts = [
            (bucket, offset)
            for bucket in reversed(range(len(occupied)))
            for offset in range(0, self.bucket_counts[bucket], self.bucket_batch_sizes[bucket])
        ]
        self._shards = num_shards
        self._shuffle = shuffle
        self._seed = seed
        self._epoch = 0

    def batches(self, epoch: int) -> list[Indices]:
        """Return one pass's batches, before sharding."""
        starts = self._batch_starts
        members = self._members
        if self._shuffle:
            rng = np.random.default_rng([self._seed, epoch])
            starts = [starts[index] for index in rng.permutation(len(starts))]
            members = [rng.permutation(bucket) for bucket in members]
        sizes = self.bucket_batch_sizes
        return [members[bucket][offset : offset + sizes[bucket]] for bucket, offset in starts]

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass the one with this number. Passes otherwise count up from 0."""
        self._epoch = epoch

    def __iter__(self) -> Iterator[list[Any]]:
        batches = [batch.tolist() for batch in self.batches(self._epoch)]
        self._epoch += 1
        if not self._shards:
            yield from batches
            return
        batches += [[] for _ in range(-len(batches) % self._shards)]
        for first in range(0, len(batches), self._shards):
            yield batches[first : first + self._shards]

    def __len__(self) -> int:
        return -(-len(self._batch_starts) // (self._shards or 1))

    def stats(self) -> str:
        """Report the numbers of samples and batches, and each bucket's key, count and size."""
        return (
            f"{sum(self.bucket_counts)} samples in {len(self._batch_starts)} batches\n"
            f"keys: {self.bucket_keys}\n"
            f"samples: {self.bucket_counts}\n"
            f"batch sizes: {self.bucket_batch_sizes}"
        )


def _as_table(values: Any, name: str) -> Lengths:
    """Check lengths or tuples of them, and return them as (values, parts)."""
    try:
        table = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} must all have the same number of parts") from error
    well_formed = table.size > 0 and table.ndim in (1, 2) and table.dtype.kind in "iu"
    if not well_formed or table.min() < 1:
        raise InputError(f"{name} must be one or more integers of at least 1, or tuples of them")
    return table.astype(np.int64, copy=False).reshape(len(table), -1)


def _keys(lengths: Lengths, count: int | None, scheme: str, step: float | None) -> list[int]:
    """Generate the longest length of each of `count` buckets."""
    low = int(lengths.min())
    high = int(lengths.max())
    if count is None or count < 1:
        raise InputError("num_buckets must be at least 1")
    if scheme == "constant":
        width = max((high - low + 1) // count, 1)
        return [max(high - j * width, low) for j in range(count)]
    if scheme == "linear":
        growth = 2 * (high - low - count) / (count * (count + 1))
        keys = [round(low + growth * (j * (j + 1) / 2) + (j - 1) + 1) for j in range(1, count + 1)]
    elif scheme == "exp":
        if step is None or step <= 0 or step == 1:
            raise InputError("bucket_len_step must be above 0 and not 1")
        first_width = (high - low) * (step - 1) / (step**count - 1)
        keys = [round(low + first_width * (step**j - 1) / (step - 1)) for j in range(1, count + 1)]
    else:
        raise InputError(f"scheme must be constant, linear or exp, not {scheme!r}")
    return [*keys[:-1], max(keys[-1], high)]


def _assign(lengths: Lengths, keys: Lengths) -> Indices:
    """Give each sample the bucket that holds it with the least padding, the earlier on a tie."""
    buckets = np.full(len(lengths), -1)
    for bucket in np.argsort(keys.sum(1), kind="stable")[::-1]:
        buckets[(lengths <= keys[bucket]).all(1)] = bucket
    if buckets.min() < 0:
        sample = int(buckets.argmin())
        raise InputError(f"sample {sample}, of length {lengths[sample].tolist()}, fits no bucket")
    return buckets
