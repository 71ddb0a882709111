"""A table's columns of clips, and among them those that say when a segment begins and ends."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from seqloom.errors import InputError
from seqloom.formats.kinds import is_audio
from seqloom.formats.tables import Columns

_PATHS = ("path", "audio path", "file name", "filename", "file", "wav", "audio")
RECORDING = {"recording": (*_PATHS, "audio filepath", "wav filename")}
TRANSCRIPT = {"transcript": ("text", "transcript", "transcription", "sentence", "label")}

_SPEAKER = ("speaker", "speaker id", "client id")
_NAMES = {
    "start": "start|begin|beginning|beg|onset|from|tmin|xmin|t0|stime|tbeg",
    "end": "end|stop|finish|to|until|tmax|xmax|t1|etime",
    "offset": "offset",
    "duration": "duration|dur|length|len",
}
_UNITS = {
    "milliseconds": "ms|msec|msecs|millis|milliseconds",
    "samples": "sample|samples",
    "minutes": "min|mins|minutes",
    "frames": "frame|frames",
}
_PER_SECOND = {"milliseconds": 1000, "minutes": 1 / 60}
_FILLER = re.compile(
    r"\b(?:t|time|times|timestamp|ts|tc|at|pos|position|point|segment|seg|utterance|utt|clip|"
    r"audio|speech|s|sec|secs|second|seconds|(?:hh? )?mm ss(?: ms| msec)?|ss msec|in)\b"
)
_WORD = re.compile(r"[A-Z]?[a-z]+\d?|[A-Z]+\d?")
_NUMBER = re.compile(r"[\d.,-]|$")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:\.\d*)?)")


class ClipColumns(Columns):
    """After the roles' cells come the speaker's, the start's, the end's and the duration's."""

    def __init__(self, roles: Mapping[str, Sequence[str]]) -> None:
        super().__init__(roles, [_SPEAKER])
        self.names: Sequence[str] = ()
        """The header, or the fields, of the row that was last read."""

    def locate(self, names: Sequence[str]) -> list[int] | None:
        """The cell `a.wav` is a recording, though it could pass for the nested field `wav`."""
        return None if any(map(is_audio, names)) else super().locate(names)

    def is_known(self, name: str) -> bool:
        """Where the user has chosen the columns of times, a row without a number is a header."""
        is_a_name = "start" in self.roles and not _NUMBER.match(name)
        return not is_audio(name) and (is_a_name or super().is_known(name))

    def locate_further(self, names: Sequence[str]) -> list[int | None]:
        self.names = names
        return [*super().locate_further(names), *_places_of_times(tuple(names))]

    @property
    def has_unknown_pair(self) -> bool:
        """Whether two more columns could be a start and an end."""
        known = ClipColumns(RECORDING | TRANSCRIPT | {"speaker": _SPEAKER}).is_known
        return sum(not known(name) for name in self.names) >= 2

    @property
    def names_of_times(self) -> list[str]:
        return ["" if x is None else self.names[x] for x in _places_of_times(tuple(self.names))]


def parse_stretch(
    cells: Sequence[str], names: Sequence[str], rate: Callable[[], int], where: str
) -> tuple[float, float | None]:
    """Read a start, an end and a duration. A duration without a start is the whole recording's."""
    start, end, duration = cells

    def seconds(place: int) -> float:
        with suppress(ValueError):
            if 0 <= (value := _seconds(cells[place], names[place], rate)) < math.inf:
                return value
        raise InputError(
            f"{where}: {names[place] or 'the time'} is {cells[place][:40]!r}; write a time from 0 "
            "as 62.5 or 0:01:02.5, or rename a column that is not a time in the recording"
        )

    first = seconds(0) if start else 0.0
    if end not in ("", "-1", "-1.0"):
        if seconds(1) <= first:
            raise InputError(f"{where}: its end, {end}, is not after its start, {start or 0}")
        return first, seconds(1)
    return first, first + length if start and duration and (length := seconds(2)) else None


def _seconds(cell: str, name: str, rate: Callable[[], int]) -> float:
    cell = cell.replace(",", ".")
    if clock := _CLOCK.fullmatch(cell):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    if cell.endswith("s"):
        return float(cell[:-2]) / 1000 if cell.endswith("ms") else float(cell[:-1])
    unit = _meaning(name)[1]
    if unit == "frames":
        raise ValueError(unit)  # of no known length
    return float(cell) / (rate() if unit == "samples" else _PER_SECOND.get(unit, 1))


@lru_cache(64)
def _places_of_times(names: tuple[str, ...]) -> list[int | None]:
    """An offset is the start, as in NeMo, unless it goes with an onset. Seconds are preferred."""
    by_unit = sorted(range(len(names)), key=lambda place: bool(_meaning(names[place])[1]))
    places = {_meaning(names[place])[0]: place for place in reversed(by_unit)}
    if "offset" in places:
        places.setdefault("end" if "start" in places else "start", places["offset"])
    return [places.get(role) for role in ("start", "end", "duration")]


@lru_cache(1024)
def _meaning(name: str) -> tuple[str, str]:
    """Find the role and the unit in a name such as `startMs` or `Begin Time - hh:mm:ss.ms`."""
    plain = " ".join(_WORD.findall(name[:100])).lower()
    # The keys of JSON have lost their capitals.
    plain = re.sub(r"\b(t?)(start|begin|end|stop|offset|duration)(time| offset)?", r"\2 ", plain)
    words = _FILLER.sub(" ", plain.strip()).split()
    units = [unit for unit, own in _UNITS.items() for word in words if word in own.split("|")]
    roles = [role for role, own in _NAMES.items() for word in words if word in own.split("|")]
    is_a_time = len(roles) == 1 and len(words) == 1 + len(units)
    return roles[0] if is_a_time else "", units[0] if units else ""
