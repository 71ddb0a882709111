"""What a run on corrections keeps, so that it can go on without the earlier data."""

from dataclasses import dataclass

from seqloom.data.records import Record

Example = tuple[str, str, str | None]
"""A source, its translation, and the language of that if the settings name it."""


@dataclass(frozen=True)
class Rehearsal(Record):
    file_name = "rehearsal.json"

    corrections: list[Example]
    earlier: list[Example]
    """What the start was trained on, or a sample of it, without the sources that are corrected."""


def by_language(examples: list[Example]) -> dict[str | None, list[tuple[str, str]]]:
    pairs: dict[str | None, list[tuple[str, str]]] = {}
    for source, target, language in examples:
        pairs.setdefault(language, []).append((source, target))
    return pairs
