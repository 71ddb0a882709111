"""Praat's TextGrids."""

from collections.abc import Iterator, Sequence
from typing import Any

from seqloom.errors import InputError, import_extra
from seqloom.formats.annotations.tiers import Cue, Tier


def read_textgrid(content: str, path: str) -> list[Tier]:
    """Take the long or the short text form. A tier of points has no cues."""
    parse = import_extra("praatio.utilities.textgrid_io", "speech").parseTextgridStr
    try:
        tiers = parse("\n".join([*content.splitlines(), ""]))["tiers"]
        intervals: list[Any] = [x["entries"] if x["class"] == "IntervalTier" else [] for x in tiers]
        return [
            Tier(str(tier["name"]), [Cue(float(a), float(b), text) for a, b, text in own])
            for tier, own in zip(tiers, intervals, strict=True)
        ]
    except Exception as error:  # the library raises whatever its parsing runs into
        raise InputError(
            f"{path} is not a whole TextGrid; save it in Praat as a text file"
        ) from error


def textgrid_text(tiers: Sequence[Tier], start: float, end: float) -> str:
    """Write the long form."""
    extent = [f"xmin = {start}", f"xmax = {end}"]
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", *extent]
    lines += ["tiers? <exists>", f"size = {len(tiers)}", "item []:"]
    for number, tier in enumerate(tiers, 1):
        own = ['class = "IntervalTier"', f'name = "{tier.name}"', *extent]
        own += _intervals(tier.cues, start, end)
        lines += [f"    item [{number}]:", *(f"        {line}" for line in own)]
    return "".join(f"{line}\n" for line in lines)


def _intervals(cues: Sequence[Cue], time: float, last: float) -> Iterator[str]:
    """Yield the lines of intervals that leave no gaps."""
    intervals: list[tuple[float, float, str]] = []
    for cue in cues:
        intervals += [(time, cue.start, ""), cue]
        time = cue.end
    intervals = [x for x in (*intervals, (time, last, "")) if x[0] < x[1]]
    yield f"intervals: size = {len(intervals)}"
    for number, (start, end, text) in enumerate(intervals, 1):
        escaped = text.replace('"', '""')
        yield from (f"intervals [{number}]:", f"    xmin = {start}", f"    xmax = {end}")
        yield f'    text = "{escaped}"'
