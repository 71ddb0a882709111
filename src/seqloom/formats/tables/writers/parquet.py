"""Writing Parquet."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import IO, Any

from seqloom.errors import import_extra
from seqloom.formats.tables.header import Layout
from seqloom.formats.tables.writers.cells import Cells, Types, Value

_GROUP_ROWS = 20_000
_CODECS = {"UNCOMPRESSED": "NONE", "UNKNOWN": "SNAPPY"}  # from the reader's names to the writer's


def write(
    types: Types, rows: Iterable[Mapping[str, Value]], stream: IO[bytes], suffix: str
) -> None:
    pyarrow = import_extra("pyarrow", "parquet")
    schema = pyarrow.schema([_field(pyarrow, *column) for column in types.items()])
    rows = iter(rows)
    with import_extra("pyarrow.parquet", "parquet").ParquetWriter(stream, schema) as writer:
        while group := list(islice(rows, _GROUP_ROWS)):
            writer.write_table(pyarrow.Table.from_pylist(group, schema))


def fill(layout: Layout, cells: Cells, stream: IO[bytes], suffix: str) -> None:
    """Copy a row group at a time. Spark's timestamps would overflow if read as nanoseconds."""
    pyarrow = import_extra("pyarrow", "parquet")
    parquet = import_extra("pyarrow.parquet", "parquet")
    with parquet.ParquetFile(layout.path, coerce_int96_timestamp_unit="us") as file:
        schema = file.schema_arrow
        places = cells.places(schema.names, len(schema))
        for name, place in places.items():
            if place == len(schema):
                schema = schema.append(_field(pyarrow, name, cells.types[name]))
            elif pyarrow.types.is_null(schema.types[place]):
                schema = schema.set(place, _field(pyarrow, schema.names[place], cells.types[name]))
        groups = range(file.num_row_groups)
        codec = file.metadata.row_group(0).column(0).compression if groups else "SNAPPY"
        done = 0
        with parquet.ParquetWriter(stream, schema, compression=_CODECS.get(codec, codec)) as writer:
            for group in map(file.read_row_group, groups):
                rows = [cells.of(done + number) for number in range(1, len(group) + 1)]
                columns = dict(enumerate(group.columns))
                for name, place in places.items():
                    old = columns[place].to_pylist() if place in columns else [None] * len(rows)
                    pairs = zip(old, rows, strict=True)
                    new = [row.get(name, x) if x in (None, "") else x for x, row in pairs]
                    columns[place] = pyarrow.array(new, schema.types[place])
                writer.write_table(pyarrow.table(list(columns.values()), schema=schema))
                done += len(group)


def _field(pyarrow: Any, name: str, kind: type) -> Any:
    text = pyarrow.string()
    return pyarrow.field(
        name, {str: text, float: pyarrow.float64(), list: pyarrow.list_(text)}[kind]
    )
