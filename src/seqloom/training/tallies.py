"""Sums and counts by name."""

from collections.abc import Iterable, Mapping
from typing import Any


def added(tallies: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    totals: dict[str, Any] = {}
    for tally in tallies:
        totals |= {name: totals.get(name, 0) + value for name, value in tally.items()}
    return totals


def numbers(tallies: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Sums as Python numbers. This waits for the device."""
    return added({name: float(value) for name, value in tally.items()} for tally in tallies)
