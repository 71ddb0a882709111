"""The input of a command that takes either lines, or the records of a table or of JSON."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from seqloom.cli.common import as_place, input_windows, windows_of
from seqloom.errors import InputError
from seqloom.formats.json_records import is_record, read_texts
from seqloom.formats.kinds import TABLES, Kind, kind_of
from seqloom.formats.outputs import STANDARD_STREAM
from seqloom.formats.tables.header import Chosen
from seqloom.formats.tables.texts import is_header, read_unlabelled

Windows = Iterator[tuple[int, list[Any]]]

_JSON = (Kind.JSON_LINES, Kind.JSON)


def text_windows(
    path: Path | None,
    encoding: str,
    columns: object,
    are_pairs: bool = False,
    learned: Chosen = None,
) -> Windows:
    """Yield lines, or a table's texts or pairs. `columns` is the command line's `data.columns`."""
    from pydantic import TypeAdapter, ValidationError

    from seqloom.settings.data import TableColumns

    try:
        chosen: Any = TypeAdapter(TableColumns).validate_python(columns)
    except ValidationError as error:
        raise InputError(f"data.columns: {error.errors()[0]['msg']}") from error

    def read(file: str, encoding: str) -> Iterator[Any]:
        for _, cells in read_unlabelled(file, encoding, chosen, are_pairs, learned):
            yield cells if are_pairs else cells[0].replace("\t", " ")

    def begins_table(line: str) -> bool:
        return bool(chosen) or is_record(line) or is_header(line)

    kinds = (*TABLES, *_JSON, Kind.OTHER_SPREADSHEET)
    return _windows(path, encoding, kinds, begins_table, read)


def field_windows(path: Path | None, encoding: str, field: str) -> Windows:
    """Yield lines, or that field of JSON records. Without a field, JSON is lines too."""
    if not field:
        return input_windows(path, encoding)

    def read(file: str, encoding: str) -> Iterator[str]:
        return (text for _, text in read_texts(file, encoding, field))

    return _windows(path, encoding, _JSON, is_record, read)


def _windows(
    path: Path | None,
    encoding: str,
    kinds: Iterable[Kind],
    begins_records: Callable[[str], bool],
    read: Callable[[str, str], Iterable[Any]],
) -> Windows:
    """Tell records by the file's name, or else by its first line."""
    windows = input_windows(path, encoding)
    is_file = path is not None and as_place(path) != STANDARD_STREAM and path.is_file()
    if not (is_file and kind_of(str(path)) in kinds):
        first = next(windows, None)
        windows = chain([first] if first else [], windows)
        if not first or not begins_records(next(filter(str.strip, first[1]), "")):
            yield from windows
            return
    if is_file:
        yield from windows_of(read(str(path), encoding), characters=_characters)
        return
    with TemporaryDirectory(prefix="seqloom-") as folder:  # a pipe can be read only once
        copy = Path(folder, "input")
        with copy.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{line}\n" for _, lines in windows for line in lines)
        try:
            yield from windows_of(read(str(copy), "utf-8"), characters=_characters)
        except InputError as error:
            raise InputError(
                str(error).replace(str(copy), str(path or "standard input"))
            ) from error


def _characters(text: str | list[str]) -> int:
    return len(text) if isinstance(text, str) else sum(map(len, text))
