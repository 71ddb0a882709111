"""XLIFF 1.2 and 2."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from io import BytesIO
from itertools import groupby
from typing import Any, Self

from lxml import etree

from seqloom.errors import InputError, first_few, log
from seqloom.formats.catalogues.base import (
    Catalogue,
    Translate,
    Unit,
    Variant,
    translate_keeping_spaces,
)
from seqloom.formats.catalogues.markup import (
    XML,
    Scopes,
    TextRun,
    children,
    name_of,
    parsing,
    refuse_entities,
    runs_of,
    text_of,
)
from seqloom.formats.catalogues.xliff_segments import segments_in, start_targets
from seqloom.formats.languages import canonical

_OPENING = re.compile(r"<\w+>|<(bpt|bx|sc|sm|xSTART).*")  # the last is Angular's
_CLOSING = re.compile(r"</.*|<(ept|ex|ec|em|xCLOSE).*")
"""The stand-ins of the tags that open a stretch of text, and of those that close it."""
_MOST_ENCLOSING = 8
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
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

    def filled(self, translate: Translate, language: str | None) -> tuple[bytes, int]:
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
            return self.content, 0
        by_element = groupby(missing, key=lambda segment: segment.element)
        started = (target for _, own in by_element for target in start_targets(list(own)))
        targets = [_runs_to_translate(x, y.scopes) for x, y in zip(started, missing, strict=True)]
        keeps_lines = [segment.inherited(f"{XML}space") == "preserve" for segment in missing]
        _translate_runs(targets, translate, keeps_lines)
        if missing[0].is_version_2 and not self._root.get("trgLang"):
            self._root.set("trgLang", (language or "und").replace("_", "-"))  # targets require it
        return self._serialised(), len(missing)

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


def _runs_to_translate(target: Any, scopes: Scopes) -> list[TextRun]:
    """Leave out protected text, for which one tag stands, and the tags around the whole text."""
    runs: list[TextRun] = []
    follows_protected = False
    for run in runs_of(target, dict(scopes)):
        if not run.is_protected:
            runs.append(run._replace(stand_in="<x/>") if follows_protected else run)
        follows_protected = run.is_protected
    for _ in range(_MOST_ENCLOSING):
        runs = runs[1:-1] if _is_enclosed(runs) else runs
    return [run._replace(stand_in="") for run in runs[:1]] + runs[1:]


def _is_enclosed(runs: Sequence[TextRun]) -> bool:
    """Tell whether the first tag is closed by the last, with no text outside the two."""
    if len(runs) < 3 or (runs[0].text + runs[-1].text).strip():
        return False
    depth = 0
    for run in runs[1:]:
        depth += bool(_OPENING.fullmatch(run.stand_in)) - bool(_CLOSING.fullmatch(run.stand_in))
        if depth <= 0:
            return run is runs[-1]
    return False


def _translate_runs(
    targets: Sequence[Sequence[TextRun]], translate: Translate, keeps_lines: Sequence[bool]
) -> None:
    """Replace the text between each target's inline tags, which stay as they are."""
    texts = ["".join(run.stand_in + run.text for run in runs) for runs in targets]
    translations = translate_keeping_spaces(texts, translate, keeps_lines)
    for runs, translation, by_line in zip(targets, translations, keeps_lines, strict=True):
        parts = _between_stand_ins(translation, runs) if runs else []
        if parts is None:  # the model does not protect tags, so each run goes on its own
            parts = translate_keeping_spaces(
                [run.text for run in runs], translate, [by_line] * len(runs)
            )
        for run, part in zip(runs, parts, strict=True):
            setattr(run.node, run.attribute, _NOT_IN_XML.sub("", part) or None)


def _between_stand_ins(translation: str, runs: Sequence[TextRun]) -> list[str] | None:
    """Cut a translation at the stand-ins, if it has them all in their order."""
    parts = []
    for run in runs[1:]:
        part, found, translation = translation.partition(run.stand_in)
        if not found:
            return None
        parts.append(part)
    return [*parts, translation]
