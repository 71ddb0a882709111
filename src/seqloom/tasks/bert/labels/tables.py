"""Tables of texts, or pairs of texts, with a label for each."""

from collections.abc import Iterator
from pathlib import Path

from seqloom.data.cache import digest
from seqloom.data.corpora import find_files
from seqloom.data.tables import TABLE_SUFFIXES, Columns, read_table
from seqloom.data.text import suffix_of
from seqloom.errors import InputError, refuse
from seqloom.tasks.bert.labels.examples import Example
from seqloom.tasks.bert.labels.settings import TextDataSettings

_FIRST = ("text", "sentence1", "sentence 1", "text1", "text 1", "text a", "premise", "question1")
_ALONE = ("sentence", "utterance", "review", "message", "tweet", "comment", "content", "question")
_SECOND = (
    "text pair",
    "sentence2",
    "sentence 2",
    "text2",
    "text 2",
    "text b",
    "hypothesis",
    "question2",
)
_LABEL = ("label", "labels", "gold label", "class", "category", "intent", "sentiment", "target")


class LabelTable:
    def __init__(self, path: str, data: TextDataSettings) -> None:
        self.name = path
        self.data = data
        self.sources = {path: digest(path)}
        self.origin = ["texts", self.sources[path], suffix_of(path), data.encoding, data.columns]

    def read(self) -> Iterator[tuple[int, Example]]:
        chosen = self.data.columns
        names_pair = len(chosen or ()) > 2
        if names_pair:
            columns = Columns({"text": _FIRST, "second text": _SECOND, "label": _LABEL})
        else:
            columns = Columns(
                {"text": _FIRST + _ALONE, "label": _LABEL}, [] if chosen else [_SECOND]
            )
        problems = []
        for line, cells in read_table(self.name, self.data.encoding, columns, chosen):
            label = cells.pop(2 if names_pair else 1)
            if not label:
                problems.append(f"{self.name}, line {line}: the text has no label")
            yield line, Example([cells[0], *filter(None, cells[1:])], [label])
        refuse(problems)


def find_tables(path: str, data: TextDataSettings) -> list[LabelTable]:
    """Of a folder, take only the files whose names say that they are tables."""
    files = find_files(path)
    if Path(path).is_dir():
        files = [file for file in files if suffix_of(file) in TABLE_SUFFIXES]
    if not files:
        raise InputError(f"{path} has no table ({', '.join(TABLE_SUFFIXES)})")
    return [LabelTable(file, data) for file in files]
