"""Convolution in time, over sequences that lie one after another without padding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.layout import Offsets, RowMajor
from seqloom.kernels.cpu.kernel import compiles
from seqloom.kernels.devices import pad, unpad
from seqloom.kernels.numba_internals import jit


def depthwise(x: Tensor, filters: Tensor, layout: RowMajor) -> Tensor:
    """Filter each column of (positions, width) on its own, with zeros beyond a sequence's ends.

    `filters` is (taps, width), with an odd number of taps, of which the middle one is the present.
    """
    if compiles(x):
        return _Depthwise.apply(x, filters, layout.offsets)
    return depthwise_padded(x, filters, layout)


def depthwise_padded(x: Tensor, filters: Tensor, layout: RowMajor) -> Tensor:
    """Compute `depthwise` on a padded copy, as the reference and for other devices and types."""
    y = F.conv1d(pad(x, layout).mT, filters.T[:, None], padding="same", groups=x.shape[1])
    return unpad(y.mT, layout)


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor, offsets: Offsets) -> Tensor:
        ctx.offsets = offsets
        ctx.save_for_backward(x, filters)
        return torch.from_numpy(_filtered(_array(x), _array(filters), offsets))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, filters = ctx.saved_tensors
        gradient = _array(d_out)
        d_x = _filtered(gradient, _array(filters.flip(0)), ctx.offsets)
        d_filters = _correlations(gradient, _array(x), len(filters), ctx.offsets)
        return torch.from_numpy(d_x), torch.from_numpy(d_filters), None


def _array(tensor: Tensor) -> Any:
    return np.ascontiguousarray(tensor.numpy(force=True))


@jit()
def _filtered(x: Any, filters: Any, offsets: Any) -> Any:
    out = np.zeros_like(x)
    reach = len(filters) // 2
    for sequence in range(len(offsets) - 1):
        first, end = offsets[sequence], offsets[sequence + 1]
        for here in range(first, end):
            for there in range(max(here - reach, first), min(here + reach + 1, end)):
                tap = there - here + reach
                for column in range(x.shape[1]):
                    out[here, column] += filters[tap, column] * x[there, column]
    return out


@jit()
def _correlations(y: Any, x: Any, taps: int, offsets: Any) -> Any:
    """Sum, for each tap, the products of `y` with the row of `x` that the tap reads."""
    out = np.zeros((taps, x.shape[1]), x.dtype)
    reach = taps // 2
    for sequence in range(len(offsets) - 1):
        first, end = offsets[sequence], offsets[sequence + 1]
        for here in range(first, end):
            for there in range(max(here - reach, first), min(here + reach + 1, end)):
                tap = there - here + reach
                for column in range(x.shape[1]):
                    out[tap, column] += y[here, column] * x[there, column]
    return out
