"""Finding the files that list a corpus's clips, in a folder or among what a pattern matches."""

import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

from seqloom.errors import InputError, first_few, log
from seqloom.formats.audio.annotated import is_annotation, own_stems
from seqloom.formats.audio.ljspeech import read_ljspeech
from seqloom.formats.audio.segments import RECORDING, TRANSCRIPT, ClipColumns
from seqloom.formats.folders import paths_under
from seqloom.formats.kaldi.locations import find_parts
from seqloom.formats.kinds import TABLES, Kind, is_audio, kind_of
from seqloom.formats.tables import read_table
from seqloom.formats.tables.header import Chosen
from seqloom.formats.text import read_lines, suffix_of

_COMMON_VOICE_SPLITS = ("train.tsv", "dev.tsv", "test.tsv")
LIBRISPEECH = ".trans.txt"
_TEXT_SUFFIXES = (".txt", ".TXT", ".lab")
_SAMPLE_ROWS = 20


def listings_in(path: str, is_for_training: bool, encoding: str, chosen: Chosen) -> list[str]:
    """List the recordings, annotations, tables and Kaldi folders that a path stands for."""
    if split := _common_voice_split(Path(path), is_for_training):
        return split
    parts = find_parts(path, ["wav.scp"], _is_listing)
    if parts == [path] and Path(path).is_dir():
        is_kaldis = any(Path(path).glob("wav.scp*"))
        return parts if is_kaldis else _without_table(path, encoding) or parts
    if parts == [path] and not Path(path).exists():  # a pattern that matches only folders
        folders = (name for name in paths_under(path) if Path(name).is_dir())
        found = (listings_in(name, is_for_training, encoding, chosen) for name in folders)
        return [x for own in found for x in own] or parts
    return parts if parts == [path] else _without_other_tables(parts, path, encoding, chosen)


def _without_other_tables(parts: list[str], path: str, encoding: str, chosen: Chosen) -> list[str]:
    """Leave out the tables of speakers and the like, and the texts that go with recordings.

    Unless its header has a transcript, a table must name a recording that has none otherwise.
    """
    recordings = [name for name in paths_under(path) if is_audio(name)]
    texts = {text: name for name in recordings if (text := text_beside(Path(name)))}
    parts = [part for part in parts if Path(part) not in texts or is_annotation(part, encoding)]
    loose = _without_table(path, encoding)
    annotated = {Path(name).stem for name in loose if not is_audio(name)}
    texts |= {Path(name): name for name in recordings if Path(name).stem in annotated}
    if not texts and not annotated and len(parts) == 1:
        return parts
    listed = {x: _named_under_header(x, encoding, chosen) for x in parts if kind_of(x) in TABLES}
    transcribed = {Path(x).name for own in (texts.values(), *listed.values()) for x in own or ()}
    others = [
        table
        for table, own in listed.items()
        if own is None and transcribed >= _recordings_named_in(table, encoding)
    ]
    if not (kept := [x for x in parts if x not in others] or (loose if texts or annotated else [])):
        return parts  # for their reader to say what is wrong
    if others:
        names = first_few([Path(table).name for table in others])
        log.info("%s: not reading what lists no transcripts of recordings (%s)", path, names)
    return kept


def _named_under_header(table: str, encoding: str, chosen: Chosen) -> list[str] | None:
    """List the recordings of a table, if its header or its layout says that it has clips."""
    columns = ClipColumns(RECORDING | TRANSCRIPT)
    names = []
    with suppress(InputError):
        if spoken := read_ljspeech(Path(table), encoding, columns):
            return [f"{row.cells[0]}.wav" for row in spoken]
        rows = read_table(table, encoding, columns, chosen and chosen[:2])
        names = [row.cells[0] for row in rows]
    return names if columns.found_names else None


def _recordings_named_in(table: str, encoding: str) -> set[str]:
    """Look at the start of a table that may well be faulty, or in another encoding."""
    cells: list[str] = []
    with suppress(InputError):
        if kind_of(table) in (Kind.WORKBOOK, Kind.PARQUET):
            rows = read_table(table, encoding, ClipColumns(RECORDING), [1])
            cells += (row.cells[0] for row in islice(rows, _SAMPLE_ROWS))
        else:
            lines = islice(read_lines(table, "latin-1"), _SAMPLE_ROWS)  # which any bytes are
            cells += (cell for line in lines for cell in re.split(r'[\t,;|"]', line))
    return {Path(cell.strip()).name for cell in cells if is_audio(cell.strip())}


def text_beside(recording: Path) -> Path | None:
    names = (f"{x}{suffix}" for x in (recording.stem, recording.name) for suffix in _TEXT_SUFFIXES)
    return next(filter(Path.is_file, map(recording.with_name, names)), None)


def _without_table(path: str, encoding: str) -> list[str]:
    """List the recordings and their annotations.

    Beside a recording's plain transcript, a TextGrid or subtitles are what a program made of that.
    """
    names = [name for name in paths_under(path) if Path(name).is_file()]
    recordings = [name for name in names if is_audio(name)]
    annotations = [name for name in names if is_annotation(name, encoding)]
    timed = set(map(Path, annotations))
    texts = ((Path(name).stem, text_beside(Path(name))) for name in recordings if annotations)
    transcribed = {stem for stem, text in texts if text and text not in timed}
    unread = [x for x in annotations if suffix_of(x) != ".eaf" and transcribed & {*own_stems(x)}]
    if unread:
        shown = first_few([Path(name).name for name in unread])
        log.info("%s: not reading the annotations of what has a plain transcript (%s)", path, shown)
    return [*recordings, *sorted({*annotations} - {*unread})]


def _is_listing(path: str) -> bool:
    name = Path(path).name.lower()
    is_nemo_manifest = "manifest" in name and kind_of(name) == Kind.JSON
    return kind_of(name) in TABLES or is_nemo_manifest or name.endswith(LIBRISPEECH)


def _common_voice_split(folder: Path, is_for_training: bool) -> list[str]:
    """Choose one table of a Common Voice folder, whose others repeat it or are for testing."""
    if not (folder / "clips").is_dir() or (folder / "wav.scp").exists():
        return []
    splits = [name for name in _COMMON_VOICE_SPLITS if (folder / name).is_file()]
    if len(splits) > 1 and not (is_for_training and splits[0] == "train.tsv"):
        raise InputError(f"{folder} has {' and '.join(splits)}; name one of them")
    if splits:
        log.info("%s: reading %s, and no other table", folder, splits[0])
    return [str(folder / name) for name in splits[:1]]
