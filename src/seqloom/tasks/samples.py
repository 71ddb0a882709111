"""What a task gives the report to show."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Picture:
    """A matrix of values from 0 to 1, to be drawn."""

    title: str
    values: Any
    columns: list[str] | str
    """A label for each column, or one for the axis."""
    rows: list[str] | str
    cells: list[list[str]] | None = None
    """Text to write in each cell."""


@dataclass(frozen=True)
class Table:
    title: str
    headings: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


@dataclass(frozen=True)
class Samples:
    """Samples of what a model does, and perhaps a picture. Both may quote the data."""

    headings: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    picture: Picture | None = None
    tables: Sequence[Table] = ()
    """Figures for the report, which is shared, so they must quote none of it."""
