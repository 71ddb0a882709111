"""Lines of times and text between tabs, as ELAN exports tiers and Audacity labels."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import PureWindowsPath

from seqloom.errors import InputError
from seqloom.formats.annotations.tiers import Cue, Tier
from seqloom.formats.kinds import is_audio

_STYLES = {
    "clock": re.compile(r"\d{1,4}:\d\d:\d\d[.,]\d{1,9}"),
    "seconds": re.compile(r"\d{1,9}[.,]\d{1,18}"),
    "milliseconds": re.compile(r"\d{1,12}"),
}
_TIME_COLUMN = re.compile(r"(Begin Time|End Time|Duration)\b.*")
_FILE_COLUMNS = ("File", "File Path")
_BESIDE_ROWS = ('"#file:', "#file:", "\\\t")  # where ELAN's is from, and Audacity's frequencies


def is_timed_text(lines: Sequence[str]) -> bool:
    """Go by a file's first lines. A table that names recordings is something else."""
    rows = [cells for _, cells in _rows(lines)]
    if not rows or any(is_audio(cell) for cells in rows for cell in cells):
        return False
    return bool(_TIME_COLUMN.fullmatch(rows[0][0]) or _times_in(rows[0]))


def read_timed_text(lines: Sequence[str], path: str) -> list[Tier]:
    """A row has a tier, a participant, times and a text; or, below a header, each tier's text."""
    rows = _rows(lines)
    header = rows.pop(0)[1] if _TIME_COLUMN.fullmatch(rows[0][1][0]) else []
    width = len([*takewhile(_TIME_COLUMN.fullmatch, header)])
    found = filter(None, (_times_in(cells) for _, cells in rows))  # a text may be a number too
    places = range(width) if header else min(found, key=len)
    tiers: dict[tuple[str, str], list[Cue]] = defaultdict(list)
    for number, cells in rows:
        if not (times := _begin_and_end(cells[places.start : places.stop])):
            raise InputError(f"{path}, line {number}: expected a begin time and an end time")
        if header:
            texts = {
                (x, ""): text
                for x, text in zip(header[width:], cells[width:], strict=False)
                if x not in _FILE_COLUMNS
            }
        else:
            name, participant, *_ = *cells[: places.start], "", ""
            texts = {(name or "text", participant): "".join(cells[places.stop :][:1])}
        for tier, text in texts.items():
            cues = tiers[tier]
            if header and cues and cues[-1].text == text and cues[-1].end >= times[0]:
                cues[-1] = cues[-1]._replace(end=max(times[1], cues[-1].end))  # beside its words
            elif text:
                cues.append(Cue(*times, text))
    if (
        len(
            {
                PureWindowsPath(x).name
                for _, cells in rows
                for x in cells
                if x.lower().endswith(".eaf")
            }
        )
        > 1
    ):
        raise InputError(f"{path} is the export of several files; give their .eaf files instead")
    return [Tier(name, cues, participant) for (name, participant), cues in tiers.items()]


def _rows(lines: Sequence[str]) -> list[tuple[int, list[str]]]:
    return [
        (number, [cell.strip() for cell in line.split("\t")])
        for number, line in enumerate(lines, 1)
        if line.strip() and not line.startswith(_BESIDE_ROWS)
    ]


def _style_of(cell: str) -> str:
    return next((name for name, style in _STYLES.items() if style.fullmatch(cell)), "")


def _times_in(cells: list[str]) -> range:
    """Find the cells of times. They come first, or after a tier and perhaps a participant, and the
    text follows them."""
    for start in range(3):
        count = len([*takewhile(_style_of, cells[start:-1])])
        if _begin_and_end(cells[start : start + count]):
            return range(start, start + count)
    return range(0)


def _begin_and_end(cells: list[str]) -> tuple[float, float] | None:
    """Each time may be there in several styles."""
    style = _style_of(cells[0]) if cells else ""
    times = [cell.replace(",", ".") for cell in cells if style and _style_of(cell) == style][:2]
    if len(times) < 2:
        return None
    unit = 1000 if style == "milliseconds" else 1
    begin, end = (
        sum(float(x) * 60**n for n, x in enumerate(time.split(":")[::-1])) / unit for time in times
    )
    return begin, end
