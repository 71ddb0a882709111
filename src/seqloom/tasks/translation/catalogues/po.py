"""gettext's PO files. polib reads them; they are written line by line, since it rewraps them."""

import gettext
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import polib
from babel import UnknownLocaleError
from babel.messages.plurals import get_plural

from seqloom.data.text import normalise_text
from seqloom.errors import InputError
from seqloom.files import PathLike
from seqloom.tasks.translation.catalogues.base import (
    Catalogue,
    Translate,
    Unit,
    Variant,
    translate_in_layout,
)

_ESCAPE = re.compile(r"((?:\\[0-7]{1,3}|\\x[0-9a-fA-F]{1,2})+)|\\(.)")
_OTHER_ESCAPES = {"a": "\a", "'": "'", "?": "?"}
_OTHER_LINE_ENDS = re.compile("[\v\f\x1c-\x1e\x85\u2028\u2029]")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_UNSPACED_COMMENT = re.compile(r"^\s*#(?!~)[,.:|]?+(?=\S)")
_UNCLOSED = re.compile(r'\s*(?:msg\w+(?:\[\d+\])?\s*)?"(?:[^"\\]|\\.)*+(?!")')
_KEYWORD = re.compile(r"\s*(msgctxt|msgid_plural|msgid|msgstr\[|msgstr)")
_FOLLOWERS = {
    "msgctxt": ("msgid",),
    "msgid": ("msgstr", "msgid_plural"),
    "msgid_plural": ("msgstr[",),
    "msgstr": ("msgid", "msgctxt", ""),
    "msgstr[": ("msgid", "msgctxt", "msgstr[", ""),
}
"""The keywords that may come after each. The empty one is a comment, or the file's end."""
_HEADER_FIELD = re.compile(r'\s*".*\\n"')
_PLURAL_COUNT = re.compile(r"nplurals\s*=\s*([1-9])\b")
_PLURAL_RULE = re.compile(r"\bplural\s*=\s*([^;]+)")
_UNSET_PLURALS = "nplurals=INTEGER; plural=EXPRESSION;"
_USUAL_PLURALS = "nplurals=2; plural=(n != 1);"
_COUNTS = range(200)


class POFile(Catalogue):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._lines = _LINE.findall(self._decode(polib.detect_encoding(self.content[:10_000])))
        for number, line in enumerate(self._lines, 1):
            if _UNCLOSED.match(line):  # polib would drop the last character, and say nothing
                raise InputError(f"{path}, line {number}: a string has no closing quote")
        # The added line keeps polib from dropping the last entry, or taking the text for a path.
        text = "".join(map(self._for_polib, self._lines)) + '\n#~ msgid "."\n#~ msgstr ""\n'
        try:
            entries = polib.pofile(text, encoding="utf-8")
        except (OSError, ValueError) as error:
            line = re.search(r"\(line (\d+)\)", str(error))
            number = min(int(line[1]), len(self._lines)) if line else 1
            raise InputError(f"{path}, line {number}: this is not valid in a PO file") from error
        self._header = {name.strip().lower(): value for name, value in entries.metadata.items()}
        self._entries = [entry for entry in entries if entry.msgid and not entry.obsolete]
        self.target_language = self._header.get("language") or _language_of_folder(path)

    def units(self) -> Iterator[Unit]:
        source_language = self._header.get("x-source-language", "")
        for entry in self._entries:
            if "fuzzy" in entry.flags:
                continue
            forms = _forms_of(entry)
            by_source = dict(zip(self._sources_of(entry, len(forms)), forms, strict=True))
            for source, target in by_source.items():
                if target.strip():
                    original = Variant(source_language, normalise_text(source))
                    translated = Variant(self.target_language, normalise_text(target))
                    yield Unit(self._start_of(entry) + 1, (original, translated))

    def fill(self, output: PathLike, translate: Translate, language: str | None) -> int:
        self._check_order()
        lines = list(self._lines)
        lacks_plurals = "plural-forms" not in self._header
        self._complete_template(lines, language)
        missing = []
        for entry in self._entries:
            forms = _forms_of(entry)
            if not all(forms):
                count = self._plural_count if entry.msgid_plural else 1
                forms += [""] * (count - len(forms))
                missing.append((entry, forms if any(forms[count:]) else forms[:count]))
        sources = [
            source
            for entry, forms in missing
            for source, form in zip(self._sources_of(entry, len(forms)), forms, strict=True)
            if not form
        ]
        translations = iter(translate_in_layout(sources, translate, [True] * len(sources)))
        for entry, forms in missing:
            self._rewrite(lines, entry, [form or next(translations) for form in forms])
        if lacks_plurals and any(entry.msgid_plural for entry, _ in missing):
            self._declare_plurals(lines)
        self._save(output, "".join(lines))
        return len(missing)

    def _for_polib(self, line: str) -> str:
        """Rewrite what gettext takes and polib does not: some escapes, comments and separators."""

        def resolved(escape: re.Match[str]) -> str:
            if not escape[1]:
                return _OTHER_ESCAPES.get(escape[2], escape[0])
            codes = escape[1].split("\\")[1:]
            content = bytes(int(x[1:], 16) if x[0] == "x" else int(x, 8) & 255 for x in codes)
            return polib.escape(content.decode(self._encoding.codec_info.name, "replace"))

        line = _UNSPACED_COMMENT.sub(r"\g<0> ", line)
        return _OTHER_LINE_ENDS.sub(" ", _ESCAPE.sub(resolved, line))

    def _check_order(self) -> None:
        """polib takes an entry that lacks a part, whose translation would land in the next one."""
        last, last_number = "msgstr", 0
        for number, line in enumerate([*self._lines, "#"], 1):
            found = _KEYWORD.match(line)
            if not found and not line.lstrip().startswith("#"):
                continue
            keyword = found[1] if found else ""
            if keyword not in _FOLLOWERS[last]:
                problem = f"line {last_number}: this {last} has no {_FOLLOWERS[last][0]} after it"
                if last.startswith("msgstr"):
                    problem = f"line {number}: this {keyword} has no msgid of its own"
                raise InputError(f"{self.path}, {problem.replace('[', '[N]')}")
            last, last_number = keyword or "msgstr", number

    def _complete_template(self, lines: list[str], language: str | None) -> None:
        """Fill in the two blanks of a template's header without which no translation compiles."""
        plurals = _USUAL_PLURALS
        with suppress(ValueError, UnknownLocaleError):
            plurals = get_plural(
                (self.target_language or language or "en").replace("-", "_")
            ).plural_forms
        if self._header.get("plural-forms", _UNSET_PLURALS) == _UNSET_PLURALS:
            self._header["plural-forms"] = plurals
        for number in range(self._start_of(self._entries[0]) if self._entries else 0):
            line = lines[number].replace("charset=CHARSET", "charset=UTF-8")
            lines[number] = line.replace(_UNSET_PLURALS, plurals)

    def _declare_plurals(self, lines: list[str]) -> None:
        """Add the rule that the forms were written by to the header, if there is a header."""
        for number in reversed(range(self._start_of(self._entries[0]))):
            if _HEADER_FIELD.match(lines[number]):
                newline = re.sub(r"[^\r\n]", "", lines[number])
                lines[number] += f'"Plural-Forms: {self._header["plural-forms"]}\\n"{newline}'
                return

    @property
    def _plural_count(self) -> int:
        declared = _PLURAL_COUNT.search(self._header["plural-forms"])
        return int(declared[1]) if declared else max(self._form_by_count) + 1

    @cached_property
    def _form_by_count(self) -> list[int]:
        """The plural form that each of the first few numbers takes."""
        declared = self._header.get("plural-forms", _UNSET_PLURALS)
        rule = _PLURAL_RULE.search(_USUAL_PLURALS if declared == _UNSET_PLURALS else declared)
        try:
            return list(map(gettext.c2py(rule[1] if rule else ""), _COUNTS))
        except (ValueError, ArithmeticError) as error:
            raise InputError(f"{self.path}: its Plural-Forms cannot be read: {error}") from error

    def _sources_of(self, entry: Any, count: int) -> list[str]:
        """Say which text each of an entry's forms translates."""
        if not entry.msgid_plural:
            return [entry.msgid]
        forms = self._form_by_count
        # A form that also serves 21, or every number, must be able to show the number.
        is_alike = all(entry.msgid.count(x) == entry.msgid_plural.count(x) for x in "%{")
        has_singular = count > 1 and (is_alike or forms[1] not in forms[2:])
        return [
            entry.msgid if has_singular and form == forms[1] else entry.msgid_plural
            for form in range(count)
        ]

    def _start_of(self, entry: Any) -> int:
        """Find the index of an entry's first line that is no comment."""
        start = max(entry.linenum - 1, 0)
        while not self._lines[start].lstrip().startswith("msg"):
            start += 1
        return start

    def _rewrite(self, lines: list[str], entry: Any, forms: Sequence[str]) -> None:
        """Put in an entry's translations and its flag. The lines keep their indices."""
        start = self._start_of(entry)
        newline = re.sub(r"[^\r\n]", "", self._lines[start])
        first = next(i for i in range(start, len(lines)) if lines[i].lstrip().startswith("msgstr"))
        end = first
        for number in range(first, len(lines)):
            if lines[number].lstrip().startswith(("msgstr", '"')):
                end = number + 1
            elif lines[number].strip():
                break
        keywords = [f"msgstr[{i}]" for i in range(len(forms))] if entry.msgid_plural else ["msgstr"]
        written = "".join(
            f'{keyword} "{_escaped(form)}"{newline}'
            for keyword, form in zip(keywords, forms, strict=True)
        )
        lines[first:end] = [written, *[""] * (end - first - 1)]

        if "fuzzy" in entry.flags:
            return
        comments = range(max(entry.linenum - 1, 0), start)
        if flags := [i for i in comments if lines[i].lstrip().startswith("#,")]:
            lines[flags[-1]] = lines[flags[-1]].replace("#,", "#, fuzzy,", 1)
        else:
            place = next((i for i in comments if lines[i].lstrip().startswith("#|")), start)
            lines[place] = f"#, fuzzy{newline}{lines[place]}"


def _language_of_folder(path: str) -> str:
    """Django leaves the header's language blank, and gettext itself goes by the folder."""
    folder = Path(path).absolute().parent
    return folder.parent.name if folder.name == "LC_MESSAGES" else ""


def _forms_of(entry: Any) -> list[str]:
    if not entry.msgid_plural:
        return [entry.msgstr]
    return [entry.msgstr_plural.get(i, "") for i in range(max(entry.msgstr_plural, default=0) + 1)]


def _escaped(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", lambda sign: f"\\{ord(sign[0]):03o}", polib.escape(text))
