"""The input of the verbs that answer line for line."""

from collections.abc import Iterable

from seqloom.data.text import tidy
from seqloom.errors import InputError, log


def tidied(lines: Iterable[str]) -> list[str]:
    """Lines from a program, made like those from a file."""
    if isinstance(lines, str):
        raise InputError("expected a list of lines, not one string")
    return [tidy(line.rstrip("\r\n")) for line in lines]


def within_limit(encoded: list[list[int]], limit: int, first_line: int, name: str = "") -> list[list[int]]:
    for number, ids in enumerate(encoded, first_line):
        if len(ids) > limit:
            log.warning("%sline %d has %d tokens; cut to %d", name and f"{name}, ", number, len(ids), limit)
    return [ids[:limit] for ids in encoded]
