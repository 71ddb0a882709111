"""ELAN's annotation files."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from lxml import etree

from seqloom.errors import InputError
from seqloom.formats.annotations.tiers import Cue, Tier
from seqloom.formats.catalogues.markup import parsing, refuse_entities
from seqloom.formats.text import open_bytes
from seqloom.terminal import printable

_SCHEMA = {
    "{http://www.w3.org/2001/XMLSchema-instance}noNamespaceSchemaLocation": "http://www.mpi.nl/tools/elan/EAFv3.0.xsd"
}
_NO_DATE = "1970-01-01T00:00:00Z"  # so that the same transcript makes the same file
_NOT_IN_XML = re.compile("[\ud800-\udfff\ufffe\uffff\0-\x08\x0b-\x1f]")

_Span = tuple[float, float]


class Medium(NamedTuple):
    """A recording as a file names it."""

    places: list[str]
    origin: float = 0.0
    """The time in it at which the annotations' own begins."""


def read_elan(path: str) -> tuple[list[Tier], list[Medium]]:
    """Return its tiers, and its recordings with those of sound alone first."""
    with open_bytes(path) as stream, parsing(stream, path) as options:
        root = etree.parse(stream, etree.XMLParser(**options)).getroot()
    refuse_entities(root, path)
    if root.tag != "ANNOTATION_DOCUMENT":
        raise InputError(f"{path} is not a file of ELAN")
    spans = _spans(root, path)
    media = sorted(
        root.iter("MEDIA_DESCRIPTOR"), key=lambda x: "audio" not in x.get("MIME_TYPE", "")
    )
    return [_tier(x, spans) for x in root.iter("TIER")], [_medium(x, path) for x in media]


def _seconds(element: Any, attribute: str, path: str) -> float:
    if not re.fullmatch(r"-?\d{1,12}", value := element.get(attribute, "0").strip()):
        raise InputError(f"{path}, line {element.sourceline}: {attribute} is not in milliseconds")
    return int(value) / 1000


def _medium(element: Any, path: str) -> Medium:
    urls = filter(None, map(element.get, ["RELATIVE_MEDIA_URL", "MEDIA_URL"]))
    places = [re.sub(r"^file:/*(?=/|\w:|\.)", "", x).replace("\\", "/") for x in urls]
    return Medium(
        [y for x in places for y in (x, unquote(x))], _seconds(element, "TIME_ORIGIN", path)
    )


def _spans(root: Any, path: str) -> dict[str, _Span]:
    """Time each annotation. One that refers to another has its times, and so do the parts of a
    division that has no times inside it."""
    slots = {
        x.get("TIME_SLOT_ID"): _seconds(x, "TIME_VALUE", path) if x.get("TIME_VALUE") else None
        for x in root.iter("TIME_SLOT")
    }
    spans: dict[str, _Span] = {}
    for tier in root.iter("TIER"):
        start, previous, waiting = None, None, list[str]()
        for x in tier.iter("ALIGNABLE_ANNOTATION"):
            first, last = (x.get(f"TIME_SLOT_REF{n}") for n in (1, 2))
            if first not in slots or last not in slots:
                raise InputError(
                    f"{path}, line {x.sourceline}: it names a time slot that is not there"
                )
            if slots[first] is not None or first != previous:
                start, waiting = slots[first], []
            waiting.append(x.get("ANNOTATION_ID"))
            if start is not None and (end := slots[last]) is not None:
                spans |= dict.fromkeys(waiting, (start, end))
            previous = last
    children = defaultdict(list)
    for x in root.iter("REF_ANNOTATION"):
        children[x.get("ANNOTATION_REF")].append(x.get("ANNOTATION_ID"))
    parents = list(spans)
    for parent in parents:
        own = children.pop(parent, [])
        spans |= dict.fromkeys(own, spans[parent])
        parents += own
    return spans


def _tier(element: Any, spans: dict[str, _Span]) -> Tier:
    texts = defaultdict(list)
    for x in element.iter("ALIGNABLE_ANNOTATION", "REF_ANNOTATION"):
        if text := "".join(x.itertext()).strip():
            texts[spans.get(x.get("ANNOTATION_ID"))].append(text)
    untimed = [Cue(0, 0, text) for text in texts.pop(None, [])]
    return Tier(
        element.get("TIER_ID", ""),
        [Cue(*span, " ".join(own)) for span, own in texts.items() if span] + untimed,
        element.get("PARTICIPANT", "").strip(),
        element.get("LINGUISTIC_TYPE_REF", ""),
        is_dependent=bool(element.get("PARENT_REF")),
    )


def elan_text(tiers: Sequence[Tier], recording: Path) -> str:
    """ELAN looks for the recording where it is now, and then beside the file."""
    add = etree.SubElement
    root = etree.Element(
        "ANNOTATION_DOCUMENT", _SCHEMA, AUTHOR="", DATE=_NO_DATE, FORMAT="3.0", VERSION="3.0"
    )
    add(
        add(root, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds"),
        "MEDIA_DESCRIPTOR",
        MEDIA_URL=recording.absolute().as_uri(),
        MIME_TYPE="audio/x-wav" if recording.suffix.lower() == ".wav" else "audio/*",
        RELATIVE_MEDIA_URL=f"./{quote(recording.name, errors='replace')}",
    )
    order = add(root, "TIME_ORDER")
    numbers = count(1)
    slots: list[tuple[int, str]] = []
    for tier in tiers:
        element = add(root, "TIER", LINGUISTIC_TYPE_REF="default-lt", TIER_ID=tier.name)
        for cue, number in zip(tier.cues, numbers, strict=False):
            own = {f"TIME_SLOT_REF{n}": f"ts{2 * number + n - 2}" for n in (1, 2)}
            slots += zip(
                (round(1000 * cue.start), round(1000 * cue.end)), own.values(), strict=True
            )
            annotation = add(
                add(element, "ANNOTATION"), "ALIGNABLE_ANNOTATION", own, ANNOTATION_ID=f"a{number}"
            )
            add(annotation, "ANNOTATION_VALUE").text = _NOT_IN_XML.sub(
                "\ufffd", printable(cue.text)
            )
    for milliseconds, name in sorted(slots):
        add(order, "TIME_SLOT", TIME_SLOT_ID=name, TIME_VALUE=str(milliseconds))
    add(root, "LINGUISTIC_TYPE", LINGUISTIC_TYPE_ID="default-lt", TIME_ALIGNABLE="true")
    return etree.tostring(root, encoding="UTF-8", xml_declaration=True, pretty_print=True).decode()
