"""The one place that decides what kind a file is: by its name, or else by how it begins."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

import filetype

from seqloom.files import PathLike
from seqloom.formats.text import suffix_of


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
    ANNOTATIONS = "a file of ELAN or Praat"
    KEYS = "a file of keys and values"
    CODE = "source code"


SUFFIXES = {
    Kind.DELIMITED: ".tsv .tab .csv .psv",
    Kind.WORKBOOK: ".xlsx .xlsm",
    Kind.OTHER_SPREADSHEET: ".xls .xlsb .ods .numbers",
    Kind.PARQUET: ".parquet .pq",
    Kind.JSON_LINES: ".jsonl .ndjson",
    Kind.JSON: ".json .json5 .jsonc .arb .xcstrings .ipynb",
    Kind.CONLL: ".conll .conllu .conllup .bio .iob .iob2",
    Kind.PO: ".po .pot",
    Kind.XLIFF: ".xlf .xliff .sdlxliff .mqxliff",
    Kind.TMX: ".tmx",
    Kind.AUDIO: ".wav .flac .mp3 .ogg .oga .opus .aif .aiff .au .caf .sph "
    ".m4a .m4b .mp4 .mov .aac .webm .mka .mkv .avi .wma .wmv .3gp .amr .aifc .w64 .mp2 .ac3 .wv",
    Kind.XML: ".xml .ts .resx .resw .xaml .plist .stringsdict .svg .dita .tbx",
    Kind.HTML: ".html .htm .xhtml",
    Kind.MARKDOWN: ".md .markdown",
    Kind.YAML: ".yaml .yml",
    Kind.DOCUMENT: ".rst .mdx .adoc .tex .rtf .docx .doc .odt .pptx .pdf .epub",
    Kind.SUBTITLES: ".srt .vtt .ass .ssa .sbv .ttml",
    Kind.ANNOTATIONS: ".eaf .textgrid",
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
    is_named_so = kind_of(path) == Kind.DELIMITED  # its cells may run over many lines
    lines = lines[:1] if is_named_so else lines
    enough = _REGULAR_SHARE * len(lines)
    delimiter, width, rows = commonest_width(lines, DELIMITERS)
    # In prose a space follows a comma or a semicolon.
    is_spaced = sum(line.rpartition(delimiter)[2][:1] == " " for line in lines) > len(lines) / 2
    if len(rows) >= enough and (is_named_so or delimiter not in ",;" or not is_spaced):
        return f"a table or a CoNLL file, with {width} columns between {DELIMITERS[delimiter]}"
    _, width, rows = commonest_width(lines, " ")
    are_tags = 2 * sum(x[-1].isupper() or bool(_TAG.fullmatch(x[-1])) for x in rows) > len(rows)
    if width <= 6 and len(rows) >= enough and are_tags and not all(map(str.isupper, lines)):
        return "a CoNLL file, with a word and its tags on each line"
    return ""


def commonest_width(
    lines: Sequence[str], separators: Iterable[str]
) -> tuple[str, int, list[list[str]]]:
    """Find the first separator that gives the most lines one width, above 1, and those rows."""
    best: tuple[str, int, list[list[str]]] = "\t", 0, []
    for separator in separators:
        rows = [split_cells(line, separator) for line in lines]
        for width, count in Counter(len(row) for row in rows if len(row) > 1).most_common(1):
            if count > len(best[2]):
                best = separator, width, [row for row in rows if len(row) == width]
    return best


def split_cells(line: str, separator: str) -> list[str]:
    """Split a row that has a line to itself, and drop the empty cells at its end.

    Between tabs or bars, quotation marks are text unless they are doubled or wrap the last cell.
    """
    if separator == " ":
        return line.split()
    cells = line.split(separator)
    if '"' in line and (separator in ",;" or '"""' in line or re.fullmatch('".+"', cells[-1])):
        with suppress(csv.Error):
            strict = separator not in ",;"
            (cells,) = csv.reader([line.replace("\r", " ")], delimiter=separator, strict=strict)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def is_audio(path: PathLike) -> bool:
    """Tell by its name whether a file is a recording. A compressed one is not taken for any."""
    return _BY_SUFFIX.get(Path(path).suffix.lower()) == Kind.AUDIO


def holds_sound(path: Path) -> bool:
    """Tell by its first bytes whether a file has sound or video, whatever its name."""
    with suppress(OSError):
        return path.is_file() and (filetype.is_audio(path) or filetype.is_video(path))
    return False
