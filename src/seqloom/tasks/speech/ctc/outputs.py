"""Where formatted transcripts go: to standard output, to one file, or to a file each."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path

from seqloom.errors import InputError
from seqloom.files import PathLike
from seqloom.outputs import is_stream, writing
from seqloom.tasks.speech.ctc.formats import Format
from seqloom.tasks.speech.ctc.timing import Transcript

Write = Callable[[Transcript], None]


@contextmanager
def open_output(form: Format, place: PathLike, overwrite: bool) -> Iterator[Write]:
    """For a format that has a suffix, a place without it is a folder, unless it is a stream."""
    if form.suffix and Path(place).suffix.lower() != form.suffix.lower() and not is_stream(place):
        if Path(place).is_file():
            raise InputError(f"{place} is a file; give --output a folder, or a {form.suffix} file")
        yield _into_folder(form, Path(place), overwrite)
        return
    with writing(place, overwrite=overwrite) as stream:

        def put(text: str) -> None:
            stream.write(text.encode(errors="surrogateescape"))
            stream.flush()

        if form.suffix:
            yield from _only_one(form, put)
        else:
            put(form.header)
            yield lambda transcript: put(form.write(transcript))


def _only_one(form: Format, put: Callable[[str], None]) -> Iterator[Write]:
    """Hold the transcript back until it is known to be the only one, and sound."""
    held: list[Transcript] = []

    def hold(transcript: Transcript) -> None:
        if held:
            raise InputError(f"each recording needs a {form.suffix} file; give --output a folder")
        if transcript.error:
            raise InputError(transcript.error)
        held.append(transcript)

    yield hold
    put("".join(map(form.write, held)))


def _into_folder(form: Format, folder: Path, overwrite: bool) -> Write:
    """Name each file after its utterance or recording. The later of two alike is numbered."""
    taken: set[str] = set()

    def write(transcript: Transcript) -> None:
        stem = re.sub(r"[/\\:]", "_", transcript.utterance or Path(transcript.file).stem)
        names = chain([stem], (f"{stem}-{number}" for number in count(2)))
        name = next(name for name in names if name.casefold() not in taken)
        taken.add(name.casefold())
        if not transcript.error:
            with writing(folder / f"{name}{form.suffix}", overwrite=overwrite) as stream:
                stream.write(form.write(transcript).encode())

    return write
