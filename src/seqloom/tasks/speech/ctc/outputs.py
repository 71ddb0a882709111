"""Where formatted transcripts go: to standard output, to one file, or to a file each."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, count
from pathlib import Path

from seqloom.errors import InputError
from seqloom.files import writing
from seqloom.tasks.speech.ctc.formats import Format
from seqloom.tasks.speech.ctc.timing import Transcript

Write = Callable[[Transcript], None]


@contextmanager
def open_output(form: Format, place: Path | None) -> Iterator[Write]:
    """For a format that has a suffix, a place without it is a folder."""
    if form.suffix and place and place.suffix.lower() != form.suffix.lower():
        yield _into_folder(form, place)
        return
    with writing(place) if place else nullcontext() as stream:

        def put(text: str) -> None:
            if stream:
                stream.write(text.encode(errors="surrogateescape"))
            else:
                print(text, end="", flush=True)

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


def _into_folder(form: Format, folder: Path) -> Write:
    """Name each file after its utterance or recording. The later of two alike is numbered."""
    taken: set[str] = set()

    def write(transcript: Transcript) -> None:
        stem = re.sub(r"[/\\:]", "_", transcript.utterance or Path(transcript.file).stem)
        names = chain([stem], (f"{stem}-{number}" for number in count(2)))
        name = next(name for name in names if name.casefold() not in taken)
        taken.add(name.casefold())
        if not transcript.error:
            with writing(folder / f"{name}{form.suffix}") as stream:
                stream.write(form.write(transcript).encode())

    return write
