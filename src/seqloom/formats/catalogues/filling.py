"""Filling in a catalogue, which only ever adds to what people have written."""

from collections.abc import Callable
from pathlib import Path

from seqloom.errors import InputError, log
from seqloom.files import PathLike
from seqloom.formats.catalogues import open_catalogue
from seqloom.formats.catalogues.base import Catalogue, Translate
from seqloom.formats.kinds import CATALOGUES, kind_of
from seqloom.formats.outputs import Inputs, is_stream, writing
from seqloom.formats.text import COMPRESSIONS

Prepare = Callable[[Catalogue], tuple[str | None, Translate]]
"""Settles the language that a catalogue is to be translated into, and how; or refuses it."""


def fill_file(
    path: PathLike, output: PathLike, prepare: Prepare, inputs: Inputs = (), overwrite: bool = False
) -> int:
    """Write the catalogue with its missing translations, and return how many entries were filled.

    Unless it is to be overwritten, the translations that the output already has are kept.
    """
    catalogue = open_catalogue(path)
    if kind_of(output) in CATALOGUES and kind_of(output) != kind_of(path):
        raise InputError(f"{output} must be of the same format as {path}; change its suffix")
    is_there = not is_stream(output) and Path(output).is_file()
    is_in_place = is_there and Path(output).samefile(path)
    original = Path(output).read_bytes() if is_in_place else None
    inputs = inputs if is_in_place else [path, *inputs]
    with writing(output, inputs, overwrite=overwrite, adds_to=original) as stream:
        catalogue.name_language_after(output)
        if is_there and not is_in_place and not overwrite:
            catalogue = _with_earlier_work(catalogue, str(output))
        language, translate = prepare(catalogue)
        content, count = catalogue.filled(translate, language)
        if original is not None and content == catalogue.content:
            content = original
        elif compression := COMPRESSIONS.get(Path(output).suffix.lower()):
            content = compression.compress(content)
        stream.write(content)
    return count


def _with_earlier_work(catalogue: Catalogue, output: str) -> Catalogue:
    try:
        earlier = type(catalogue)(output)
    except InputError as error:
        log.warning("no translation can be taken over from the output: %s", error)
        return catalogue
    log.info("%s: its translations are kept; --overwrite would replace them", output)
    return catalogue.merged_with(earlier)
