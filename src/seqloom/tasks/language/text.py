"""The lines that a language model is to predict, and their ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from seqloom.data.arrays import Indices
from seqloom.data.cache import cached, digest
from seqloom.data.corpora import ExampleIndex, TextCorpora, find_files
from seqloom.data.documents import has_text_records, record_text
from seqloom.data.sequences import Sequences, chunks, open_writer, with_progress
from seqloom.data.tables.records import holds_json_lines
from seqloom.data.text import read_lines, single_spaced
from seqloom.data.tokenizers import Tokenizer

_USUAL_FIELD = "text"


@dataclass(frozen=True)
class LineRules:
    """How a file is turned into lines."""

    encoding: str
    field: str
    """The key of the text in JSON Lines. Without one, every file is plain text."""
    strip: bool
    skip_blank: bool


class TextFile:
    """A file of plain text, or of JSON Lines whose text is read."""

    def __init__(self, path: str, rules: LineRules) -> None:
        self.name = path
        self.rules = rules
        self.sources = {path: digest(path)}
        self.is_json = self._is_json()
        self.origin = ["lines", self.sources[path], vars(rules), self.is_json]

    def read(self) -> Iterator[tuple[int, str]]:
        rules = self.rules
        raw_lines = read_lines(self.name, rules.encoding, compose=not self.is_json)
        for number, raw in enumerate(raw_lines, 1):
            lines = self._lines_of_record(raw, number) if self.is_json else (raw,)
            for line in lines:
                if not rules.skip_blank or line.strip():
                    yield number, line.strip() if rules.strip else line

    def _is_json(self) -> bool:
        """Records without the usual key are read as they stand. A key that was named must exist."""
        field = self.rules.field
        if field == _USUAL_FIELD:
            return has_text_records(self.name, self.rules.encoding, field)
        return bool(field) and holds_json_lines(self.name, self.rules.encoding)

    def _lines_of_record(self, record: str, number: int) -> Sequence[str]:
        if not record.strip():
            return ()
        text = record_text(record, self.rules.field, f"{self.name}, line {number}")
        return [line.rstrip("\r") for line in text.removesuffix("\n").split("\n")]


def open_text(paths: Sequence[str], rules: LineRules) -> TextCorpora[str]:
    return TextCorpora(
        paths, lambda path: [TextFile(x, rules) for x in find_files(path)], single_spaced
    )


@dataclass(frozen=True)
class EncodedText:
    """The ids of each line of a text, its end marker included."""

    lines: Sequences
    tokenizer: Tokenizer
    sources: dict[str, str]
    examples: ExampleIndex

    def select(self, items: Indices, key: object) -> "EncodedText":
        """Copy out some of its lines. The key must tell this choice from any other."""

        def build(folder: Path) -> None:
            with open_writer(folder / "ids") as writer:
                writer.copy(self.lines, items)

        lines = Sequences(cached(["some lines", self.lines.stem.parent.name, key], build) / "ids")
        return EncodedText(lines, self.tokenizer, self.sources, self.examples.select(items))


def encode_text(text: TextCorpora[str], tokenizer: Tokenizer) -> EncodedText:
    """Turn the lines into ids, or recall them from the cache."""

    def build(folder: Path) -> None:
        lines = with_progress(text.examples(), f"Reading {text.label}")
        with open_writer(folder / "ids") as writer:
            for chunk in chunks(lines, characters=len):
                writer.extend(tokenizer.encode(chunk), tokenizer.end_id)

    examples = text.index
    lines = Sequences(cached(["ids", text.origin(), tokenizer.identity], build) / "ids")
    return EncodedText(lines, tokenizer, text.sources, examples)
