"""A stack of layers over packed sequences, with the batch filled up to sizes that graphs serve."""

from collections.abc import Sequence
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from seqloom.data.layout import RowMajor
from seqloom.kernels.devices import with_rows
from seqloom.kernels.gpu.graphs import may_replay, replayed, rounded

_MOST_WORK = 2**38
"""Of a layer: positions x weights x bytes of a number, squared. Past it an H100 takes longer than
its host, so filling up would only add work."""

_weights: WeakKeyDictionary[nn.Module, dict[str, Tensor]] = WeakKeyDictionary()


def replayed_layers(layers: Sequence[nn.Module], *inputs: Any) -> Tensor | None:
    """Compute `through_layers`, if graphs would make that faster."""
    tensors, layouts = inputs[::2], inputs[1::2]
    if not (layers and may_replay() and all(layout.lengths.all() for layout in layouts)):
        return None
    x = tensors[0]
    size = 2 if torch.is_autocast_enabled(x.device.type) else x.itemsize
    if len(x) * sum(map(Tensor.numel, _weights_of(layers[0]).values())) * size**2 > _MOST_WORK:
        return None
    filled = chain.from_iterable(
        (with_rows(rows, len(layout.rows)), layout)
        for rows, layout in zip(tensors, filled_up(layouts), strict=True)
    )
    weights = chain.from_iterable(_weights_of(layer).values() for layer in layers)
    (y,) = replayed(_with_weights, tuple(layers), len(inputs), *filled, *weights)
    return y[: len(x)]


def filled_up(layouts: Sequence[RowMajor]) -> list[RowMajor]:
    """Add sequences, as many to each layout, until all sizes are round. None of them is empty."""
    real = len(layouts[0].lengths)
    widths = [rounded(layout.longest, 2) for layout in layouts]
    added = rounded(real, 2) - real
    while True:
        spare = [rounded(len(layout.rows) + added, 8) - len(layout.rows) for layout in layouts]
        if all(positions <= added * width for positions, width in zip(spare, widths, strict=True)):
            break
        added = rounded(real + added + 1, 2) - real
    return [
        RowMajor(np.append(layout.lengths, (positions + np.arange(added)) // max(added, 1)), width)
        for layout, positions, width in zip(layouts, spare, widths, strict=True)
    ]


def _weights_of(layer: nn.Module) -> dict[str, Tensor]:
    if layer not in _weights:  # listing them takes as long as a replay
        _weights[layer] = dict(layer.named_parameters())
    return _weights[layer]


def _with_weights(layers: Sequence[nn.Module], inputs: int, *arguments: Any) -> tuple[Tensor]:
    (x, *others), weights = arguments[:inputs], iter(arguments[inputs:])
    for layer in layers:
        own = {name: next(weights) for name in _weights_of(layer)}
        x = torch.func.functional_call(layer, own, (x, *others))
    return (x,)
