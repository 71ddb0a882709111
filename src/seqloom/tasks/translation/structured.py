"""Telling a file that has a structure from plain lines, so that no key or code is translated."""

import csv
import re
from collections.abc import Sequence

from seqloom.data.tables import TABLE_SUFFIXES
from seqloom.data.text import suffix_of
from seqloom.errors import InputError
from seqloom.files import PathLike

_TABLE = "a table"
_SUFFIXES = {
    _TABLE: (*TABLE_SUFFIXES, ".xls", ".xlsb", ".ods", ".numbers"),
    "JSON": (".json", ".jsonl", ".ndjson", ".json5", ".jsonc", ".arb", ".xcstrings", ".ipynb"),
    "XML": (".xml", ".resx", ".resw", ".xaml", ".plist", ".stringsdict", ".svg", ".dita", ".tbx"),
    "TMX": (".tmx",),
    "Qt's TS": (".ts",),
    "HTML": (".html", ".htm", ".xhtml"),
    "Markdown": (".md", ".markdown", ".mdx"),
    "a document with markup": (".rst", ".adoc", ".tex", ".rtf"),
    "an office document": (".docx", ".doc", ".odt", ".pptx", ".pdf", ".epub"),
    "a file of subtitles": (".srt", ".vtt", ".ass", ".ssa", ".sbv", ".ttml"),
    "YAML": (".yaml", ".yml"),
    "a file of keys and values": (".properties", ".strings", ".ini", ".toml", ".ftl", ".rc"),
    "a compiled catalogue": (".mo", ".qm"),
    "source code": (".py", ".js", ".jsx", ".tsx", ".vue", ".php", ".css"),
}
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes}

_BEGINNINGS = {
    "a PO file": r'(?:#.*\n\s*)*+(?:msgctxt|msgid)\s+"',
    "XLIFF": r"(?:<[?!][^>]*>\s*)*+<xliff\b",
    "HTML": r"(?i:<!doctype html|<html\b)",
    "XML": r"<\?xml|<!DOCTYPE|<(?:resources|TS|tmx|svg)\b|<\w[^<>]*>\n[ \t]+<",
    "JSON": r'(?:\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:|\[\s*"(?:[^"\\\n]|\\.)*"\s*(?:,\s*"|\]\n)',
    "a file of subtitles": r"WEBVTT\b|\[Script Info\]|\d+\n[\d:,.]+ --> ",
    "YAML, or Markdown under YAML": r"---\n[\w-]+:|[\w-]+:\n +[\w.-]+:",
    "Markdown": r"(?s:.*?\n)??```\w*\n|#{1,6} \S.*\n\n",
    "a file of keys and values": (
        r'(?:(?:[#;].*|/\*.*\*/|\[[\w. -]+\])?\n)*+(?:(?:"[^"\n]+" ?= ?".*";|[\w.-]{2,}=.*)\n+){2}'
    ),
}
"""How the formats begin. Each is narrow, since a line of text may begin with a tag or brace."""

_HEAD_LINES = 200
_HEAD_WIDTH = 1000
_COLUMN_NAME = re.compile(r"[\w.()-]+(?: [\w.()-]+)?", re.ASCII)


def refuse_by_name(path: PathLike) -> None:
    """Refuse a file whose suffix is that of a format."""
    if kind := _FORMATS.get(suffix_of(path)):
        raise InputError(f"{_refusal(path, kind)}. If it is plain text, give it on standard input")


def refuse_by_content(lines: Sequence[str], name: PathLike) -> None:
    """Refuse an input whose first lines are those of a format."""
    head = [line[:_HEAD_WIDTH] for line in lines[:_HEAD_LINES]]
    text = "\n".join(head).lstrip() + "\n"
    for kind, beginning in _BEGINNINGS.items():
        if re.match(beginning, text):
            raise _refusal(name, kind)
    if _is_table([line.replace("\r", " ") for line in head if line.strip()]):
        raise _refusal(name, _TABLE)


def _is_table(lines: Sequence[str]) -> bool:
    """Tell whether the lines are names of columns, and rows of as many cells."""
    for delimiter in ",;\t":
        header, *rows = [*csv.reader(lines, delimiter=delimiter)] or [[]]
        are_names = len(header) > 1 and all(map(_COLUMN_NAME.fullmatch, header))
        if are_names and rows and all(len(row) == len(header) for row in rows[:-1] or rows):
            return True
    return False


def _refusal(name: PathLike, kind: str) -> InputError:
    if kind in ("a PO file", "XLIFF"):
        suffix = ".xlf" if kind == "XLIFF" else ".po"
        return InputError(
            f"{name} is {kind}; to fill it in, give --input a file whose name ends in {suffix}"
        )
    return InputError(
        f"{name} is {kind}, which translate cannot read: as lines, its structure would be "
        "translated too. Give it the text alone, a line each, or convert the file to PO or XLIFF"
    )
