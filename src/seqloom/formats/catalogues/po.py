"""gettext's PO files. They are changed line by line, so that all the rest stays as it is."""

import codecs
import gettext
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Self

from babel import UnknownLocaleError
from babel.messages.plurals import get_plural

from seqloom.errors import InputError
from seqloom.formats.catalogues.base import (
    NOTE_AUTHOR,
    Catalogue,
    Unit,
    Variant,
    language_of_folder,
)
from seqloom.formats.catalogues.po_syntax import OBSOLETE, Entry, parse_entries, string_literal
from seqloom.formats.messages.filler import Filler
from seqloom.formats.messages.message import Filling, Finished, Message
from seqloom.formats.text import normalise_text

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_HEADER_LINES = re.compile(rb'(?<![^\r\n])[ \t]*+msgid\s*+""\s*+msgstr((?:\s*+"[^\r\n]*+)++)')
_CHARSET = re.compile(rb"(?i)charset *=[ \\\"']*+([\w.:-]+)")
_HEADER = (None, "")
_PLURAL_COUNT = re.compile(r"nplurals\s*=\s*([1-9])\b")
_PLURAL_RULE = re.compile(r"\bplural\s*=\s*([^;]+)")
_UNSET_PLURALS = "nplurals=INTEGER; plural=EXPRESSION;"
_USUAL_PLURALS = "nplurals=2; plural=(n != 1);"
_COUNTS = range(200)
_NOTE = f"# {NOTE_AUTHOR}: "
_CREDITS = re.compile(r"translator[-_]credits|(?:NAME|EMAIL) OF TRANSLATORS")
"""GNOME's and KDE's places for the translators' own names, which no model knows."""


class POFile(Catalogue):
    def __init__(self, path: str, content: bytes | None = None) -> None:
        super().__init__(path, content)
        self._lines = _LINE.findall(self._decode(_declared_encoding(self.content)))
        if self._encoding.name != "utf-8":
            self._refuse_undeclared_utf_8()
        self._newline = re.sub(r"[^\r\n]", "", "".join(self._lines[:1])) or "\n"
        self._all = list(parse_entries(self._lines, self._encoding.codec_info.name, path))
        live = [entry for entry in self._all if not entry.is_obsolete]
        self._entries = [entry for entry in live if entry.text("msgid")]
        self._header_entry = next((x for x in live if x.key == _HEADER and not x.fault), None)
        header = self._header_entry.text("msgstr") if self._header_entry else ""
        fields = (line.partition(":") for line in header.split("\n"))
        self._header = {name.strip().lower(): value.strip() for name, _, value in fields}
        self.source_language = self._header.get("x-source-language", "")
        self.target_language = self._header.get("language") or language_of_folder(path)

    def units(self) -> Iterator[Unit]:
        for entry in self._entries:
            pairs = self._finished_pairs(entry)
            for pair in pairs:
                languages = self.source_language, self.target_language
                yield Unit(entry.start + 1, [*map(Variant, languages, map(normalise_text, pair))])
            if not pairs:
                yield Unit(entry.start + 1, ())

    def sources(self) -> Iterator[str]:
        return (entry.text("msgid") for entry in self._entries)

    def finished(self) -> Iterator[Finished]:
        for entry in self._all:
            if entry.text("msgid") and not entry.fault and "fuzzy" not in entry.flags:
                forms = entry.forms
                for message, form in zip(self._messages_of(entry, len(forms)), forms, strict=True):
                    yield Finished(message, form, entry.is_obsolete)

    def filled(self, filler: Filler) -> tuple[bytes, list[Filling]]:
        self._refuse_faulty_entries()
        lines = list(self._lines)
        lacks_plurals = "plural-forms" not in self._header
        self._complete_template(lines, filler.language)
        missing = []
        for entry in self._entries:
            forms = self._wanted_forms(entry)
            own = {} if all(forms) else dict(enumerate(self._messages_of(entry, len(forms))))
            is_credits = any(_CREDITS.fullmatch(part or "") for part in entry.key)
            if own and (not is_credits or filler.memory.recall(own[0])):
                missing.append((entry, forms, {n: x for n, x in own.items() if not forms[n]}))
        found = iter(filler.fill_for_review([x for *_, own in missing for x in own.values()]))
        worst = []
        for entry, forms, own in missing:
            fillings = {number: next(found) for number in own}
            self._put_forms(lines, entry, [x or fillings[n].text for n, x in enumerate(forms)])
            worst.append(max(fillings.values(), key=lambda x: (x.needs_review, not x.is_recalled)))
            if worst[-1].needs_review:
                self._mark_fuzzy(lines, entry)
            self._put_notes(lines, entry, [note for x in fillings.values() for note in x.notes])
        if lacks_plurals and any(entry.is_plural for entry, _, _ in missing):
            self._declare_plurals(lines)
        return self._encode("".join(lines)), worst

    def _merged_content(self, earlier: Self) -> bytes:
        """Add to the earlier file the messages that it lacks, and revive its obsolete ones."""
        if not earlier._all:
            return self.content
        self._refuse_faulty_entries()
        earlier._refuse_faulty_entries()
        newline = earlier._newline
        lines = list(earlier._lines)
        known = {x.key: x for x in sorted(earlier._all, key=lambda entry: not entry.is_obsolete)}

        def text_of(entry: Entry) -> str:
            return "".join(line.rstrip("\r\n") + newline for line in self._lines[entry.lines])

        added = []
        for key, entry in {entry.key: entry for entry in self._entries}.items():
            if not (old := known.get(key)):
                added.append(newline + text_of(entry))
            elif entry.is_finished and not old.is_finished:
                _replace(lines, old.lines, text_of(entry))
            elif old.is_obsolete:
                lines[old.lines] = map(_revived, lines[old.lines])
        if self._header_entry and not earlier._header_entry:
            lines.insert(0, text_of(self._header_entry) + newline)
        text = "".join(lines)
        ending = newline if added and not text.endswith(("\n", "\r")) else ""
        return earlier._encode(text + ending + "".join(added))

    def _finished_pairs(self, entry: Entry) -> list[tuple[str, str]]:
        # Where the plural's original is empty, the singular's is a key and no text.
        if "fuzzy" in entry.flags or (entry.is_plural and not entry.text("msgid_plural")):
            return []
        forms = entry.forms
        by_source = dict(zip(self._sources_of(entry, len(forms)), forms, strict=True))
        return [(source, target) for source, target in by_source.items() if target.strip()]

    def _refuse_undeclared_utf_8(self) -> None:
        """Editors save a file as UTF-8 and leave its header, and most charsets take any bytes."""
        with suppress(UnicodeDecodeError):
            others = _LINE.findall(self.content.decode())
            for number, (line, other) in enumerate(zip(self._lines, others, strict=False), 1):
                if line != other and not other.isascii():
                    raise InputError(
                        f"{self.path}, line {number}: this is {line.strip()[:60]!r} in "
                        f"{self._encoding.name.upper()}, which the header declares, but "
                        f"{other.strip()[:60]!r} in UTF-8; correct the header's charset"
                    )

    def _refuse_faulty_entries(self) -> None:
        for entry in self._all:
            if entry.fault and not entry.is_obsolete:
                raise InputError(f"{self.path}, {entry.fault}")

    def _wanted_forms(self, entry: Entry) -> list[str]:
        """Return the forms that it has, with a blank for each that is to be filled in."""
        forms = entry.forms
        if all(forms) or not entry.is_plural:
            return forms
        count = self._plural_count
        return forms if any(forms[count:]) else (forms + [""] * count)[:count]

    def _complete_template(self, lines: list[str], language: str | None) -> None:
        """Fill in the two blanks of a template's header without which no translation compiles."""
        plurals = _USUAL_PLURALS
        with suppress(ValueError, UnknownLocaleError):
            plurals = get_plural(
                (self.target_language or language or "en").replace("-", "_")
            ).plural_forms
        if self._header.get("plural-forms", _UNSET_PLURALS) == _UNSET_PLURALS:
            self._header["plural-forms"] = plurals
        if self._header_entry:
            place = self._header_entry.fields["msgstr"].lines
            lines[place] = (
                line.replace("charset=CHARSET", "charset=UTF-8").replace(_UNSET_PLURALS, plurals)
                for line in lines[place]
            )

    def _declare_plurals(self, lines: list[str]) -> None:
        """Add the rule that the forms were written by to the header, if there is a header."""
        if self._header_entry and (header := self._header_entry.text("msgstr")):
            field = f"Plural-Forms: {self._header['plural-forms']}\n"
            last = self._header_entry.lines.stop - 1
            added = string_literal(field if header.endswith("\n") else f"\n{field}")
            lines[last] = lines[last].rstrip("\r\n") + self._newline + added + self._newline

    @property
    def _plural_count(self) -> int:
        declared = _PLURAL_COUNT.search(self._header["plural-forms"])
        return int(declared[1]) if declared else max(self._form_by_count) + 1

    @property
    def _form_by_count(self) -> list[int]:
        """The plural form that each of the first few numbers takes. Filling may change the rule."""
        declared = self._header.get("plural-forms", _UNSET_PLURALS)
        rule = _PLURAL_RULE.search(_USUAL_PLURALS if declared == _UNSET_PLURALS else declared)
        try:
            return _forms_under(rule[1] if rule else "")
        except (ValueError, ArithmeticError, SyntaxError) as error:
            raise InputError(f"{self.path}: its Plural-Forms cannot be read: {error}") from error

    def _sources_of(self, entry: Entry, count: int) -> list[str]:
        """Say which text each of an entry's forms translates."""
        singular, plural = entry.text("msgid"), entry.text("msgid_plural")
        if not plural:
            return [singular] * count
        forms = self._form_by_count
        # A form that also serves 21, or every number, must be able to show the number.
        is_alike = all(singular.count(x) == plural.count(x) for x in "%{")
        has_singular = count > 1 and (is_alike or forms[1] not in forms[2:])
        return [singular if has_singular and form == forms[1] else plural for form in range(count)]

    def _messages_of(self, entry: Entry, count: int) -> list[Message]:
        context, key = entry.text("msgctxt"), entry.text("msgid")
        return [
            Message(text, (), context, str(form) * entry.is_plural, key, keeps_lines=True)
            for form, text in enumerate(self._sources_of(entry, count))
        ]

    def _put_notes(self, lines: list[str], entry: Entry, notes: Sequence[str]) -> None:
        """Add them to the translators' comments, in the place of any earlier ones of ours."""
        comments = range(entry.first_line, entry.start)
        for number in comments:
            lines[number] = "" if lines[number].startswith(_NOTE) else lines[number]
        place = next((i for i in comments if self._lines[i].lstrip()[1:2].strip()), entry.start)
        text = "".join(_NOTE + note + self._newline for note in dict.fromkeys(notes))
        codec = self._encoding.codec_info.name
        lines[place] = text.encode(codec, "replace").decode(codec) + lines[place]

    def _put_forms(self, lines: list[str], entry: Entry, forms: Sequence[str]) -> None:
        """Write an entry's new forms. Those that it had keep their very lines."""
        written = ""
        for number, form in enumerate(forms):
            keyword = f"msgstr[{number}]" if entry.is_plural else "msgstr"
            own = "".join(lines[entry.fields[keyword].lines]) if entry.text(keyword) else ""
            written += (own.rstrip("\r\n") or f"{keyword} {string_literal(form)}") + self._newline
        first = min(x.lines.start for name, x in entry.fields.items() if name.startswith("msgstr"))
        _replace(lines, slice(first, entry.lines.stop), written)

    def _mark_fuzzy(self, lines: list[str], entry: Entry) -> None:
        if "fuzzy" in entry.flags:
            return
        comments = range(entry.first_line, entry.start)
        if flags := [i for i in comments if lines[i].lstrip().startswith("#,")]:
            lines[flags[-1]] = lines[flags[-1]].replace("#,", "#, fuzzy,", 1)
        else:
            place = next((i for i in comments if lines[i].lstrip().startswith("#|")), entry.start)
            lines[place] = f"#, fuzzy{self._newline}{lines[place]}"


@lru_cache
def _forms_under(rule: str) -> list[int]:
    return list(map(gettext.c2py(rule), _COUNTS))


def _declared_encoding(content: bytes) -> str:
    for header in _HEADER_LINES.finditer(content):
        if declared := _CHARSET.search(re.sub(rb'(?<!\\)"\s*+"', b"", header[1])):
            with suppress(LookupError):  # a template has the word CHARSET there
                return codecs.lookup(declared[1].decode()).name
            break
    return "utf-8"


def _replace(lines: list[str], place: slice, text: str) -> None:
    """Put text in the place of some lines, so that the later ones keep their indices."""
    lines[place] = [text, *[""] * (place.stop - place.start - 1)]


def _revived(line: str) -> str:
    if not (mark := OBSOLETE.match(line)):
        return line
    rest = line[mark.end() :]
    return f"#{rest}" if rest.startswith("|") else rest
