"""XLIFF 1.2 and 2."""

import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from lxml import etree

from seqloom.errors import InputError
from seqloom.files import PathLike
from seqloom.tasks.translation.catalogues.base import (
    Catalogue,
    Translate,
    Unit,
    Variant,
    translate_in_layout,
)
from seqloom.tasks.translation.catalogues.markup import (
    SAFELY,
    XML,
    Run,
    children,
    name_of,
    parsing,
    refuse_entities,
    runs_of,
    text_of,
)

_UNTRANSLATED = ("new", "needs-translation", "initial")
_APPROVED = ("translated", "signed-off", "final")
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
    def is_missing(self) -> bool:
        """Tools also leave a copy of the source as the target, with a state that says so."""
        if self.target is None or (_has_words(self.source) and not _has_words(self.target)):
            return True
        target = text_of(self.target).strip()
        return not target or (
            self.state in _UNTRANSLATED and target == text_of(self.source).strip()
        )

    @property
    def is_finished(self) -> bool:
        if self.target is None or self.is_missing or self.state in _UNTRANSLATED:
            return False
        sentences = (x for x in self.target.iter("{*}mrk") if x.get("mtype") == "seg")
        if not all(text_of(sentence).strip() for sentence in sentences):
            return False
        if self.is_version_2:
            return (
                self.state != "translated"
                or self.element.get("subState") != _FOR_REVIEW_2["subState"]
            )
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
    def __init__(self, path: str) -> None:
        super().__init__(path)
        with parsing(path):
            self._root = etree.fromstring(
                self.content, etree.XMLParser(strip_cdata=False, **SAFELY)
            )
        if (name := name_of(self._root)) != "xliff":
            raise InputError(f"{path} is not XLIFF: it holds <{name}>, and not <xliff>")
        refuse_entities(self._root, path)
        self._segments = list(self._find_segments())
        languages = {segment.languages()[1] for segment in self._segments} - {""}
        self._languages = sorted(languages)
        self.target_language = min(languages, default="")

    def units(self) -> Iterator[Unit]:
        for segment in self._segments:
            if segment.is_finished:
                texts = text_of(segment.source), text_of(segment.target)
                variants = list(map(Variant, segment.languages(), texts))
                yield Unit(segment.element.sourceline, variants)

    def fill(self, output: PathLike, translate: Translate, language: str | None) -> int:
        if len(self._languages) > 1:
            raise InputError(
                f"{self.path} is for {' and '.join(self._languages)}; give each language a file"
            )
        missing = [segment for segment in self._segments if segment.is_missing]
        targets = [list(runs_of(segment.start_target())) for segment in missing]
        keeps_lines = [segment.inherited(f"{XML}space") == "preserve" for segment in missing]
        _translate_runs(targets, translate, keeps_lines)
        if missing and missing[0].is_version_2 and not self._root.get("trgLang"):
            self._root.set("trgLang", (language or "und").replace("_", "-"))  # targets require it
        self._save(output, self._serialised(), errors="xmlcharrefreplace")
        return len(missing)

    def _find_segments(self) -> Iterator[Segment]:
        for element in self._root.iter("{*}trans-unit", "{*}segment"):
            sources = children(element, "source")
            targets = children(element, "target")
            if sources and text_of(sources[0]).strip():
                segment = Segment(element, sources[0], targets[0] if targets else None)
                if segment.inherited("translate") != "no":
                    yield segment

    def _serialised(self) -> str:
        """Write the tree out with the file's own line ends, and all that stood around it."""
        original = self._decode(self._root.getroottree().docinfo.encoding or "utf-8")
        prolog = _PROLOG.match(original)
        body = _UP_TO_EPILOG.match(original)
        if not prolog or not body:
            return original  # its root is empty
        text = etree.tostring(self._root, encoding="unicode")
        if "\r\n" in original:
            text = text.replace("\n", "\r\n")
        return prolog[0] + text + original[body.end() :]


def _has_words(element: Any) -> bool:
    return any(sign.isalnum() for run in runs_of(element) for sign in run.text)


def _translate_runs(
    targets: Sequence[Sequence[Run]], translate: Translate, keeps_lines: Sequence[bool]
) -> None:
    """Replace the text between each target's inline tags, which stay as they are."""
    texts = ["".join(run.stand_in + run.text for run in runs) for runs in targets]
    translations = translate_in_layout(texts, translate, keeps_lines)
    for runs, translation, by_line in zip(targets, translations, keeps_lines, strict=True):
        parts = _between_stand_ins(translation, runs)
        if parts is None:  # the model does not protect tags, so each run goes on its own
            parts = translate_in_layout(
                [run.text for run in runs], translate, [by_line] * len(runs)
            )
        for run, part in zip(runs, parts, strict=True):
            setattr(run.node, run.attribute, _NOT_IN_XML.sub("", part) or None)


def _between_stand_ins(translation: str, runs: Sequence[Run]) -> list[str] | None:
    """Cut a translation at the stand-ins, if it has them all in their order."""
    parts = []
    for run in runs[1:]:
        part, found, translation = translation.partition(run.stand_in)
        if not found:
            return None
        parts.append(part)
    return [*parts, translation]
