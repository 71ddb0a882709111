"""Sums and counts by name."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

Sums = dict[str, Tensor]
"""Losses and other figures, each summed over a batch and never averaged."""


def sum_dicts(dicts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Add up the values that have the same name."""
    totals: dict[str, Any] = {}
    for values in dicts:
        for name, value in values.items():
            totals[name] = totals.get(name, 0) + value
    return totals


def as_floats(sums: Mapping[str, Any]) -> dict[str, float]:
    """Turn tensors into Python's numbers. This waits for the device."""
    return {name: float(value) for name, value in sums.items()}
