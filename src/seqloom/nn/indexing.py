"""Moving rows between layouts."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.arrays import Indices
from seqloom.data.layout import Layout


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
