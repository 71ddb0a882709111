"""Many sequences as one flat, memory-mapped array with offsets, and going through long inputs."""

import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from seqloom.data.layout import Indices, Ints, Lengths, offsets_of
from seqloom.files import read_json, write_json
from seqloom.terminal import printable, progress_console

T = TypeVar("T")

CHUNK_CHARACTERS = 1_000_000
"""About as much text as is worked on at once."""

_BLOCK = 10**7


class Sequences:
    """Reads the sequences of numbers, or of rows of numbers, that `open_writer` stored."""

    def __init__(self, stem: Path) -> None:
        self.stem = stem
        header = read_json(stem.with_suffix(".json"))
        shape = tuple(header["shape"])
        dtype = header["dtype"]
        # An empty file cannot be mapped.
        mapped = np.memmap(stem, dtype, "r", shape=shape) if shape[0] else np.empty(shape, dtype)
        self.values: NDArray[Any] = np.asarray(mapped)
        self.lengths: Lengths = np.fromfile(stem.with_suffix(".lengths"), np.int64)
        self.offsets = offsets_of(self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> NDArray[Any]:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def count_in_each(self, value: int, column: int | None = None) -> Ints:
        """Count the number in each sequence, or in a column of it, without copying them whole."""
        values = self.values if column is None else self.values[:, column]
        places = [
            start + np.flatnonzero(values[start : start + _BLOCK] == value)
            for start in range(0, len(self.values) + 1, _BLOCK)
        ]
        return np.diff(np.searchsorted(np.concatenate(places), self.offsets))


class Writer:
    """Appends sequences to an open file, and keeps their lengths."""

    def __init__(self, file: Any, dtype: str) -> None:
        self._file = file
        self._dtype = dtype
        self.lengths = array("q")
        self.row_shape: tuple[int, ...] = ()

    def append(self, sequence: NDArray[Any]) -> None:
        """Append one sequence, of shape (length, ...)."""
        self.row_shape = sequence.shape[1:]
        self.lengths.append(len(sequence))
        self._file.write(np.ascontiguousarray(sequence, self._dtype).tobytes())

    def copy(self, source: Sequences, items: Indices) -> None:
        """Append the listed sequences of `source`, a run of neighbours at a time."""
        if not len(items):
            return
        self.lengths.frombytes(source.lengths[items].tobytes())
        run_starts = np.flatnonzero(np.diff(items) > 1) + 1
        for run in np.split(items, run_starts):
            start = source.offsets[run[0]]
            end = source.offsets[run[-1] + 1]
            self._file.write(source.values[start:end])

    def extend(self, sequences: Sequence[Sequence[int]], end: int | None = None) -> None:
        """Append several sequences of integers in one write, each followed by `end` if given."""
        lengths = np.fromiter(map(len, sequences), np.int64)
        values = np.fromiter(chain.from_iterable(sequences), self._dtype, lengths.sum())
        if end is not None:
            values = np.insert(values, lengths.cumsum(), end)
            lengths += 1
        self.lengths.frombytes(lengths.tobytes())
        self._file.write(values.tobytes())


@contextmanager
def open_writer(stem: Path, dtype: str = "int32") -> Iterator[Writer]:
    """Yield a writer to the file `stem`, and afterwards store the lengths and shape beside it."""
    with stem.open("wb") as file:
        writer = Writer(file, dtype)
        yield writer
    stem.with_suffix(".lengths").write_bytes(writer.lengths)
    shape = [sum(writer.lengths), *writer.row_shape]
    write_json(stem.with_suffix(".json"), {"dtype": dtype, "shape": shape})


def count_ids(values: NDArray[Any], size: int) -> Ints:
    """Count how often each number below `size` occurs. A mapped array is never copied whole."""
    blocks = np.array_split(values, len(values) // _BLOCK + 1)
    return np.sum([np.bincount(block, minlength=size) for block in blocks], axis=0)


def chunks(
    items: Iterable[T], size: int = 4096, characters: Callable[[T], int] | None = None
) -> Iterator[list[T]]:
    """Yield the items in lists of `size`, or fewer once they hold a million `characters`."""
    chunk = []
    total = 0
    for item in items:
        chunk.append(item)
        total += characters(item) if characters else 0
        if len(chunk) == size or total > CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            total = 0
    if chunk:
        yield chunk


def with_progress(items: Iterable[T], label: str, every: int = 4096) -> Iterator[T]:
    """Pass items on, with a progress bar on a terminal once that has taken a second."""
    console = progress_console()
    if not console.is_terminal:
        yield from items
        return
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        "{task.completed:,.0f}",
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(printable(label), total=None)
    start_time = time.monotonic()
    try:
        for count, item in enumerate(items, 1):
            if count % every == 0 and time.monotonic() > start_time + 1:
                bar.start()
                bar.update(task, completed=count)
            yield item
    finally:
        if bar.live.is_started:
            bar.stop()
