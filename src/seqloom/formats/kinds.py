"""The one place that decides what kind a file is: by its name, or else by how it begins."""

import csv
import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

import filetype

from seqloom.files import PathLike
from seqloom.formats.text import read_lines, suffix_of


class Kind(StrEnum):
    """Each value is what a message calls such a file."""

    OTHER = "plain text"
    DELIMITED = "a table"
    WORKBOOK = "an Excel workbook"
    OTHER_SPREADSHEET = "a spreadsheet"
    PARQUET = "a Parquet table"
    JSON_LINES = "JSON Lines"
    JSON = "JSON"
    CONLL = "a CoNLL file"
    PO = "a PO file"
    XLIFF = "XLIFF"
    TMX = "TMX"
    AUDIO = "a recording"
    XML = "XML"
    HTML = "HTML"
    MARKDOWN = "Markdown"
    YAML = "YAML, or Markdown under YAML"
    DOCUMENT = "a document with markup"
    SUBTITLES = "a file of subtitles"
    KEYS = "a file of keys and values"
    CODE = "source code"


SUFFIXES = {
    Kind.DELIMITED: ".tsv .tab .csv .psv",
    Kind.WORKBOOK: ".xlsx .xlsm",
    Kind.OTHER_SPREADSHEET: ".xls .xlsb .ods .numbers",
    Kind.PARQUET: ".parquet .pq",
    Kind.JSON_LINES: ".jsonl .ndjson",
    Kind.JSON: ".json .json5 .jsonc .arb .xcstrings .ipynb",
    Kind.CONLL: ".conll .conllu .bio .iob .iob2",
    Kind.PO: ".po .pot",
    Kind.XLIFF: ".xlf .xliff .sdlxliff .mqxliff",
    Kind.TMX: ".tmx",
    Kind.AUDIO: ".wav .flac .mp3 .ogg .oga .opus .aif .aiff .au .caf .sph "
    ".m4a .mp4 .aac .webm .mka",
    Kind.XML: ".xml .ts .resx .resw .xaml .plist .stringsdict .svg .dita .tbx",
    Kind.HTML: ".html .htm .xhtml",
    Kind.MARKDOWN: ".md .markdown .mdx",
    Kind.YAML: ".yaml .yml",
    Kind.DOCUMENT: ".rst .adoc .tex .rtf .docx .doc .odt .pptx .pdf .epub",
    Kind.SUBTITLES: ".srt .vtt .ass .ssa .sbv .ttml",
    Kind.KEYS: ".properties .strings .ini .cfg .toml .ftl .rc .mo .qm",
    Kind.CODE: ".py .js .jsx .tsx .vue .php .css",
}
_BY_SUFFIX = {suffix: kind for kind, suffixes in SUFFIXES.items() for suffix in suffixes.split()}

TABLES = (Kind.DELIMITED, Kind.JSON_LINES, Kind.WORKBOOK, Kind.PARQUET)
"""The files in a folder that are taken for tables. A file that is named itself may be any."""
CATALOGUES = (Kind.PO, Kind.XLIFF)
BILINGUAL = (Kind.TMX, *CATALOGUES)

DELIMITERS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}

_BEGINNINGS = {
    Kind.PO: r'(?:#.*\n\s*)*+(?:msgctxt|msgid)\s+"',
    Kind.XLIFF: r"(?:<[?!][^>]*>\s*)*+<xliff\b",
    Kind.HTML: r"(?i:<!doctype html|<html\b)",
    Kind.XML: r"<\?xml|<!DOCTYPE|<(?:resources|TS|tmx|svg)\b|<\w[^<>]*>\n[ \t]+<",
    Kind.JSON: r'(?:\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:|\[\s*"(?:[^"\\\n]|\\.)*"\s*(?:,\s*"|\]\n)',
    Kind.SUBTITLES: r"WEBVTT\b|\[Script Info\]|\d+\n[\d:,.]+ --> ",
    Kind.YAML: r"---\n[\w-]+:|[\w-]+:\n +[\w.-]+:",
    Kind.MARKDOWN: r"(?s:.*?\n)??```\w*\n|#{1,6} \S.*\n\n",
    Kind.KEYS: r"(?:(?:[#;].*|/\*.*\*/|\[[\w. -]+\])?\n)*+"
    r'(?:(?:"[^"\n]+" ?= ?".*";|[\w.-]{2,}=.*)\n+){2}',
}
"""How the formats begin. Each is narrow, since a line of text may begin with a tag or brace."""

_HEAD_LINES = 200
_HEAD_WIDTH = 1000
_COLUMN_NAME = re.compile(r"[\w.()-]+(?: [\w.()-]+)?", re.ASCII)
_REGULAR_SHARE = 0.9
_TAG = re.compile(r"O|[BIESLU]-\S+")


def kind_of(path: PathLike) -> Kind:
    """Go by the file's name alone."""
    return _BY_SUFFIX.get(suffix_of(path), Kind.OTHER)


def kind_of_lines(lines: Sequence[str]) -> Kind:
    """Go by a text's first lines alone."""
    head = [line[:_HEAD_WIDTH] for line in lines[:_HEAD_LINES]]
    text = "\n".join(head).lstrip() + "\n"
    for kind, beginning in _BEGINNINGS.items():
        if re.match(beginning, text):
            return kind
    for delimiter in ",;\t":
        filled = (line.replace("\r", " ") for line in head if line.strip())
        header, *rows = [*csv.reader(filled, delimiter=delimiter)] or [[]]
        are_names = len(header) > 1 and all(map(_COLUMN_NAME.fullmatch, header))
        if are_names and rows and all(len(row) == len(header) for row in rows[:-1] or rows):
            return Kind.DELIMITED
    return Kind.OTHER


def describe_columns(lines: list[str], path: str) -> str:
    """Describe the columns that nearly all the lines have, or say nothing if they have none."""
    enough = _REGULAR_SHARE * len(lines)
    is_named_so = kind_of(path) == Kind.DELIMITED
    for delimiter, name in DELIMITERS.items():
        rows = [next(csv.reader([line.replace("\r", " ")], delimiter=delimiter)) for line in lines]
        if is_named_so and len(rows[0]) > 1:  # however many lines its cells run over
            return f"a table, with {len(rows[0])} columns between {name}"
        width, count = Counter(map(len, rows)).most_common(1)[0]
        # In prose a space or the line's end follows a comma or a semicolon.
        is_spaced = sum(row[-1][:1] in ("", " ") for row in rows) > len(rows) / 2
        is_punctuation = delimiter in ",;" and is_spaced
        if width > 1 and count >= enough and not is_punctuation:
            return f"a table or a CoNLL file, with {width} columns between {name}"
    rows = [line.split() for line in lines]
    width, count = Counter(map(len, rows)).most_common(1)[0]
    last_words = [row[-1] for row in rows]
    are_tags = (
        sum(word.isupper() or bool(_TAG.fullmatch(word)) for word in last_words) > len(rows) / 2
    )
    if 2 <= width <= 6 and count >= enough and are_tags and not all(map(str.isupper, lines)):
        return "a CoNLL file, with a word and its tags on each line"
    return ""


def holds_json_lines(path: str, encoding: str) -> bool:
    """Tell by the file's suffix, or else by whether its first line is a JSON object."""
    if kind_of(path) in (Kind.JSON_LINES, Kind.JSON):
        return True
    first = next(filter(str.strip, read_lines(path, encoding)), "").strip()
    try:
        return first.startswith("{") and bool(json.loads(first))
    except (ValueError, RecursionError):
        return False


def is_audio(path: PathLike) -> bool:
    """Tell by its name whether a file is a recording. A compressed one is not taken for any."""
    return _BY_SUFFIX.get(Path(path).suffix.lower()) == Kind.AUDIO


def holds_sound(path: Path) -> bool:
    """Tell by its first bytes whether a file has sound or video, whatever its name."""
    with suppress(OSError):
        return path.is_file() and (filetype.is_audio(path) or filetype.is_video(path))
    return False
