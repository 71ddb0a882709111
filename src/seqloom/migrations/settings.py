"""Writing out the settings that an older run or model was made with."""

import tomllib
from contextlib import suppress
from itertools import islice, permutations
from pathlib import Path

from seqloom.errors import InputError
from seqloom.files import FORMAT, checked_version
from seqloom.formats.json_records import holds_json, read_texts
from seqloom.formats.tables import read_table
from seqloom.formats.tables.header import TwoReadings
from seqloom.formats.tables.pairs import PairColumns
from seqloom.formats.tables.texts import label_columns
from seqloom.formats.text import read_lines
from seqloom.runs.folder import RunFolder
from seqloom.settings.resolve import resolve
from seqloom.settings.schema import Flat, flatten
from seqloom.settings.toml import read_toml
from seqloom.tasks import FIT, find_builder

_LANGUAGES = {"english", "german", "french", "spanish", "italian", "dutch", "russian", "chinese"}
_CODES = {"en", "de", "fr", "es", "it", "nl", "pt", "ru", "zh", "ja"}
_SOURCE_NAMES = {"source", "src", "input", "original", "source text", "source_text"}
_TARGET_NAMES = {"target", "tgt", "output", "translation", "target text", "target_text"}
_HEADER_ROWS = 6


def version_of(run: RunFolder) -> int:
    """Return the format of the release that began the run."""
    return checked_version(run.described_data()["train"].get("format", 1), run.data)


def without_retired(recipe: Flat) -> Flat:
    """Drop the keys that are gone, but which every `config.toml` of format 2 has."""
    retired = {"train.evaluate_train"}
    if recipe.get("task") in ("bert", "classify", "tag"):
        retired.add("train.divisor")
    return {key: value for key, value in recipe.items() if key not in retired}


def model_settings(stored: Flat, version: int) -> Flat:
    """Give each key that the stored settings lack the default that it had then."""
    if version == FORMAT:
        return stored
    stored = without_retired(stored)
    if (task := stored.get("task")) == FIT:
        return stored
    schema = find_builder(task).settings_class
    tables = tomllib.loads(Path(__file__).with_name("defaults.toml").read_text(encoding="ascii"))
    defaults = flatten(tables["all"]) | flatten(tables.get(str(task).strip().lower(), {}))
    return resolve(schema, schema.without_local(stored), implied=defaults).flat() | stored


def run_settings(run: RunFolder) -> Flat:
    """Read a run's `config.toml`. Add what makes today's readers read as its release did."""
    version = version_of(run)
    settings = model_settings(read_toml(run.config), version)
    if version > 2 or settings.get("task") == FIT:
        return settings
    with suppress(InputError, OSError):  # the data need not be there
        path, encoding = settings.get("data.train"), settings["data.encoding"]
        if not isinstance(path, str) or not Path(path).is_file():
            return settings
        if version == 2:
            return settings | _reading_of_format_2(path, settings)
        if settings["task"] in ("word-lm", "char-lm") and holds_json(path, encoding):
            return settings | {"data.field": ""}
        if settings["task"] in ("transformer", "gnmt"):
            return settings | _columns_of_format_1(path, settings)
    return settings


def _reading_of_format_2(path: str, settings: Flat) -> Flat:
    """It read JSON without the usual key as text, and of a table's two readings took the first."""
    task, encoding = settings["task"], settings["data.encoding"]
    if task.endswith("-lm") and settings["data.field"] == "text" and holds_json(path, encoding):
        with suppress(InputError):
            next(read_texts(path, encoding, "text"), None)
            return {}
        return {"data.field": ""}
    if task in ("classify", "transformer", "gnmt") and not settings.get("data.columns"):
        languages = settings.get("data.source"), settings.get("data.target")
        columns = label_columns(None) if task == "classify" else PairColumns(*languages)
        try:
            next(read_table(path, encoding, columns), None)
        except TwoReadings as readings:
            return {"data.columns": readings.columns}
    return {}


def _columns_of_format_1(path: str, settings: Flat) -> Flat:
    """Of a header's languages it took the first for the source, whichever that was."""
    source, target = settings.get("data.source"), settings.get("data.target")
    sources = _SOURCE_NAMES | _LANGUAGES | ({source.lower()} if source else _CODES)
    targets = _TARGET_NAMES | _LANGUAGES | ({target.lower()} if target else _CODES)
    encoding = settings["data.encoding"]
    for line in islice(filter(str.strip, read_lines(path, encoding)), _HEADER_ROWS):
        names = [cell.strip().strip('"') for cell in line.split("\t")]
        for first, second in permutations(names[:100], 2):
            if first.lower() in sources and second.lower() in targets:
                today = PairColumns(source, target)
                with suppress(InputError):
                    next(read_table(path, encoding, today), None)
                is_alike = list(today.found_names) == [first, second]
                return {} if is_alike else {"data.columns": [first, second]}
    return {}
