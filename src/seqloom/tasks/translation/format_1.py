"""The pairs of a table as a run of format 1 read them, so that it goes on with the same ones."""

from collections.abc import Iterator

from seqloom.data.tables.format_1 import read_format_1_table
from seqloom.tasks.translation.settings import PairDataSettings

_LANGUAGES = {"english", "german", "french", "spanish", "italian", "dutch", "russian", "chinese"}
_CODES = {"en", "de", "fr", "es", "it", "nl", "pt", "ru", "zh", "ja"}
_SOURCE_NAMES = {"source", "src", "input", "original", "source text", "source_text"}
_TARGET_NAMES = {"target", "tgt", "output", "translation", "target text", "target_text"}


def read_format_1_pairs(path: str, data: PairDataSettings) -> Iterator[tuple[int, tuple[str, str]]]:
    sources = _SOURCE_NAMES | _LANGUAGES | ({data.source.lower()} if data.source else _CODES)
    targets = _TARGET_NAMES | _LANGUAGES | ({data.target.lower()} if data.target else _CODES)
    for number, source, target in read_format_1_table(path, data.encoding, sources, targets):
        yield number, (source, target)
