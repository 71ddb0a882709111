"""Kaldi's tables: archives and `.scp` files, named by specifiers."""

import re
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from seqloom.data.text import COMPRESSIONS, kind_of
from seqloom.errors import InputError, optional, refuse
from seqloom.tasks.speech.kaldi.locations import Found, Locator, vet_command
from seqloom.tasks.speech.kaldi.records import read_key, read_labels, read_matrix, skip_matrix

Reader = Callable[[IO[bytes]], NDArray[Any]]

_SPECIFIER = re.compile(r"((?:\w{1,3},)*(?:ark|scp)(?:,\w{1,3})*):(.*)", re.IGNORECASE | re.DOTALL)
_PLACE = re.compile(r"(.*?)(?::(\d{1,18}))?(?:\[([^\[\]]*)\])?")
_ROW_SLACK = 3
"""Kaldi lets a range overrun the rows by less than this, as segment times are rounded."""


@dataclass(frozen=True)
class Entry:
    """Where one object lies, and how it is read."""

    key: str
    found: Found
    reader: Reader
    offset: int = 0
    ranges: str = ""

    @property
    def where(self) -> str:
        return f"{self.found.name}, utterance {self.key}"

    def read(self) -> NDArray[Any]:
        try:
            with self.found.path.open("rb") as file:
                file.seek(self.offset)
                return _cut(self.reader(file), self.ranges)
        except (ValueError, OSError, RuntimeError) as error:
            raise InputError(f"{self.where}: {error}") from error


def table_in(folder: Path, *names: str) -> str:
    for name in names:
        for packed in "", *COMPRESSIONS:
            if (path := folder / f"{name}{packed}").is_file():
                return str(path)
    hint = "; Kaldi's ali-to-pdf makes it from an alignment" if names[0] == "pdf.ark" else ""
    raise InputError(f"{folder} has no {' or '.join(names)}{hint}")


def index_table(
    specifier: str, reader: Reader, locator: Locator, listed_in: Path | None = None, where: str = ""
) -> dict[str, Entry]:
    """The entries by key, in order. A bare path is an archive unless it ends in `.scp`."""
    match = _SPECIFIER.fullmatch(specifier.strip())
    location = match[2] if match else specifier
    found = locator.find(location, listed_in, where or "the specifier")
    indexed = "scp" in match[1].lower() if match else kind_of(location) == ".scp"
    entries: dict[str, Entry] = {}
    for entry in _listed(found, reader, locator) if indexed else _archived(found, reader):
        if entries.setdefault(entry.key, entry) is not entry:
            raise InputError(f"{entry.where}: that key occurs twice")
    return entries


def write_matrices(
    specifier: str, matrices: Iterable[tuple[str, NDArray[Any]]], locator: Locator
) -> int:
    """Write to `ark:FILE`, `ark,t:FILE` or `ark,scp:ARK,SCP`; FILE may be `-` or `| command`."""
    match = _SPECIFIER.fullmatch(specifier.strip())
    options = match[1].lower().split(",") if match else []
    if not match or "ark" not in options or not match[2].strip():
        raise InputError(
            f"the output must be ark:FILE, ark,t:FILE or ark,scp:ARK,SCP, not {specifier!r}"
        )
    targets, commands, count = match[2].split(",", "scp" in options), [], 0
    with ExitStack() as stack:
        for index, target in enumerate(map(str.strip, targets)):
            if target.startswith("|") or target.endswith("|"):
                vet_command(target, locator.allow_commands, "the output")
                command = subprocess.Popen(target.strip("|"), shell=True, stdin=subprocess.PIPE)
                commands.append(stack.enter_context(command))
                target = f"/dev/fd/{commands[-1].stdin.fileno()}"  # type: ignore[union-attr]
            elif locator.has_found(target):
                raise InputError(f"the output would overwrite {target}, which is an input")
            targets[index] = target
        kaldi = optional("kaldi_native_io", "speech")
        try:
            with kaldi.FloatMatrixWriter(f"{','.join(options)}:{','.join(targets)}") as writer:
                for count, (key, matrix) in enumerate(matrices, 1):  # noqa: B007
                    writer.write(key, np.ascontiguousarray(matrix, np.float32))
        except RuntimeError as error:
            raise InputError(
                f"cannot write {specifier}; check that its folder exists and has room"
            ) from error
    failed = (command for command in commands if command.returncode)
    refuse(f"the command {c.args!r} failed with status {c.returncode}" for c in failed)
    return count


def _listed(index: Found, reader: Reader, locator: Locator) -> Iterator[Entry]:
    problems: dict[str, str] = {}
    for key, rest, where in locator.table(index):
        location, offset, ranges = _PLACE.fullmatch(rest).groups("")  # type: ignore[union-attr]
        if location not in problems:
            try:
                found = locator.find(location, Path(index.name), f"{where}, utterance {key}")
                yield Entry(key, found, reader, int(offset or 0), ranges)
            except InputError as error:
                problems[location] = str(error)
    refuse(problems.values())


def _archived(archive: Found, reader: Reader) -> Iterator[Entry]:
    where = archive.name
    try:
        with archive.path.open("rb") as file:
            while key := read_key(file):
                entry = Entry(key, archive, reader, file.tell())
                where = entry.where
                (skip_matrix if reader is read_matrix else read_labels)(file)
                yield entry
    except (ValueError, OSError) as error:
        raise InputError(f"{where}: {error}") from error


def _cut(values: NDArray[Any], ranges: str) -> NDArray[Any]:
    """Kaldi's ranges include their end."""
    for axis, text in enumerate(ranges.replace(" ", "").split(",") if ranges else ()):
        bounds = re.fullmatch(r"(\d+):(\d+)|:", text)
        size = values.shape[axis] if bounds and axis < values.ndim else 0
        first, last = (int(bounds[1]), int(bounds[2])) if bounds and bounds[1] else (0, size - 1)
        if not first <= last < size + _ROW_SLACK * (axis == 0) or first >= size:
            raise ValueError(f"the range [{ranges}] does not fit its size, {values.shape}")
        values = values[first : last + 1] if axis == 0 else values[:, first : last + 1]
    return values
