"""Tables whose rows name their own fields: JSON Lines and Parquet."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from seqloom.errors import InputError, import_extra
from seqloom.formats.tables.header import COLUMN_LIMIT
from seqloom.formats.text import LINE_LIMIT, normalise_text, read_lines

Record = dict[str, Any]
"""A row's values by name. Nested objects are flattened, to names such as `translation.en`."""

_NESTING_LIMIT = 20
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_PARQUET_BATCH_ROWS = 256
_ROW_GROUP_BYTES = 1 << 32


def read_json_lines(path: str, encoding: str) -> Iterator[tuple[int, Record]]:
    """Yield each record with its line number. The fields of an array are named 1, 2 and so on."""
    for number, line in enumerate(read_lines(path, encoding, compose=False), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        value = parse_json_line(line, where, parse_float=str)
        if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
            value = {str(place): item for place, item in enumerate(value, 1)}
        if not isinstance(value, dict):
            raise InputError(f"{where}: not a JSON object; JSON Lines has one on each line")
        if value:
            yield number, flatten_record(value, where)


def parse_json_line(line: str, where: str, parse_float: Callable[[str], Any] | None = None) -> Any:
    try:
        return json.loads(line, parse_float=parse_float)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{where}: not one JSON record ({error}); JSON Lines has one on each line"
        ) from error


def read_parquet(path: str) -> Iterator[tuple[int, Record]]:
    """Yield each record with its row number."""
    pyarrow = import_extra("pyarrow", "parquet")
    parquet = import_extra("pyarrow.parquet", "parquet")
    number = 0
    try:
        with parquet.ParquetFile(path) as file:
            _refuse_too_large(file.metadata, path)
            for batch in file.iter_batches(_PARQUET_BATCH_ROWS):
                for record in batch.to_pylist():
                    number += 1
                    yield number, flatten_record(record, f"{path}, line {number}")
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from error


def _refuse_too_large(metadata: Any, path: str) -> None:
    if metadata.num_columns > COLUMN_LIMIT:
        raise InputError(f"{path} has more than {COLUMN_LIMIT:,} columns")
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        if group.total_byte_size > _ROW_GROUP_BYTES:
            raise InputError(f"{path} has a row group of more than 4 GiB; save it in smaller ones")


def as_text(value: Any, where: str, name: str) -> str:
    """Turn a field's value into a cell, as a line of a text file would give it."""
    if isinstance(value, list | bytes):
        raise InputError(f"{where}: {name!r} is not text, but {type(value).__name__}")
    text = "" if value is None else str(value)
    if len(text) > LINE_LIMIT:
        raise InputError(f"{where}: {name!r} is longer than {LINE_LIMIT:,} characters")
    if match := _NOT_TEXT.search(text):
        what = "a NUL character" if match[0] == "\0" else "half of a surrogate pair"
        raise InputError(f"{where}: {name!r} has {what}, which text never does; remove it")
    return normalise_text(text.replace("\r\n", "\n")).strip()


def flatten_record(nested: Mapping[str, Any], where: str, depth: int = 0) -> Record:
    """Name each value by the keys that lead to it, in lower case and joined by dots."""
    if depth > _NESTING_LIMIT:
        raise InputError(f"{where}: objects are nested more than {_NESTING_LIMIT} deep")
    record = {}
    for key, value in nested.items():
        name = key.strip().casefold()
        if isinstance(value, Mapping):
            for inner, leaf in flatten_record(value, where, depth + 1).items():
                record[f"{name}.{inner}"] = leaf
        else:
            record[name] = value
    return record
