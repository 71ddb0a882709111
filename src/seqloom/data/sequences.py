"""Many sequences as one flat, memory-mapped array with offsets."""

import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn

from seqloom.data.arrays import Ints
from seqloom.data.layout import offsets_of
from seqloom.files import read_json, write_json

T = TypeVar("T")


class Sequences:
    """Sequences of numbers, or of rows of numbers, as `writing` left them."""

    def __init__(self, stem: Path) -> None:
        self.stem = stem
        header = read_json(stem.with_suffix(".json"))
        shape, dtype = tuple(header["shape"]), header["dtype"]
        mapped = np.memmap(stem, dtype, "r", shape=shape) if shape[0] else np.empty(shape, dtype)
        self.values: NDArray[Any] = np.asarray(mapped)
        self.lengths: Ints = np.fromfile(stem.with_suffix(".lengths"), np.int64)
        self.offsets = offsets_of(self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> NDArray[Any]:
        return self.values[self.offsets[index] : self.offsets[index + 1]]


class Writer:
    def __init__(self, file: Any, dtype: str) -> None:
        self._file, self._dtype = file, dtype
        self.lengths = array("q")
        self.row_shape: tuple[int, ...] = ()

    def append(self, sequence: NDArray[Any]) -> None:
        self.row_shape = sequence.shape[1:]
        self.lengths.append(len(sequence))
        self._file.write(np.ascontiguousarray(sequence, self._dtype).tobytes())

    def copy(self, source: Sequences, items: Ints) -> None:
        """Some of another's sequences, a run of neighbours at a time."""
        self.lengths.frombytes(source.lengths[items].tobytes())
        for run in np.split(items, np.flatnonzero(np.diff(items) > 1) + 1):
            self._file.write(source.values[source.offsets[run[0]] : source.offsets[run[-1] + 1]])

    def extend(self, sequences: Sequence[Sequence[int]]) -> None:
        self.lengths.extend(map(len, sequences))
        self._file.write(np.fromiter(chain.from_iterable(sequences), self._dtype).tobytes())


@contextmanager
def writing(stem: Path, dtype: str = "int32") -> Iterator[Writer]:
    with stem.open("wb") as file:
        writer = Writer(file, dtype)
        yield writer
    stem.with_suffix(".lengths").write_bytes(writer.lengths)
    shape = [sum(writer.lengths), *writer.row_shape]
    write_json(stem.with_suffix(".json"), {"dtype": dtype, "shape": shape})


def occurrences(values: NDArray[Any], size: int) -> Ints:
    """How often each number below `size` occurs. A mapped array is never copied whole."""
    blocks = np.array_split(values, len(values) // 10**7 + 1)
    return np.sum([np.bincount(block, minlength=size) for block in blocks], axis=0)


def chunks(items: Iterable[T], size: int = 4096) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def watched(items: Iterable[T], label: str, every: int = 4096) -> Iterator[T]:
    """Pass items on, with a progress bar on a terminal once that has taken a second."""
    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), "{task.completed:,.0f}", TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task, begun = bar.add_task(label, total=None), time.monotonic()
    try:
        for count, item in enumerate(items, 1):
            if count % every == 0 and console.is_terminal and time.monotonic() > begun + 1:
                bar.start()
                bar.update(task, completed=count)
            yield item
    finally:
        if bar.live.is_started:
            bar.stop()
