"""Finding the files of a corpus to tag."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seqloom.data.corpora import FilePart
from seqloom.formats.conll import ConllFile
from seqloom.formats.folders import find_files
from seqloom.formats.kinds import Kind, kind_of
from seqloom.tasks.encoder.labels.examples import Example
from seqloom.tasks.encoder.labels.settings import WordDataSettings


def find_tagged_files(path: str, data: WordDataSettings) -> list[FilePart[Example]]:
    """Of a folder that has files with CoNLL's suffixes, as a treebank does, take only those."""
    files = find_files(path)
    named_so = [file for file in files if kind_of(file) == Kind.CONLL and Path(path).is_dir()]
    rules = data.encoding, data.columns, data.unlabelled
    return [FilePart(file, _read_conll, *rules) for file in named_so or files]


def _read_conll(path: str, *rules: Any) -> Iterator[tuple[int, Example]]:
    return ((line, Example(*x)) for line, x in ConllFile(path, *rules).read())
