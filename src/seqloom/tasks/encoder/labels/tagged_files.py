"""Finding the files of a corpus to tag."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seqloom.data.corpora import FilePart
from seqloom.errors import first_few, log
from seqloom.formats.conll import ConllFile
from seqloom.formats.folders import find_files
from seqloom.formats.json_records import holds_json
from seqloom.formats.kinds import Kind, kind_of
from seqloom.formats.tagged_records import TaggedRecords
from seqloom.tasks.encoder.labels.examples import Example
from seqloom.tasks.encoder.labels.settings import WordDataSettings

_RECORDS = (Kind.JSON_LINES, Kind.JSON, Kind.PARQUET)


def find_tagged_files(path: str, data: WordDataSettings) -> list[FilePart[Example]]:
    """Of a folder, take only the files with CoNLL's suffixes, or else those of records, if any."""
    files = taken = find_files(path)
    if Path(path).is_dir():
        conll = [file for file in files if kind_of(file) == Kind.CONLL]
        taken = conll or [file for file in files if kind_of(file) in _RECORDS] or files
    if others := sorted({*files} - {*taken}):
        log.info("%s: files that are not read: %d (%s)", path, len(others), first_few(others))
    rules = data.encoding, data.columns, data.unlabelled
    return [FilePart(file, _read_tagged, *rules) for file in taken]


def _read_tagged(path: str, encoding: str, *rules: Any) -> Iterator[tuple[int, Example]]:
    has_records = kind_of(path) in _RECORDS or holds_json(path, encoding)
    file = (TaggedRecords if has_records else ConllFile)(path, encoding, *rules)
    return ((line, Example(*x)) for line, x in file.read())
