"""The lines that a language model is to predict, and their ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloom.data.cache import cached
from seqloom.data.corpora import ExampleIndex, FilePart, TextCorpora
from seqloom.data.layout import Indices, Ints, Lengths
from seqloom.data.sequences import Sequences, chunks, count_ids, open_writer, with_progress
from seqloom.data.tokenizers import Tokenizer
from seqloom.formats.folders import find_files
from seqloom.formats.json_records import holds_json, read_texts
from seqloom.formats.text import read_lines, single_spaced
from seqloom.tasks.language.settings import LanguageDataSettings


class TextFile(FilePart[str]):
    """A file of plain text, or of JSON records whose text is read."""

    def __init__(
        self, path: str, data: LanguageDataSettings, strip: bool, skip_blank: bool
    ) -> None:
        self.is_json = bool(data.field) and holds_json(path, data.encoding)
        field = data.field if self.is_json else None
        super().__init__(path, _read_text, data.encoding, field, strip, skip_blank)


def _read_text(
    path: str, encoding: str, field: str | None, strip: bool, skip_blank: bool
) -> Iterator[tuple[int, str]]:
    """Read the lines of plain text or, given a `field`, those in that key of each record."""
    lines = (
        _lines_of_records(path, encoding, field)
        if field
        else enumerate(read_lines(path, encoding), 1)
    )
    for number, line in lines:
        if not skip_blank or line.strip():
            yield number, line.strip() if strip else line


def _lines_of_records(path: str, encoding: str, field: str) -> Iterator[tuple[int, str]]:
    for number, text in read_texts(path, encoding, field):
        yield from ((number, line.rstrip("\r")) for line in text.removesuffix("\n").split("\n"))


def open_text(
    paths: Sequence[str], data: LanguageDataSettings, strip: bool = False, skip_blank: bool = False
) -> TextCorpora[str]:
    def find_parts(path: str) -> list[TextFile]:
        return [TextFile(file, data, strip, skip_blank) for file in find_files(path)]

    return TextCorpora(paths, find_parts, single_spaced)


@dataclass(frozen=True)
class EncodedText:
    """The ids of each line of a text, its end marker included."""

    lines: Sequences
    sizes: Lengths
    """The UTF-8 bytes of each line, with one for its end."""
    tokenizer: Tokenizer
    corpora: TextCorpora[str]
    examples: ExampleIndex

    @cached_property
    def bytes_per_token(self) -> float:
        return int(self.sizes.sum()) / len(self.lines.values)

    def select(self, items: Indices) -> "EncodedText":
        """Copy out some of the lines of the whole text."""

        def build(folder: Path) -> None:
            with open_writer(folder / "ids") as writer:
                writer.copy(self.lines, items)

        key = ["some lines", self.lines.stem.parent.name, self.corpora.origin(items)]
        lines = Sequences(cached(key, build) / "ids")
        examples = self.examples.select(items)
        return replace(self, lines=lines, sizes=self.sizes[items], examples=examples)

    def first_lines_of_documents(self) -> Indices:
        return np.flatnonzero(
            np.append(True, _ends_document(self.corpora, self.examples.items)[:-1])
        )


def _ends_document(corpora: TextCorpora[str], items: Indices) -> NDArray[np.bool_]:
    """A document is a file or a JSON record. One also ends where lines were left out."""
    files: list[Any] = corpora.parts
    parts = corpora.parts_of(items)
    is_json = np.array([file.is_json for file in files])[parts]
    records = np.where(is_json, corpora.lines_of(items), 0)
    goes_on = (np.diff(items) == 1) & (np.diff(parts) == 0) & (np.diff(records) == 0)
    return np.append(~goes_on, True)


def unigram_loss(train: EncodedText, valid: EncodedText) -> float:
    """Return the loss of a text under the frequencies of the tokens in another."""
    return loss_by_counts(*(count_ids(x.lines.values, len(x.tokenizer)) for x in (train, valid)))


def loss_by_counts(seen: Ints, wanted: Ints) -> float:
    smoothed = seen + 0.5
    return float(wanted @ np.log(smoothed.sum() / smoothed) / wanted.sum())


def size_in_bytes(line: str) -> int:
    """Count what `bits_per_byte` divides by: the line's UTF-8 bytes, and one for its end."""
    return len(line.encode(errors="replace")) + 1


def encode_text(text: TextCorpora[str], tokenizer: Tokenizer) -> EncodedText:
    """Turn the lines into ids, or recall them from the cache."""

    def build(folder: Path) -> None:
        lines = with_progress(text.examples(), f"Reading {text.label}")
        with open_writer(folder / "ids") as ids, open_writer(folder / "sizes") as sizes:
            ends = _ends_document(text, examples.items)
            for chunk in chunks(lines, characters=len):
                ids.extend(tokenizer.encode_documents(chunk, ends[: len(chunk)].tolist()))
                ends = ends[len(chunk) :]
                sizes.extend([list(map(size_in_bytes, chunk))])

    examples = text.index
    folder = cached(["ids and sizes", text.origin(), tokenizer.identity], build)
    sizes = Sequences(folder / "sizes").values
    return EncodedText(Sequences(folder / "ids"), sizes, tokenizer, text, examples)
