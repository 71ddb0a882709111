"""The input of a command that takes either lines, or the records of a table or of JSON."""

import shutil
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from seqloom.cli.common import as_place, input_windows, windows_of
from seqloom.errors import InputError
from seqloom.files import PathLike
from seqloom.formats.json_records import is_record, read_texts
from seqloom.formats.kinds import TABLES, Kind, kind_of
from seqloom.formats.outputs import STANDARD_STREAM
from seqloom.formats.tables.header import Chosen, Layout
from seqloom.formats.tables.texts import is_header, read_unlabelled
from seqloom.formats.text import open_bytes

Windows = Iterator[tuple[int, list[Any]]]

_JSON = (Kind.JSON_LINES, Kind.JSON)
_TABLES = (*TABLES, *_JSON, Kind.OTHER_SPREADSHEET)


class Texts:
    """Reads lines, or a table's texts or pairs. `columns` is the command line's `data.columns`."""

    def __init__(
        self, encoding: str, columns: object, are_pairs: bool | None = False, learned: Chosen = None
    ) -> None:
        from pydantic import TypeAdapter, ValidationError

        from seqloom.settings.data import TableColumns

        try:
            self._chosen: Any = TypeAdapter(TableColumns).validate_python(columns)
        except ValidationError as error:
            raise InputError(f"data.columns: {error.errors()[0]['msg']}") from error
        self._encoding, self._are_pairs, self._learned = encoding, are_pairs, learned

    def windows(self, path: Path | None, compose: bool = True) -> Windows:
        def read(file: str, encoding: str) -> Iterator[Any]:
            return (text for _, text in self.rows(file, encoding=encoding))

        return _windows(path, self._encoding, _TABLES, self._begins_table, read, compose)

    def are_in_table(self, file: Path) -> bool:
        if kind_of(file) in _TABLES:
            return True
        _, lines = next(input_windows(file, self._encoding), (1, []))
        return bool(lines) and self._begins_table(next(filter(str.strip, lines), ""))

    def rows(
        self, file: PathLike, layout: Layout | None = None, encoding: str = ""
    ) -> Iterator[tuple[int, Any]]:
        """Yield the number of each row of a table, and its text or pair."""
        how = encoding or self._encoding, self._chosen, self._are_pairs, self._learned
        for line, cells in read_unlabelled(str(file), *how, layout):
            yield line, cells if self._are_pairs or any(cells[1:]) else cells[0].replace("\t", " ")

    def _begins_table(self, line: str) -> bool:
        return bool(self._chosen) or is_record(line) or is_header(line)


def text_windows(
    path: Path | None, encoding: str, columns: object, compose: bool = True
) -> Windows:
    return Texts(encoding, columns).windows(path, compose)


@contextmanager
def as_file(path: Path | None) -> Iterator[Path]:
    """Yield the input as a file that can be read again, which for a pipe is an exact copy."""
    if path and _is_file(path):
        yield path
        return
    place = as_place(path)
    source = nullcontext(sys.stdin.buffer) if place == STANDARD_STREAM else open_bytes(place)
    with _standing_for(path) as copy:
        with source as stream, copy.open("wb") as file:
            shutil.copyfileobj(stream, file)
        yield copy


def field_windows(path: Path | None, encoding: str, field: str) -> Windows:
    """Yield lines, or that field of JSON records. Without a field, JSON is lines too."""
    if not field:
        return input_windows(path, encoding)

    def read(file: str, encoding: str) -> Iterator[str]:
        return (text for _, text in read_texts(file, encoding, field))

    return _windows(path, encoding, _JSON, is_record, read)


def prompt_windows(path: Path, encoding: str) -> Windows:
    """Yield lines or records, each after its name. A faulty one is named before any is yielded."""
    from seqloom.formats.chats import read_prompts

    name = "standard input" if as_place(path) == STANDARD_STREAM else path

    def read(file: str, encoding: str) -> Iterator[Any]:
        deque(read_prompts(file, encoding), maxlen=0)
        for line, chat in read_prompts(file, encoding):
            yield f"{name}, line {line}", [message._asdict() for message in chat]

    for first, window in _windows(path, encoding, _TABLES, is_record, read):
        named = enumerate(window, first)
        yield first, [(f"{name}, line {n}", x) if isinstance(x, str) else x for n, x in named]


def _windows(
    path: Path | None,
    encoding: str,
    kinds: Iterable[Kind],
    begins_records: Callable[[str], bool],
    read: Callable[[str, str], Iterable[Any]],
    compose: bool = True,
) -> Windows:
    """Tell records by the file's name, or else by its first line."""
    windows = input_windows(path, encoding, compose)
    is_file = _is_file(path)
    if not (is_file and kind_of(str(path)) in kinds):
        first = next(windows, None)
        windows = chain([first] if first else [], windows)
        if not first or not begins_records(next(filter(str.strip, first[1]), "")):
            yield from windows
            return
    if is_file:
        yield from windows_of(read(str(path), encoding), characters=characters_in)
        return
    with _standing_for(path) as copy:  # a pipe can be read only once
        with copy.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{line}\n" for _, lines in windows for line in lines)
        yield from windows_of(read(str(copy), "utf-8"), characters=characters_in)


def _is_file(path: Path | None) -> bool:
    return path is not None and as_place(path) != STANDARD_STREAM and path.is_file()


@contextmanager
def _standing_for(path: Path | None) -> Iterator[Path]:
    """Yield a place for a copy of the input, which refusals call by the input's name."""
    with TemporaryDirectory(prefix="seqloom-") as folder:
        copy = Path(folder, "input")
        try:
            yield copy
        except InputError as error:
            raise InputError(
                str(error).replace(str(copy), str(path or "standard input"))
            ) from error


def characters_in(text: str | list[str]) -> int:
    return len(text) if isinstance(text, str) else sum(map(len, text))
