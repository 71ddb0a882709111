"""Which paths a tensor takes, and bringing arrays and rows to its device.

A device that is neither a CPU nor a CUDA GPU takes the plain paths.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.layout import Indices, Layout

Tensors = tuple[Tensor, ...]
Groups = tuple[Tensors, ...]
Notes = dict[tuple[Any, ...], Tensor]
"""What `kept_on` has given, by the function that made it and that function's arguments."""

_is_standing_in = False
_notes: ContextVar[Notes | None] = ContextVar("notes", default=None)


def on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and not _is_standing_in


def on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda or _is_standing_in


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda" or _is_standing_in


@contextmanager
def cpu_as_gpu() -> Iterator[None]:
    """Send the CPU's tensors down a GPU's paths, so that those can be checked without one."""
    global _is_standing_in
    before, _is_standing_in = _is_standing_in, True
    try:
        yield
    finally:
        _is_standing_in = before


def to_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copy the array to the device as a tensor, without waiting for that device."""
    if _notes.get() is not None:
        raise RuntimeError("a recording would keep this batch's array for all later ones")
    return _sent(array, device)


def kept_on(device: torch.device, make: Callable[..., Any], *keys: Hashable) -> Tensor:
    """Keep the array `make(*keys)` on its device: a table that every batch reads, or what every
    layer reads of a batch's layout. Nothing may write to it."""
    notes = _notes.get()
    if notes is None:
        return _kept_on(device, make, *keys)
    if (make, *keys) not in notes:
        notes[make, *keys] = _kept_on(device, make, *keys).clone()
    return notes[make, *keys]


@contextmanager
def noting_arrays(notes: Notes) -> Iterator[None]:
    """Let arrays come only through `kept_on`, as copies that are in the notes or are put there."""
    token = _notes.set(notes)
    try:
        yield
    finally:
        _notes.reset(token)


@lru_cache(maxsize=32)
def _kept_on(device: torch.device, make: Callable[..., Any], *keys: Hashable) -> Tensor:
    return _sent(make(*keys), device)


def _sent(array: NDArray[np.generic], device: torch.device) -> Tensor:
    values = torch.from_numpy(array)
    if device.type == "cuda":  # a strided array would be copied again, to memory that is not pinned
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)


def take(x: Tensor, index: Indices) -> Tensor:
    """Select the rows of `x` that a NumPy array lists."""
    return x.index_select(0, to_device(index, x.device))


def pad(x: Tensor, layout: Layout, longest: int | None = None) -> Tensor:
    """Turn (positions, ...) into (sequences, time, ...), with zeros after each sequence's end."""
    sequences = len(layout.lengths)
    longest = longest or layout.longest
    grid = x.new_zeros(sequences * longest, *x.shape[1:])
    cells = kept_on(x.device, _cells, layout, longest)
    return grid.index_copy_(0, cells, x).unflatten(0, (sequences, longest))


def unpad(x: Tensor, layout: Layout) -> Tensor:
    """Turn (sequences, time, ...) into (positions, ...), which undoes `pad`."""
    return x.flatten(0, 1).index_select(0, kept_on(x.device, _cells, layout, x.shape[1]))


def _cells(layout: Layout, longest: int) -> Indices:
    return layout.rows * longest + layout.times


def with_rows(x: Tensor, count: int) -> Tensor:
    """Add rows of zeros, so that there are that many."""
    return x if len(x) == count else torch.cat([x, x.new_zeros(count - len(x), *x.shape[1:])])


def grouped(tensors: Sequence[Tensor], sizes: Sequence[int]) -> Groups:
    """Cut the tensors into consecutive groups. A group past the last tensor is empty."""
    remaining = iter(tensors)
    return tuple(tuple(islice(remaining, size)) for size in sizes)
