"""Tables whose rows name their own fields: JSON and Parquet."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from seqloom.errors import InputError, import_extra
from seqloom.formats.json_records import flatten_record, read_records
from seqloom.formats.tables.header import COLUMN_LIMIT
from seqloom.formats.text import LINE_LIMIT, normalise_text

Record = dict[str, Any]
"""A row's values by name. Nested objects are flattened, to names such as `translation.en`."""

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_PARQUET_BATCH_ROWS = 256
_ROW_GROUP_BYTES = 1 << 32


def read_json(path: str, encoding: str) -> Iterator[tuple[int, Record]]:
    """Yield each record with its number. The fields of an array are named 1, 2 and so on."""
    for number, value in read_records(path, encoding, parse_float=str):
        where = f"{path}, line {number}"
        if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
            value = {str(place): item for place, item in enumerate(value, 1)}
        if not isinstance(value, dict):
            raise InputError(f"{where}: not a JSON object, which each row of a table must be")
        if value:
            yield number, flatten_record(value, where)


def read_parquet(path: str) -> Iterator[tuple[int, Record]]:
    """Yield each record with its row number, and with its classes by their names."""
    classes = class_names(path)
    number = 0
    with _parquet_file(path) as file:
        for batch in file.iter_batches(_PARQUET_BATCH_ROWS):
            columns = dict(zip(batch.schema.names, map(_values, batch.columns), strict=True))
            for column in classes.keys() & columns.keys():
                names = {-1: None} | dict(enumerate(classes[column]))
                columns[column] = [names.get(x, x) for x in columns[column]]
            for values in zip(*columns.values(), strict=True):
                number += 1
                record = dict(zip(columns, values, strict=True))
                yield number, flatten_record(record, f"{path}, line {number}")


def class_names(path: str) -> dict[str, list[str]]:
    """Read what Hugging Face's `datasets` calls the numbers in a Parquet file's columns."""
    with _parquet_file(path) as file:
        schema = file.schema_arrow
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: list(map(str, feature["names"]))
            for column, feature in features.items()
            if "names" in feature and "int" in str(schema.field(column).type)[:4]
        }
    return {}


@contextmanager
def _parquet_file(path: str) -> Iterator[Any]:
    pyarrow = import_extra("pyarrow", "parquet")
    parquet = import_extra("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(path) as file:
            _refuse_too_large(file.metadata, path)
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from error


def _values(column: Any) -> list[Any]:
    """What Python has no type for, such as nanoseconds, is refused only if it is wanted."""
    if str(column.type).startswith("struct") and column.type.num_fields:
        names = [field.name for field in column.type]
        rows = zip(*map(_values, column.flatten()), strict=True)
        return [dict(zip(names, row, strict=True)) for row in rows]
    try:
        return column.to_pylist()
    except UnicodeError:
        raise
    except (ValueError, OverflowError, KeyError):
        return [b""] * len(column)


def _refuse_too_large(metadata: Any, path: str) -> None:
    if metadata.num_columns > COLUMN_LIMIT:
        raise InputError(f"{path} has more than {COLUMN_LIMIT:,} columns")
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        if group.total_byte_size > _ROW_GROUP_BYTES:
            raise InputError(f"{path} has a row group of more than 4 GiB; save it in smaller ones")


def as_json(values: list[Any]) -> str:
    return json.dumps(values, ensure_ascii=False, default=str)


def as_text(value: Any, where: str, name: str) -> str:
    """Turn a field's value into a cell, as a line of a text file would give it."""
    if isinstance(value, list | bytes):
        raise InputError(f"{where}: {name!r} is not text, but {type(value).__name__}")
    is_null = value is None or (isinstance(value, float) and math.isnan(value))
    text = "" if is_null else str(value)
    if len(text) > LINE_LIMIT:
        raise InputError(f"{where}: {name!r} is longer than {LINE_LIMIT:,} characters")
    if match := _NOT_TEXT.search(text):
        what = "a NUL character" if match[0] == "\0" else "half of a surrogate pair"
        raise InputError(f"{where}: {name!r} has {what}, which text never does; remove it")
    return normalise_text(text.replace("\r\n", "\n")).strip()
