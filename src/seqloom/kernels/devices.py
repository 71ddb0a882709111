"""Which paths a tensor takes, and bringing arrays and rows to its device.

A device that is neither a CPU nor a CUDA GPU takes the plain paths.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.layout import Indices, Layout

_is_standing_in = False

Tensors = tuple[Tensor, ...]
Groups = tuple[Tensors, ...]


def on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and not _is_standing_in


def on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda or _is_standing_in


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
    values = torch.from_numpy(array)
    if device.type == "cuda":
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def take(x: Tensor, index: Indices) -> Tensor:
    """Select the rows of `x` that a NumPy array lists."""
    return x.index_select(0, to_device(index, x.device))


def pad(x: Tensor, layout: Layout, longest: int | None = None) -> Tensor:
    """Turn (positions, ...) into (sequences, time, ...), with zeros after each sequence's end."""
    sequences = len(layout.lengths)
    longest = longest or layout.longest
    grid = x.new_zeros(sequences * longest, *x.shape[1:])
    cells = to_device(layout.rows * longest + layout.times, x.device)
    return grid.index_copy_(0, cells, x).unflatten(0, (sequences, longest))


def unpad(x: Tensor, layout: Layout) -> Tensor:
    """Turn (sequences, time, ...) into (positions, ...), which undoes `pad`."""
    return take(x.flatten(0, 1), layout.rows * x.shape[1] + layout.times)


def grouped(tensors: Sequence[Tensor], sizes: Sequence[int]) -> Groups:
    """Cut the tensors into consecutive groups. A group past the last tensor is empty."""
    remaining = iter(tensors)
    return tuple(tuple(islice(remaining, size)) for size in sizes)
