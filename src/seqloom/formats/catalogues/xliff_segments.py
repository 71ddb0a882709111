"""The segments of an XLIFF file: finding them, how far each has got, and starting a target."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lxml import etree

from seqloom.formats.catalogues.markup import (
    XML,
    Scopes,
    child,
    name_of,
    runs_of,
    text_of,
)

_UNTRANSLATED = ("new", "needs-translation", "initial")
_APPROVED = ("translated", "signed-off", "final")
_GUESSES = ("fuzzy-match", "mt-suggestion", "leveraged-mt")
_STATUSES = {
    "approved": {"locked": "yes|true"},
    "locked": {"locked": "(?!false|no|0|unlocked).+"},  # Trados, memoQ and Phrase
    "conf": {"translated": "translated|approved.*", "needs-review": "draft|rejected.*"},  # Trados
    "origin": {"new": "source"},  # Trados
    "status": {  # memoQ
        "translated": "(manually|reviewer.)confirmed|proofread",
        "needs-review": "(partially)?edited|(pre|machine)translated|assembled.*|rejected",
        "new": "notstarted",
    },
    "confirmed": {"translated": "[1-9]|true"},  # Phrase
}
"""What tools write in place of a state: attributes without their namespaces, and for each the
states that its values stand for."""
NEEDS_REVIEW = "seqloom:needs-review"


@dataclass(frozen=True)
class Segment:
    """What is translated on its own: a `segment` of 2, or a `trans-unit` of 1.2 or its sentence."""

    element: Any
    """The `segment` or the `trans-unit`."""
    source: Any
    target: Any | None
    definitions: Sequence[Any]
    """Where Trados keeps its status."""
    scopes: Scopes
    """Those that earlier segments have left open."""
    sentence: str | None = None
    """If it is one, its id. The source and the target are then the marks around it."""

    @property
    def is_version_2(self) -> bool:
        return name_of(self.element) == "segment"

    @cached_property
    def state(self) -> str:
        """A tool's confirmation outranks the standard's state, which it does not keep current."""
        stated = self._stated("state").lower()
        if "translated" in self._statuses and not self.is_version_2:
            return "translated"
        return stated or next((x for x in ("new", "needs-review") if x in self._statuses), "")

    @property
    def is_ours(self) -> bool:
        """Tell whether we filled it in, in XLIFF 2, and nobody has reviewed it."""
        return self.state == "translated" and self._stated("subState") == NEEDS_REVIEW

    @property
    def is_settled(self) -> bool:
        """Tell whether a person has finished, approved or locked it, whatever it contains."""
        is_open = self.state in ("", *_UNTRANSLATED) or self.state.startswith("needs-")
        return not is_open or not self._statuses.isdisjoint(("locked", "translated"))

    @cached_property
    def is_untranslated(self) -> bool:
        """Tools also leave a copy of the source as the target, with a state that says so."""
        if self.target is None:
            return True
        runs = list(runs_of(self.target))
        text = "".join(run.text for run in runs)
        if self.state in _UNTRANSLATED:
            is_copy = text_of(self.target).strip() == text_of(self.source).strip()
            return is_copy or not text.strip()
        has_code = any(run.stand_in.endswith("/>") for run in runs)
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
        if not any(run.text.strip() for run in runs_of(self.source)):  # it has only codes
            return False
        if _has_words(self.source) and not _has_words(self.target):
            return False
        if not all(text_of(x).strip() for x in sentences_in(self.target).values()):
            return False
        if self.is_version_2:
            return not self.is_ours
        is_guess = self._stated("state-qualifier") in _GUESSES
        return self.state in _APPROVED or not (self.state.startswith("needs-") or is_guess)

    def inherited(self, attribute: str) -> str:
        """Return the attribute of the source, or else of the nearest element around it."""
        around = self.source, child(self.element, "source"), *self.source.iterancestors()
        return next(filter(None, (x.get(attribute) for x in around)), "")

    def languages(self) -> tuple[str, str]:
        names = (
            ("srcLang", "trgLang") if self.is_version_2 else ("source-language", "target-language")
        )
        target = child(self.element, "target")
        own = "" if target is None else target.get(f"{XML}lang", "")
        return self.inherited(names[0]), self.inherited(names[1]) or own

    def _stated(self, attribute: str) -> str:
        holder = self.element if self.is_version_2 else child(self.element, "target")
        return "" if holder is None else holder.get(attribute, "")

    @cached_property
    def _statuses(self) -> set[str]:
        sides = self.source, self.target, child(self.element, "target")
        elements = *self.source.iterancestors(), *sides, *self.definitions
        return {
            state
            for element in elements
            if element is not None
            for name, value in element.items()
            for state, pattern in _STATUSES.get(name.rpartition("}")[2], {}).items()
            if re.fullmatch(pattern, value.lower())
        }


def segments_in(parent: Any) -> Iterator[Segment]:
    """Yield the segments that have something to translate."""
    scopes: Scopes = {}
    unit = None
    for element in parent.iter("{*}trans-unit", "{*}segment", "{*}ignorable"):
        if (source := child(element, "source")) is None:
            continue
        if element.getparent() is not unit or name_of(element) == "trans-unit":
            unit, scopes = element.getparent(), {}
        definitions = element.findall("{*}seg-defs/{*}seg")
        whole = Segment(element, source, child(element, "target"), definitions, dict(scopes))
        if len(source):
            deque(runs_of(source, scopes), 0)
        for segment in () if name_of(element) == "ignorable" else _by_sentence(whole):
            if _has_content(segment.source) and segment.inherited("translate") != "no":
                yield segment


def _by_sentence(whole: Segment) -> list[Segment]:
    """Divide a unit as its source is marked, unless its translation does not keep to that."""
    original = segmented_source(whole.element)
    if not (sources := sentences_in(original)):
        return [whole]
    targets = {} if whole.target is None else sentences_in(whole.target)
    if targets:
        has_stray_words = _has_words(whole.target, targets) and not _has_words(original, sources)
        if has_stray_words or not targets.keys() <= sources.keys():
            return [whole]
    elif not whole.is_untranslated:
        return [whole]
    # Trados spells the space in the id of a sentence that was split, "2 a", as XML's names do.
    definitions = {x.get("id", "").replace(" ", "_x0020_"): [x] for x in whole.definitions}
    return [
        replace(
            whole,
            source=source,
            target=targets.get(key),
            definitions=definitions.get(key, []),
            sentence=key,
        )
        for key, source in sources.items()
    ]


def segmented_source(element: Any) -> Any:
    segmented = child(element, "seg-source")
    is_usable = segmented is not None and _has_content(segmented)
    return segmented if is_usable else child(element, "source")


def sentences_in(side: Any) -> dict[Any, Any]:
    """Find the outermost marks of sentences, by their ids or, if those do not serve, by place."""
    marks = []
    walk = etree.iterwalk(side, ["start"])
    for _, element in walk:
        if element is not side and element.get("mtype") == "seg":
            marks.append(element)
            walk.skip_subtree()
    by_id = {mark.get("mid"): mark for mark in marks if mark.get("mid")}
    return by_id if len(by_id) == len(marks) else {f"#{n}": x for n, x in enumerate(marks)}


def _has_content(side: Any) -> bool:
    """Tell whether it has text or a code, and not only tags around nothing."""
    is_filled = any(run.text.strip() or run.stand_in.endswith("/>") for run in runs_of(side))
    return is_filled and bool(text_of(side).strip())


def _has_words(side: Any, besides: dict[str, Any] | None = None) -> bool:
    """Tell whether it has a letter or a digit, outside any sentences that are given."""

    def count(element: Any) -> int:
        return sum(sign.isalnum() for run in runs_of(element) for sign in run.text)

    return count(side) > sum(map(count, (besides or {}).values()))
