"""Kaldi's tables: archives and `.scp` files, named by specifiers."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from numpy.typing import NDArray

from seqloom.errors import InputError, refuse
from seqloom.formats.kaldi.locations import InputFile, Locator
from seqloom.formats.kaldi.records import read_key, read_labels, read_matrix, skip_matrix
from seqloom.formats.text import COMPRESSIONS, suffix_of

Reader = Callable[[IO[bytes]], NDArray[Any]]

SPECIFIER = re.compile(
    r"((?:\w{1,3},){0,9}(?:ark|scp)(?:,\w{1,3}){0,9}):(.*)", re.IGNORECASE | re.DOTALL
)
_PLACE = re.compile(r"(.*?)(?::(\d{1,18}))?(?:\[([^\[\]]*)\])?", re.DOTALL)
_ROW_SLACK = 3
"""Kaldi lets a range overrun the rows by less than this, as segment times are rounded."""


@dataclass(frozen=True)
class Entry:
    """Says where one object of a table lies, and how it is read."""

    key: str
    file: InputFile
    reader: Reader
    offset: int = 0
    ranges: str = ""

    @property
    def where(self) -> str:
        """Name the file and the utterance, for messages."""
        return f"{self.file.name}, utterance {self.key}"

    def read(self) -> NDArray[Any]:
        """Read the object, and cut it to its ranges if it has any."""
        try:
            with self.file.path.open("rb") as file:
                file.seek(self.offset)
                return _cut(self.reader(file), self.ranges)
        except (ValueError, OSError, RuntimeError) as error:
            raise InputError(f"{self.where}: {error}") from error


def find_table(folder: Path, *names: str) -> str:
    """Return the path of the first of these tables that the folder has, compressed or not."""
    for name in names:
        for suffix in ("", *COMPRESSIONS):
            path = folder / f"{name}{suffix}"
            if path.is_file():
                return str(path)
    hint = "; Kaldi's ali-to-pdf makes it from an alignment" if names[0] == "pdf.ark" else ""
    raise InputError(f"{folder} has no {' or '.join(names)}{hint}")


def location_of(specifier: str) -> str:
    """Drop what stands before a specifier's colon, such as `ark,t`."""
    match = SPECIFIER.fullmatch(specifier.strip())
    return match[2] if match else specifier


def index_table(
    specifier: str, reader: Reader, locator: Locator, listed_in: Path | None = None, where: str = ""
) -> dict[str, Entry]:
    """Return the entries by key, in order. A bare path is an archive unless it ends in `.scp`."""
    match = SPECIFIER.fullmatch(specifier.strip())
    is_scp = "scp" in match[1].lower() if match else suffix_of(specifier) == ".scp"
    source = locator.find(location_of(specifier), listed_in, where or "the specifier")
    entries = _scp_entries(source, reader, locator) if is_scp else _ark_entries(source, reader)
    by_key: dict[str, Entry] = {}
    for entry in entries:
        if entry.key in by_key:
            raise InputError(f"{entry.where}: that key occurs twice")
        by_key[entry.key] = entry
    return by_key


def _scp_entries(scp: InputFile, reader: Reader, locator: Locator) -> Iterator[Entry]:
    """Yield an entry for each line. Files that cannot be found are reported at the end."""
    problems: dict[str, str] = {}
    listing = Path(scp.name)
    for key, place, where in locator.table(scp):
        location, offset, ranges = _PLACE.fullmatch(place).groups("")  # type: ignore[union-attr]
        if location not in problems:
            try:
                source = locator.find(location, listing, f"{where}, utterance {key}")
                yield Entry(key, source, reader, int(offset or 0), ranges)
            except InputError as error:
                problems[location] = str(error)
    refuse(problems.values())


def _ark_entries(archive: InputFile, reader: Reader) -> Iterator[Entry]:
    """Walk through an archive, and yield an entry for each record."""
    skip_record = skip_matrix if reader is read_matrix else read_labels
    where = archive.name
    try:
        with archive.path.open("rb") as file:
            while key := read_key(file):
                entry = Entry(key, archive, reader, file.tell())
                where = entry.where
                skip_record(file)
                yield entry
    except (ValueError, OSError) as error:
        raise InputError(f"{where}: {error}") from error


def _cut(values: NDArray[Any], ranges: str) -> NDArray[Any]:
    """Select ranges of rows and columns, such as `0:9,:`. Kaldi's ranges include their end."""
    if not ranges:
        return values
    for axis, text in enumerate(ranges.replace(" ", "").split(",")):
        bounds = re.fullmatch(r"(\d+):(\d+)|:", text)
        # Nothing fits a size of 0, so a malformed or surplus range is refused below.
        size = values.shape[axis] if bounds and axis < values.ndim else 0
        if bounds and bounds[1]:
            first, last = map(int, bounds.groups())
        else:
            first = 0
            last = size - 1
        slack = _ROW_SLACK if axis == 0 else 0
        if not first <= last < size + slack or first >= size:
            raise ValueError(f"the range [{ranges}] does not fit its size, {values.shape}")
        values = values[first : last + 1] if axis == 0 else values[:, first : last + 1]
    return values
