"""XLIFF 1.2 and 2."""

import re
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from io import BytesIO
from typing import Any, Self

from lxml import etree

from seqloom.errors import InputError, first_few, log
from seqloom.formats.catalogues.base import (
    Catalogue,
    Unit,
    Variant,
)
from seqloom.formats.catalogues.markup import (
    children,
    exact_text_of,
    name_of,
    parsing,
    refuse_entities,
    text_of,
)
from seqloom.formats.catalogues.xliff_segments import segments_in
from seqloom.formats.catalogues.xliff_targets import fill_segments, whole_message
from seqloom.formats.languages import canonical
from seqloom.formats.messages.filler import Filler
from seqloom.formats.messages.message import Filling, Finished

_PROLOG = re.compile(r"(?s)(?:\s|<\?.*?\?>|<!--.*?-->|<!DOCTYPE(?:[^\[>]|\[.*?\])*>)*")
_UP_TO_EPILOG = re.compile(r"(?si).*</(?:[\w.-]+:)?xliff\s*>")


class XliffFile(Catalogue):
    def __init__(self, path: str, content: bytes | None = None) -> None:
        super().__init__(path, content)
        with parsing(BytesIO(self.content), path) as options:
            parser = etree.XMLParser(strip_cdata=False, **options)
            self._root = etree.fromstring(self.content, parser)
        if (name := name_of(self._root)) != "xliff":
            raise InputError(f"{path} is not XLIFF: it holds <{name}>, and not <xliff>")
        refuse_entities(self._root, path)
        self._segments = list(segments_in(self._root))
        languages = {segment.languages()[1] for segment in self._segments} - {""}
        self._languages = sorted(languages)
        self.target_language = min(languages, default="")
        self.source_language = next(
            (x.languages()[0] for x in self._segments if x.is_untranslated), ""
        )

    def units(self) -> Iterator[Unit]:
        for segment in self._segments:
            sides = (segment.source, segment.target) if segment.is_finished else ()
            variants = list(map(Variant, segment.languages(), map(text_of, sides)))
            yield Unit(segment.element.sourceline, variants)

    def sources(self) -> Iterator[str]:
        return (text_of(segment.source) for segment in self._segments)

    def finished(self) -> Iterator[Finished]:
        for segment in self._segments:
            if segment.is_finished:
                yield Finished(whole_message(segment), exact_text_of(segment.target))

    def filled(self, filler: Filler) -> tuple[bytes, list[Filling]]:
        missing = [segment for segment in self._segments if segment.is_missing]
        sources = sorted({canonical(x.languages()[0]) for x in missing} - {""})
        for word, codes in ("for", self._languages), ("from", sources):
            if len(codes) > 1:
                raise InputError(
                    f"{self.path} is {word} {' and '.join(codes)}; give each language a file"
                )
        if empty := [x for x in self._segments if x.is_untranslated and x.is_settled]:
            log.info(
                "%s: entries left empty, being locked or marked as finished: %d (line %s)",
                self.path,
                len(empty),
                first_few([segment.element.sourceline for segment in empty]),
            )
        if not missing:
            return self.content, []
        fillings = fill_segments(missing, filler)
        if missing[0].is_version_2 and not self._root.get("trgLang"):  # targets require it
            self._root.set("trgLang", (filler.language or "und").replace("_", "-"))
        return self._serialised(), fillings

    def _merged_content(self, earlier: Self) -> bytes:
        """Put each of the earlier units that has work in it in the place of the same one of ours.

        One that we lack is added to its file, unless its id now has another source.
        """
        if self._root.tag != earlier._root.tag:
            raise InputError(f"{self.path} and {earlier.path} are of different versions of XLIFF")
        ours = self._units_by_id()
        files = {_id_of(file): file for file in children(self._root, "file")}
        outdated = 0
        for key, old in earlier._units_by_id().items():
            new = ours.get(key)
            if not _progress(old) or (new is not None and _is_further(new, old)):
                continue
            copy = deepcopy(old)
            if new is not None and _sources_of(new) == _sources_of(old):
                copy.tail = new.tail
                new.getparent().replace(new, copy)
            elif new is None and files:
                file = files.get(key[0], next(iter(files.values())))
                (children(file, "body") or [file])[0].append(copy)
            else:
                outdated += 1
        if outdated:
            log.warning(
                "%s: the sources of %d units have changed, so their translations stay only in the "
                "backup",
                earlier.path,
                outdated,
            )
        if language := earlier._root.get("trgLang"):
            self._root.set("trgLang", language)
        return self._serialised()

    def _units_by_id(self) -> dict[tuple[str, str, int], Any]:
        """Key each unit by its file, its id, and how many before it have both the same."""
        seen: Counter[tuple[str, str]] = Counter()
        units = {}
        files = children(self._root, "file")
        for file in files:
            for unit in file.iter("{*}trans-unit", "{*}unit"):
                name = _id_of(file) if len(files) > 1 else "", _id_of(unit)
                units[*name, seen[name]] = unit
                seen[name] += 1
        return units

    def _serialised(self) -> bytes:
        """Write the tree out with the file's own line ends, and all that stood around it."""
        original = self._decode(self._root.getroottree().docinfo.encoding or "utf-8")
        prolog = _PROLOG.match(original)
        body = _UP_TO_EPILOG.match(original)
        if not prolog or not body:
            return self.content  # its root is empty
        text = etree.tostring(self._root, encoding="unicode")
        if "\r\n" in original:
            text = text.replace("\n", "\r\n")
        return self._encode(prolog[0] + text + original[body.end() :], "xmlcharrefreplace")


def _id_of(element: Any) -> str:
    return element.get("original") or element.get("id") or ""


def _sources_of(unit: Any) -> list[str]:
    parts = children(unit, "segment") or [unit]
    return [text_of(source) for part in parts for source in children(part, "source")]


def _is_further(new: Any, old: Any) -> bool:
    """A half-done unit is no further than the one that was filled in from it."""
    ours, theirs = (
        {None if x.is_missing or x.target is None else text_of(x.target) for x in segments_in(unit)}
        for unit in (new, old)
    )
    return _progress(new) > _progress(old) and not (None in ours and ours - theirs <= {None})


def _progress(unit: Any) -> int:
    """Rank a unit: 0 if it has no work in it, 1 for a draft, and 2 for what a person has done."""
    return max(
        (
            2 if x.is_finished or (x.is_settled and not x.is_ours) else int(not x.is_missing)
            for x in segments_in(unit)
        ),
        default=0,
    )
