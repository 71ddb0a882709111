"""Translating a file: filling in a catalogue or a table, or writing a document anew."""

import os
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Protocol

from seqloom.errors import InputError, log, saying_things_once
from seqloom.files import PathLike
from seqloom.formats.catalogues import open_catalogue
from seqloom.formats.catalogues.base import Catalogue
from seqloom.formats.kinds import CATALOGUES, TABLES, Kind, kind_of
from seqloom.formats.languages import english_name, is_language
from seqloom.formats.messages.filler import Filler
from seqloom.formats.messages.message import Filling, Finished, Message
from seqloom.formats.outputs import Inputs, is_stream, writing
from seqloom.formats.tables import Columns, read_every_row
from seqloom.formats.tables.header import Chosen, Layout, Row
from seqloom.formats.tables.pairs import PairColumns
from seqloom.formats.tables.writers import fill_table
from seqloom.formats.text import COMPRESSIONS, read_lines, suffix_of
from seqloom.formats.translatable import are_alike, is_document, open_document
from seqloom.formats.translatable.base import warn_of_failures
from seqloom.formats.translatable.counterparts import language_in


class Translating(Protocol):
    """What a file needs of a model."""

    encoding: str
    columns: Chosen

    def languages(self, path: str, source: str, target: str) -> tuple[str, str]:
        """Settle the languages for a file that states those, or refuse it."""

    def filler(
        self, target: str, finished: Iterable[Finished], labels: Iterable[str] | None = None
    ) -> Filler:
        """`finished` is the file's own memory. A catalogue gives its sources as `labels`."""


def can_fill(path: PathLike) -> bool:
    return kind_of(path) in (*CATALOGUES, *TABLES) or is_document(path)


def fill_file(
    path: PathLike,
    output: PathLike,
    model: Translating,
    inputs: Inputs = (),
    overwrite: bool = False,
) -> list[Filling]:
    """Write the file with its translations, and return those."""
    path = os.fspath(path)
    inputs = [x for x in inputs if x and not _are_same(x, path)]
    if kind_of(path) in CATALOGUES:
        return _fill_catalogue(path, output, model, inputs, overwrite)
    if kind_of(path) in TABLES or _holds_records(path, model.encoding):
        return _fill_table(path, output, model, inputs, overwrite)
    if not is_document(path):
        raise InputError(
            f"cannot fill in {path}: give a catalogue (.po, .xlf), a table, or a document (.md, "
            ".html, .srt, .vtt, .json, .arb, or Android's .xml)"
        )
    if kind_of(output) != Kind.OTHER and not are_alike(path, output):
        raise InputError(f"{output} must be of the same format as {path}; change its suffix")
    document = open_document(path, model.encoding)
    with writing(output, [path, *inputs], overwrite=overwrite) as stream:
        stated = (language_in(os.fspath(name)) for name in (path, output))
        _, target = model.languages(path, *(named.language if named else "" for named in stated))
        content, fillings = document.filled(model.filler(target, ()))
        stream.write(_packed(content, output))
    return fillings


def _fill_catalogue(
    path: str, output: PathLike, model: Translating, inputs: Inputs, overwrite: bool
) -> list[Filling]:
    """Unless it is to be overwritten, the translations that the output already has are kept."""
    catalogue = open_catalogue(path)
    if kind_of(output) in CATALOGUES and kind_of(output) != kind_of(path):
        raise InputError(f"{output} must be of the same format as {path}; change its suffix")
    is_in_place = _are_same(output, path)
    original = Path(output).read_bytes() if is_in_place else None
    inputs = inputs if is_in_place else [path, *inputs]
    with writing(output, inputs, overwrite=overwrite, adds_to=original) as stream:
        catalogue.name_language_after(output)
        earlier = None
        if not is_stream(output) and Path(output).is_file() and not is_in_place and not overwrite:
            earlier = _earlier_work(catalogue, str(output))
            catalogue = catalogue.merged_with(earlier) if earlier else catalogue
        _, target = model.languages(
            catalogue.path, catalogue.source_language, catalogue.target_language
        )
        finished = [*catalogue.finished(), *(earlier.finished() if earlier else ())]
        content, fillings = catalogue.filled(model.filler(target, finished, catalogue.sources()))
        is_unchanged = original is not None and content == catalogue.content
        stream.write(original if original and is_unchanged else _packed(content, output))
    return fillings


def _earlier_work(catalogue: Catalogue, output: str) -> Catalogue | None:
    try:
        earlier = type(catalogue)(output)
    except InputError as error:
        log.warning("no translation can be taken over from the output: %s", error)
        return None
    log.info("%s: its translations are kept; --overwrite would replace them", output)
    return earlier


def _fill_table(
    path: str, output: PathLike, model: Translating, inputs: Inputs, overwrite: bool
) -> list[Filling]:
    source, target = model.languages(path, "", "")
    layout, column, rows = _read_columns(path, model, source, target)
    wanted = [row for row in rows if row.cells[0].strip() and not row.cells[1].strip()]
    fillings: list[Filling] = []

    def cells() -> Iterable[tuple[int, dict[str, str]]]:  # only once the output has been accepted
        finished = (Finished(Message(row.cells[0]), row.cells[1]) for row in rows)
        messages = [Message(row.cells[0], keeps_lines=True) for row in wanted]
        fillings.extend(model.filler(target, finished).fill(messages))
        yield from ((row.line, {column: x.text}) for row, x in zip(wanted, fillings, strict=True))

    fill_table(layout, output, {column: str}, cells(), inputs, overwrite)
    warn_of_failures(path, zip((row.line for row in wanted), fillings, strict=False))
    return fillings


def _read_columns(
    path: str, model: Translating, source: str, target: str
) -> tuple[Layout, str, list[Row]]:
    """Return the name of the target's column too. One that the header lacks is to be added."""
    layout, columns = Layout(), PairColumns(source or None, target or None)
    try:
        rows = list(read_every_row(path, model.encoding, columns, model.columns, layout))
    except InputError as error:
        layout = Layout()
        alone = Columns({"source": [source, english_name(source).lower(), "source", "text"]})
        try:
            with saying_things_once(silent=True):
                rows = list(read_every_row(path, model.encoding, alone, None, layout))
        except InputError:
            raise error from None
        if not target or not alone.found_names or any(is_language(x, target) for x in layout.names):
            raise
        return layout, target, [Row(row.line, [row.cells[0], ""]) for row in rows]
    if not columns.found_names or columns.found_names[1] not in layout.names:
        raise InputError(f"{path} needs a header that names {columns}, if it is to be filled in")
    return layout, columns.found_names[1], rows


def _holds_records(path: str, encoding: str) -> bool:
    """A table in JSON is a list of objects, and messages are one object."""
    if suffix_of(path) != ".json":
        return False
    head = "".join(line.strip() for line in islice(read_lines(path, encoding, cut=True), 20))
    return head.replace(" ", "").startswith("[{")


def _are_same(place: PathLike, path: str) -> bool:
    return Path(place).is_file() and Path(place).samefile(path) and not is_stream(place)


def _packed(content: bytes, output: PathLike) -> bytes:
    compression = COMPRESSIONS.get(Path(output).suffix.lower())
    return compression.compress(content) if compression else content
