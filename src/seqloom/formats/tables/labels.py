"""What a table's label cells hold: a class, several labels, or a number."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from seqloom.errors import InputError
from seqloom.formats.text import single_spaced

LabelKind = Literal["class", "several", "number"]

_WHOLE_NUMBER = re.compile(r"\+?(-?\d+)(?:[.,]00?)?")
_NUMBER = re.compile(r"[+-]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:e[+-]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
_LIST = re.compile(r"""\[\s*(?:["'\d].*|.*,.*)?\]|[({]["'].*[)}]""", re.DOTALL)
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_JOINT = re.compile("[,;|]")


def plain_label(label: str) -> str:
    """Fold the ways in which one label is written: `Positive` and `positive`, `1.0` and `1`."""
    number = _WHOLE_NUMBER.fullmatch(label)
    return number[1] if number else single_spaced(label).casefold()


def is_whole_number(label: str) -> bool:
    return bool(_WHOLE_NUMBER.fullmatch(label))


def number_in(cell: str) -> float | None:
    """Read a number, which may have a decimal comma."""
    number = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else math.inf
    return number if math.isfinite(number) else None


def may_have_thousands(cells: Sequence[str]) -> str | None:
    """Return a number whose comma may set off thousands, if no other shows what commas mean."""
    with_commas = [cell for cell in cells if "," in cell]
    return with_commas[0] if with_commas and all(map(_THOUSANDS.fullmatch, with_commas)) else None


def labels_in(cell: str) -> list[str]:
    """Read labels that are joined, or are a list as JSON, Python or NumPy writes one."""
    if not _LIST.fullmatch(cell) and cell[:1] + cell[-1:] != "[]":
        labels = _JOINT.split(cell)
    else:
        inside = cell[1:-1]
        labels = [x or y for x, y in _QUOTED.findall(inside)]
        labels = labels or re.split("," if "," in inside else r"\s", inside)
        with suppress(ValueError, RecursionError):
            labels = list(map(str, json.loads(cell)))
    return [label.strip() for label in labels if label.strip()]


def kind_of_labels(cells: Sequence[str], where: str) -> LabelKind:
    """Tell the kind from a column's different cells."""
    if lists := [labels_in(cell) for cell in cells if _LIST.fullmatch(cell)]:
        items = {x.lower() for labels in lists for x in labels} - {"true", "false"}
        if min(map(len, lists)) > 1 and all(number_in(x) in (0, 1) for x in items):
            raise InputError(f"{where}: its labels are lists of flags; list the labels that hold")
        if len(lists) > 1 or len(cells) == 1:
            return "several"
    alone = {plain_label(cell) for cell in cells if not _JOINT.search(cell)}
    joined = [cell for cell in cells if _JOINT.search(cell) and not is_whole_number(cell)]
    of_others = [cell for cell in joined if alone.issuperset(map(plain_label, labels_in(cell)))]
    numbers = [cell for cell in cells if number_in(cell) is not None]
    has_fractions = 2 * len(numbers) > len(cells) and not all(map(is_whole_number, numbers))
    if of_others and 2 * len(of_others) >= len(joined):
        if has_fractions and set(joined) <= set(numbers):
            raise InputError(
                f"{where}: {of_others[0]!r} may be a number or two labels; set "
                "data.label_kind=number or data.label_kind=several"
            )
        return "several"
    return "number" if has_fractions else "class"
