"""XLIFF 1.2 and 2."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

from lxml import etree

from seqloom.errors import InputError, log
from seqloom.formats.catalogues.base import (
    Catalogue,
    Translate,
    Unit,
    Variant,
    translate_keeping_spaces,
)
from seqloom.formats.catalogues.markup import (
    SAFELY,
    XML,
    TextRun,
    children,
    name_of,
    parsing,
    refuse_entities,
    runs_of,
    text_of,
)
from seqloom.formats.languages import canonical

_UNTRANSLATED = ("new", "needs-translation", "initial")
_APPROVED = ("translated", "signed-off", "final")
_SETTLING = {
    "approved": "yes|true",
    "locked": "(?!false|no|0|unlocked).+",  # Trados, memoQ and Phrase each have it in a namespace
    "conf": "translated|approved.*",  # Trados
    "status": "(manually|reviewer.)confirmed|proofread",  # memoQ
    "confirmed": "[1-9]|true",  # Phrase
}
"""Attributes, without their namespaces, and the values with which they settle a unit."""
_GUESSES = ("fuzzy-match", "mt-suggestion", "leveraged-mt")
_FOR_REVIEW_1 = {"state": "needs-review-translation", "state-qualifier": "mt-suggestion"}
_FOR_REVIEW_2 = {"state": "translated", "subState": "seqloom:needs-review"}
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_PROLOG = re.compile(r"(?s)(?:\s|<\?.*?\?>|<!--.*?-->|<!DOCTYPE(?:[^\[>]|\[.*?\])*>)*")
_UP_TO_EPILOG = re.compile(r"(?si).*</(?:[\w.-]+:)?xliff\s*>")


@dataclass(frozen=True)
class Segment:
    """What has a source and may have a target: a `trans-unit` of 1.2, or a `segment` of 2."""

    element: Any
    source: Any
    target: Any | None

    @property
    def is_version_2(self) -> bool:
        return name_of(self.element) == "segment"

    @property
    def state(self) -> str:
        holder = self.element if self.is_version_2 else self.target
        return "" if holder is None else holder.get("state", "").lower()

    @property
    def is_ours(self) -> bool:
        """Tell whether we filled it in, in XLIFF 2, and nobody has reviewed it."""
        return self.state == "translated" and (
            self.element.get("subState") == _FOR_REVIEW_2["subState"]
        )

    @property
    def is_settled(self) -> bool:
        """Tell whether a person has finished, approved or locked it, whatever it contains."""
        is_open = self.state in ("", *_UNTRANSLATED) or self.state.startswith("needs-")
        marks = (
            (etree.QName(name).localname, value.lower())
            for element in (*self.element.iterancestors(), *self.element.iter(etree.Element))
            for name, value in element.items()
        )
        return not is_open or any(
            name in _SETTLING and re.fullmatch(_SETTLING[name], value) for name, value in marks
        )

    @property
    def is_untranslated(self) -> bool:
        """Tools also leave a copy of the source as the target, with a state that says so."""
        if self.target is None:
            return True
        text = "".join(run.text for run in runs_of(self.target))
        if self.state in _UNTRANSLATED:
            is_copy = text_of(self.target).strip() == text_of(self.source).strip()
            return is_copy or not text.strip()
        has_code = any(run.stand_in.endswith("/>") for run in runs_of(self.target))
        is_indentation = not text.strip(" \t\r\n") and (len(self.target) > 0 or "\n" in text)
        return not has_code and (not text or is_indentation)

    @property
    def is_missing(self) -> bool:
        return self.is_untranslated and not self.is_settled

    @property
    def is_finished(self) -> bool:
        """Tell whether it is fit to train on."""
        if self.target is None or self.state in _UNTRANSLATED or not text_of(self.target).strip():
            return False
        if _has_words(self.source) and not _has_words(self.target):
            return False
        sentences = (x for x in self.target.iter("{*}mrk") if x.get("mtype") == "seg")
        if not all(text_of(sentence).strip() for sentence in sentences):
            return False
        if self.is_version_2:
            return not self.is_ours
        is_guess = self.target.get("state-qualifier") in _GUESSES
        return self.state in _APPROVED or not (self.state.startswith("needs-") or is_guess)

    def inherited(self, attribute: str) -> str:
        """Return the attribute of the source, or else of the nearest element around it."""
        values = (x.get(attribute) for x in (self.source, *self.source.iterancestors()))
        return next(filter(None, values), "")

    def languages(self) -> tuple[str, str]:
        names = (
            ("srcLang", "trgLang") if self.is_version_2 else ("source-language", "target-language")
        )
        own = "" if self.target is None else self.target.get(f"{XML}lang", "")
        return self.inherited(names[0]), self.inherited(names[1]) or own

    def start_target(self) -> Any:
        """Give it a target that is a copy of the source, marked for review, and return that."""
        original = (children(self.element, "seg-source") or [self.source])[0]
        target = self.target
        if target is None:
            target = etree.Element(self.source.tag.removesuffix("source") + "target")
            before = original.getprevious()
            target.tail = original.tail
            original.tail = self.element.text if before is None else before.tail
            self.element.insert(self.element.index(original) + 1, target)
            if space := original.get(f"{XML}space"):
                target.set(f"{XML}space", space)
        target.text = original.text
        target[:] = map(deepcopy, original)
        if self.is_version_2:
            self.element.attrib.update(_FOR_REVIEW_2)
        else:
            target.attrib.update(_FOR_REVIEW_1)
        return target


class XliffFile(Catalogue):
    def __init__(self, path: str, content: bytes | None = None) -> None:
        super().__init__(path, content)
        with parsing(path):
            self._root = etree.fromstring(
                self.content, etree.XMLParser(strip_cdata=False, **SAFELY)
            )
        if (name := name_of(self._root)) != "xliff":
            raise InputError(f"{path} is not XLIFF: it holds <{name}>, and not <xliff>")
        refuse_entities(self._root, path)
        self._segments = [
            segment
            for segment in _segments_in(self._root)
            if text_of(segment.source).strip() and segment.inherited("translate") != "no"
        ]
        languages = {segment.languages()[1] for segment in self._segments} - {""}
        self._languages = sorted(languages)
        self.target_language = min(languages, default="")
        self.source_language = next(
            (x.languages()[0] for x in self._segments if x.is_untranslated), ""
        )

    def units(self) -> Iterator[Unit]:
        for segment in self._segments:
            if segment.is_finished:
                texts = text_of(segment.source), text_of(segment.target)
                variants = list(map(Variant, segment.languages(), texts))
                yield Unit(segment.element.sourceline, variants)

    def filled(self, translate: Translate, language: str | None) -> tuple[bytes, int]:
        missing = [segment for segment in self._segments if segment.is_missing]
        sources = sorted({canonical(x.languages()[0]) for x in missing} - {""})
        for word, codes in ("for", self._languages), ("from", sources):
            if len(codes) > 1:
                raise InputError(
                    f"{self.path} is {word} {' and '.join(codes)}; give each language a file"
                )
        if not missing:
            return self.content, 0
        targets = [list(runs_of(segment.start_target())) for segment in missing]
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
            if not _progress(old) or (new is not None and _progress(new) > _progress(old)):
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


def _segments_in(parent: Any) -> Iterator[Segment]:
    for element in parent.iter("{*}trans-unit", "{*}segment"):
        if sources := children(element, "source"):
            yield Segment(element, sources[0], next(iter(children(element, "target")), None))


def _id_of(element: Any) -> str:
    return element.get("original") or element.get("id") or ""


def _sources_of(unit: Any) -> list[str]:
    return [text_of(segment.source) for segment in _segments_in(unit)]


def _progress(unit: Any) -> int:
    """Rank a unit: 0 if it has no work in it, 1 for a draft, and 2 for what a person has done."""
    return max(
        (
            2 if x.is_finished or (x.is_settled and not x.is_ours) else int(not x.is_missing)
            for x in _segments_in(unit)
        ),
        default=0,
    )


def _has_words(element: Any) -> bool:
    return any(sign.isalnum() for run in runs_of(element) for sign in run.text)


def _translate_runs(
    targets: Sequence[Sequence[TextRun]], translate: Translate, keeps_lines: Sequence[bool]
) -> None:
    """Replace the text between each target's inline tags, which stay as they are."""
    texts = ["".join(run.stand_in + run.text for run in runs) for runs in targets]
    translations = translate_keeping_spaces(texts, translate, keeps_lines)
    for runs, translation, by_line in zip(targets, translations, keeps_lines, strict=True):
        parts = _between_stand_ins(translation, runs)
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
