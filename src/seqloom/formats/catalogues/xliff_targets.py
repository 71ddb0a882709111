"""Writing the targets of XLIFF's segments, with their states and their notes."""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import groupby
from typing import Any

from lxml import etree

from seqloom.formats.catalogues.base import NOTE_AUTHOR
from seqloom.formats.catalogues.markup import (
    XML,
    Scopes,
    TextRun,
    child,
    children,
    exact_text_of,
    is_code,
    runs_of,
)
from seqloom.formats.catalogues.xliff_segments import (
    NEEDS_REVIEW,
    Segment,
    segmented_source,
    sentences_in,
)
from seqloom.formats.messages.filler import Filler
from seqloom.formats.messages.message import Filling, Message

_OPENING = re.compile(r"<\w+>|<(bpt|bx|sc|sm|xSTART).*")  # the last is Angular's
_CLOSING = re.compile(r"</.*|<(ept|ex|ec|em|xCLOSE).*")
"""The stand-ins of the tags that open a stretch of text, and of those that close it."""
_MOST_ENCLOSING = 8
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def whole_message(segment: Segment) -> Message:
    """Return its source as a memory knows it, with a stand-in for every code."""
    unit = _unit_of(segment)
    return Message(
        exact_text_of(segment.source),
        context=unit.get("resname") or unit.get("name") or "",
        key=f"{unit.get('id')} {segment.sentence or segment.element.get('id')}",
        keeps_lines=segment.inherited(f"{XML}space") == "preserve",
    )


def fill_segments(segments: Sequence[Segment], filler: Filler) -> list[Filling]:
    by_element = [list(own) for _, own in groupby(segments, key=lambda segment: segment.element)]
    targets = [target for own in by_element for target in _start_targets(own)]
    fillings: dict[int, Filling] = {}
    wanted: dict[int, tuple[Message, list[TextRun]]] = {}
    for number, (segment, target) in enumerate(zip(segments, targets, strict=True)):
        message = whole_message(segment)
        if (match := filler.memory.recall(message)) and _rearrange(target, match.text):
            fillings[number] = match
        else:
            runs = _runs_to_translate(target, segment.scopes)
            text = "".join(run.stand_in + run.text for run in runs)
            stand_ins = [run.stand_in for run in runs[1:]]
            wanted[number] = replace(message, text=text, stand_ins=stand_ins), runs
    found = filler.fill_for_review([message for message, _ in wanted.values()])
    for (number, (message, runs)), filling in zip(wanted.items(), found, strict=True):
        fillings[number] = filling
        for run, text in zip(runs, message.runs_of(filling.text) or (), strict=False):
            setattr(run.node, run.attribute, _NOT_IN_XML.sub("", text) or None)
    for number, segment in enumerate(segments):
        _mark(segment, fillings[number])
        _add_notes(segment, fillings[number].notes)
    return list(fillings.values())


def _unit_of(segment: Segment) -> Any:
    return segment.element.getparent() if segment.is_version_2 else segment.element


def _mark(segment: Segment, filling: Filling) -> None:
    """In XLIFF 1.2 a unit's sentences share one state, so a match among them approves none."""
    is_approved = not filling.needs_review
    for definition in segment.definitions:  # Trados
        definition.set("conf", "Translated" if is_approved else "Draft")
        definition.set("origin", "tm" if filling.is_recalled else "mt")
    if segment.is_version_2:
        segment.element.set("state", "translated")
        segment.element.attrib.pop("subState", None)
        segment.element.attrib.update({} if is_approved else {"subState": NEEDS_REVIEW})
        return
    state, qualifier = "needs-review-translation", "mt-suggestion"
    if filling.is_recalled and segment.sentence is None:
        state, qualifier = ("translated", "exact-match") if is_approved else (state, "leveraged-tm")
    child(segment.element, "target").attrib.update({"state": state, "state-qualifier": qualifier})


def _add_notes(segment: Segment, lines: Sequence[str]) -> None:
    if not lines:
        return
    unit = _unit_of(segment)
    namespace = segment.element.tag.rpartition("}")[0] + "}" * ("}" in segment.element.tag)
    note = etree.Element(f"{namespace}note")
    note.set("category" if segment.is_version_2 else "from", NOTE_AUTHOR)
    is_one_of_several = segment.sentence is not None or len(children(unit, "segment")) > 1
    start = f"{exact_text_of(segment.source).strip()[:30]}\u2026: " * is_one_of_several
    note.text = start + "; ".join(lines)
    if not segment.is_version_2:
        last = (children(unit, "note") or [child(unit, "target")])[-1]
        note.tail, last.tail = last.tail, unit.text
        last.addnext(note)
        return
    if (notes := child(unit, "notes")) is None:
        notes = etree.Element(f"{namespace}notes")
        notes.tail = unit.text
        next(x for x in unit if str(x.tag).startswith(namespace)).addprevious(notes)
    notes.append(note)


def _rearrange(target: Any, translation: str) -> bool:
    """Write a translation with the target's codes in its own order, if it has just those."""
    codes = [run for run in runs_of(target) if is_code(run)]
    by_stand_in: dict[str, list[Any]] = {}
    for run in codes:
        by_stand_in.setdefault(run.stand_in, []).append(run.node)
    pattern = "|".join(map(re.escape, by_stand_in)) or "(?!)"
    first, *rest = re.split(f"({pattern})", _NOT_IN_XML.sub("", translation))
    if sorted(rest[::2]) != sorted(run.stand_in for run in codes):
        return False
    written = etree.Element("target")
    written.text = first or None
    parents = [("", written)]
    for stand_in, text in zip(rest[::2], rest[1::2], strict=True):
        if stand_in.startswith("</"):
            opening, node = parents.pop()
            if opening != stand_in.replace("/", ""):
                return False
        else:
            parents[-1][1].append(node := deepcopy(by_stand_in[stand_in].pop(0)))
            if not stand_in.endswith("/>"):
                node.text, node.tail, node[:] = text or None, None, []
                parents.append((stand_in, node))
                continue
        node.tail = text or None
    _copied_into(target, written)
    return True


def _start_targets(segments: Sequence[Segment]) -> list[Any]:
    """Give segments of one element targets that are copies of their sources."""
    first = segments[0]
    element = first.element
    original = segmented_source(element)
    if (target := child(element, "target")) is None:
        target = etree.Element(child(element, "source").tag.removesuffix("source") + "target")
        before = original.getprevious()
        target.tail = original.tail
        original.tail = element.text if before is None else before.tail
        original.addnext(target)
        if space := original.get(f"{XML}space"):
            target.set(f"{XML}space", space)
    if first.sentence is None:
        return [_copied_into(target, original)]
    if not (marks := sentences_in(target)):
        marks = sentences_in(_copied_into(target, original))
        for mark in marks.values():
            if mark.get("translate") != "no":
                mark.text, mark[:] = None, []
    outside = {x.get("id") for x in children(target, "x")}
    for segment in segments:
        if segment.sentence not in marks:
            marks[segment.sentence] = _add_sentence(target, segment.source, marks)
        mark = _copied_into(marks[segment.sentence], segment.source)
        for code in children(mark, "x"):
            if code.get("id") in outside:  # Trados may have moved it out of the target's sentence
                code.tag = "moved"
        etree.strip_tags(mark, "moved")
    return [marks[segment.sentence] for segment in segments]


def _add_sentence(target: Any, source: Any, marks: dict[str, Any]) -> Any:
    """Add a mark that the target lacks: after that of the sentence before, with the same gap."""
    mark = deepcopy(source)
    earlier = source.getprevious()
    if earlier is None or (before := marks.get(earlier.get("mid"))) is None:
        target.insert(0 if earlier is None else len(target), mark)
    else:
        mark.tail, before.tail = before.tail, earlier.tail
        before.addnext(mark)
    return mark


def _copied_into(target: Any, source: Any) -> Any:
    target.text = source.text
    target[:] = map(deepcopy, source)
    return target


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
