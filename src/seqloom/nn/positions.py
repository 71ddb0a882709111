"""Telling a Transformer where each token stands."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.arrays import Indices
from seqloom.nn.indexing import to_device


def sinusoids(times: Indices, width: int, paired: bool = True) -> NDArray[np.float32]:
    """Encode the times as (positions, width), with sines in even columns and cosines in odd ones.

    If `paired`, as in the paper, each pair of columns has one frequency; otherwise each column.
    """
    return _sinusoid_table(_length_for(times), width, paired)[times]


def rotated(qkv: Tensor, times: Indices, heads: int) -> Tensor:
    """Turn the queries and keys in `qkv`, which is (positions, 3 x width), by their times.

    Each pair of a head's columns is a point in a plane that turns at its own frequency, so that
    the product of a query and a key depends on only their distance (Su et al., 2021).
    """
    exact = qkv.to(torch.promote_types(qkv.dtype, torch.float32))
    points = torch.view_as_complex(exact.unflatten(1, (3, heads, -1, 2)))
    turns = _turns(_length_for(times), points.shape[-1])[times]
    return torch.view_as_real(points * to_device(turns, qkv.device)).flatten(1).to(qkv.dtype)


def _length_for(times: Indices) -> int:
    """Round the length up, so that few tables serve all batches."""
    return (int(times.max()) // 256 + 1) * 256


@lru_cache(maxsize=8)
def _turns(length: int, pairs: int) -> NDArray[np.complex64]:
    """Tabulate the factors for a head's queries, keys and values, as (time, 3, 1, pairs)."""
    waves = _sinusoid_table(length, 2 * pairs, True)
    turns = np.ones((length, 3, 1, pairs), np.complex64)
    turns[:, :2] = (waves[:, 1::2] + 1j * waves[:, ::2])[:, None, None]
    return turns


@lru_cache(maxsize=8)
def _sinusoid_table(length: int, width: int, paired: bool) -> NDArray[np.float32]:
    columns = np.arange(width)
    exponents = 2 * (columns // 2 if paired else columns) / width
    angles = np.arange(length)[:, None] / 10000**exponents
    return np.where(columns % 2, np.cos(angles), np.sin(angles)).astype(np.float32)
