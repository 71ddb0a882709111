"""Files of keys and values that are translations of each other, as their paths tell."""

import codecs
import glob
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from seqloom.formats.languages import best_matches, common_names, language_part
from seqloom.formats.messages.message import Finished, Message
from seqloom.formats.text import open_bytes, suffix_of
from seqloom.formats.translatable import open_document
from seqloom.formats.translatable.base import Document
from seqloom.formats.translatable.units import Unit

_SUFFIXES = (".json", ".arb", ".xml")
_CODE = r"([a-z]{2}(?:[-_](?:r?[A-Z]{2}|[A-Z][a-z]{3}))?)"
_IN_PATH = re.compile(
    rf"(?:^|/)values(?:-{_CODE})?/[^/]+$|(?:^|[/._-]){_CODE}\.\w+$|(?:^|/){_CODE}/[^/]+$"
)


class Named(NamedTuple):
    language: str
    """It is empty for Android's `values`, which is in the source language."""
    pattern: str
    """Matches the same file in any language."""


def language_in(path: str) -> Named | None:
    """Find the language of `de.json`, `app_de.arb`, `de/common.json` or `values-de/strings.xml`."""
    whole = Path(path).absolute().as_posix()
    if suffix_of(path) not in _SUFFIXES or not (match := _IN_PATH.search(whole)):
        return None
    code = match[match.lastindex].replace("-r", "-") if match.lastindex else ""
    if code and language_part(code) not in common_names():
        return None
    start, end = match.span(match.lastindex or 0)
    if match.lastindex in (None, 1):
        start, end = whole.rindex("/values") + len("/values"), whole.rindex("/")
    return Named(code, f"{glob.escape(whole[:start])}*{glob.escape(whole[end:])}")


def counterparts(path: str, source: str, target: str | None) -> tuple[str, str] | None:
    """Return the original and the translation of which the file is one, if both are there."""
    if not (own := language_in(path)):
        return None
    found = {x: language_in(x) for x in sorted(glob.glob(own.pattern))}  # noqa: PTH207
    files = {
        named.language: x for x, named in found.items() if named and named.pattern == own.pattern
    }
    codes = list(files)
    original = next((files[codes[x]] for x in best_matches(codes, source)), files.get(""))
    if not original or not Path(path).is_file() or not _has_keys(original):
        return None
    if not Path(original).samefile(path):
        return original, path
    others = [code for code in codes if files[code] != original and code]
    wanted = [others[place] for place in best_matches(others, target)] if target else others
    return (path, files[wanted[0]]) if len(wanted) == 1 else None


def read_keyed(
    original: str, translated: str, encoding: str
) -> Iterator[tuple[int, Finished | None]]:
    """Yield the line of each translation, and it with its source if the original has one."""
    files = open_document(original, encoding), open_document(translated, encoding)
    sources = {unit.message.key: unit for unit in files[0].units()}
    for line, unit in files[1].numbered_units():
        message = unit.message
        stem, _, rest = message.key.rpartition(message.form or "\0")
        source = sources.get(message.key) or sources.get(f"{stem}other{rest}" if stem else "")
        if source and message.text.strip():
            text = _renumbered(message, _marks_of(unit, files[1]), _marks_of(source, files[0]))
            own = replace(source.message, form=message.form, key=message.key)
            yield line, Finished(own, text, written=message.written if own.written else "")
        else:
            yield line, None


def _marks_of(unit: Unit, document: Document) -> dict[str, str]:
    """Map each stand-in to the mark that it stands for."""
    marks = (document.text[before[1] : after[0]] for before, after in pairwise(unit.runs))
    return dict(zip(unit.message.stand_ins, marks, strict=True))


def _renumbered(message: Message, marks: dict[str, str], unused: dict[str, str]) -> str:
    """Give a translation the source's stand-ins. Of a mark that it lacks, only the text stays."""
    text, *runs = message.runs_of(message.text) or [message.text]
    for mark, run in zip(marks.values(), runs, strict=True):
        same = next((stand_in for stand_in, own in unused.items() if own == mark), "")
        unused.pop(same, None)
        text += (same or re.sub(r"<[^<>]*>", "", re.sub(r"\A\\u00..", " ", mark))) + run
    return text


def _has_keys(path: str) -> bool:
    """Tell it from a table in JSON, and from Android's other resources."""
    with open_bytes(path) as stream:
        head = stream.read(1 << 16).replace(b"\0", b"").removeprefix(codecs.BOM_UTF8)
    if suffix_of(path) == ".xml":
        return bool(re.search(rb"<(?:string|plurals)\b", head))
    return head.lstrip(b"\xff\xfe \t\r\n").startswith(b"{") and not re.search(
        rb"\}\s*\n\s*\{", head
    )
