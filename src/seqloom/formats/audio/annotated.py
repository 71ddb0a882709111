"""Long recordings with their annotation files, as clips."""

import glob
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, product
from pathlib import Path

from seqloom.errors import InputError, first_few, log, refuse
from seqloom.files import PathLike
from seqloom.formats.annotations.elan import Medium, read_elan
from seqloom.formats.annotations.subtitles import read_subtitles
from seqloom.formats.annotations.textgrid import read_textgrid
from seqloom.formats.annotations.tiers import (
    Coverage,
    Tier,
    likely_transcripts,
    transcript_tiers,
)
from seqloom.formats.annotations.timed_text import is_timed_text, read_timed_text
from seqloom.formats.audio.samples import Clip
from seqloom.formats.kaldi.locations import Locator
from seqloom.formats.kinds import is_audio
from seqloom.formats.tables.header import Chosen
from seqloom.formats.text import normalise_text, read_lines, read_whole, single_spaced, suffix_of

_SUFFIXES = [".eaf", ".textgrid", ".srt", ".vtt", ".txt"]
"""Of several files for one recording, the one that comes first here is read."""
_MOST_BYTES = 1 << 28
_HEAD_LINES = 10
_OVERLAP = 0.5
"""The seconds, or the share of a short utterance, for which another voice would spoil it."""


def is_annotation(path: str, encoding: str) -> bool:
    if suffix_of(path) != ".txt":
        return suffix_of(path) in _SUFFIXES
    with suppress(InputError):  # its other reader says what is wrong
        return is_timed_text(list(islice(read_lines(path, encoding), _HEAD_LINES)))
    return False


def annotated_clips(
    paths: Iterable[str], locator: Locator, chosen: Chosen, is_for_training: bool
) -> dict[Path, list[Clip]]:
    """List the clips of each recording that the files annotate."""
    clips: dict[Path, list[Clip]] = {}
    read: dict[Path, str] = {}
    problems = []
    for path in sorted(paths, key=lambda path: _SUFFIXES.index(suffix_of(path))):
        try:
            tiers, media = _read(path, locator)
            recording, origin = _recording_of(Path(path), media)
            first = read.setdefault(recording.resolve(), path)
            if first == path:
                clips[recording] = _clips(
                    path, tiers, chosen, recording, origin, locator, is_for_training
                )
            elif suffix_of(first) == suffix_of(path):
                raise InputError(f"{first} and {path} are of one recording; name the one to use")
            else:
                log.info("%s: not read, as %s is of the same recording", path, Path(first).name)
        except InputError as error:
            problems.append(str(error))
    refuse(problems)
    return clips


def _read(path: str, locator: Locator) -> tuple[list[Tier], list[Medium]]:
    locator.find(path, None, "the data")
    suffix = suffix_of(path)
    if suffix == ".eaf":
        return read_elan(path)
    if suffix == ".txt":
        return read_timed_text(list(read_lines(path, locator.encoding)), path), []
    read = read_textgrid if suffix == ".textgrid" else read_subtitles
    return read(read_whole(path, locator.encoding, _MOST_BYTES), path), []


def _recording_of(path: Path, media: Sequence[Medium]) -> tuple[Path, float]:
    """Look where the file says. Then look for that name or its own, beside it and nearby."""
    folder = path.absolute().parent
    for medium in media:
        for place in medium.places:
            if is_audio(place) and os.path.isfile(folder / place):  # noqa: PTH113
                return Path(os.path.normpath(folder / place)), medium.origin
    stems = [(Path(place).stem, medium.origin) for medium in media for place in medium.places]
    stems += [(stem, media[0].origin if media else 0.0) for stem in own_stems(path)]
    for (stem, origin), where in product(dict.fromkeys(stems), ["", "*/", "../", "../*/"]):
        found = sorted(_recordings_called(stem, folder, where), key=_is_compressed)
        if where:  # one that has a file like this beside it is that file's
            found = [x for x in found if not x.with_name(path.name).exists()]
        if len({file.parent for file in found}) > 1:
            raise InputError(
                f"{path}: its recording may be any of {first_few(found)}; put one beside it"
            )
        if found:
            if where:
                log.info("%s: taking %s for its recording", path, found[0])
            return found[0], origin
    raise InputError(
        f"{path}: its recording is not found; put {stems[0][0][:80]}.wav or the like beside it"
    )


def own_stems(path: PathLike) -> list[str]:
    """List the names of the recordings that it may be of: `x.nl` and `x` for `x.nl.srt`."""
    name = Path(path).name
    stem = name[: name.lower().rindex(suffix_of(path))]
    return [stem, re.sub(r"\.[a-zA-Z][a-zA-Z\d]{1,3}(?:[-_]\w{2,4})?$", "", stem)]


def _recordings_called(stem: str, folder: Path, where: str) -> Iterator[Path]:
    with suppress(OSError, ValueError):
        for file in sorted(folder.glob(f"{where}{glob.escape(stem)}.*")):
            if file.stem == stem and is_audio(file):
                yield Path(os.path.normpath(file))


def _is_compressed(recording: Path) -> bool:
    return recording.suffix.lower() not in (".wav", ".flac")


def _clips(
    path: str,
    tiers: list[Tier],
    chosen: Chosen,
    recording: Path,
    origin: float,
    locator: Locator,
    is_for_training: bool,
) -> list[Clip]:
    is_subtitles = suffix_of(path) in (".srt", ".vtt")
    spoken = tiers if is_subtitles else transcript_tiers(tiers, chosen, path)
    file = locator.find(str(recording), None, "the data")
    clips = []
    left_out: dict[str, list[str]] = {}
    for tier in spoken:
        speaker = tier.speaker or (tier.name if len(spoken) > 1 and not is_subtitles else "")
        others = [
            x
            for x in likely_transcripts(tiers)
            if x is not tier and _is_another_voice(x, tier, spoken)
        ]
        voices = Coverage([cue for other in others for cue in other.cues])
        for cue in tier.cues:
            start, end = max(cue.start + origin, 0), cue.end + origin
            if not start < end < math.inf:
                left_out.setdefault("have no times, or end before they begin", []).append(
                    f"{cue.start:g} s"
                )
            elif is_for_training and voices.seconds_in(cue) > _OVERLAP * min(end - start, 1):
                left_out.setdefault("overlap another speaker's", []).append(f"{cue.start:g} s")
            else:
                text = single_spaced(normalise_text(cue.text))
                clips.append(Clip(recording.stem, file, text, start, end, speaker=speaker))
    for fault, times in left_out.items():
        log.warning(
            "%s: left out %d utterances that %s (at %s)", path, len(times), fault, first_few(times)
        )
    return sorted(clips, key=lambda clip: clip.start)


def _is_another_voice(other: Tier, tier: Tier, spoken: list[Tier]) -> bool:
    """A tier that is not read may only be another spelling of the same speech."""
    return other.speaker != tier.speaker if other.speaker and tier.speaker else other in spoken
