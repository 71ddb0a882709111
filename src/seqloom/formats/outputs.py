"""Writing what a user asks for, to the place that they name, without losing what is there.

A run's own files do not come this way: `files` replaces those.
"""

import filecmp
import gzip
import os
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from seqloom.errors import InputError, log
from seqloom.files import PathLike, flush, remove
from seqloom.formats.kinds import holds_sound, is_audio
from seqloom.formats.text import COMPRESSIONS
from seqloom.terminal import guarded

STANDARD_STREAM = "-"
"""As an output it means standard output, and as an input standard input."""

BACKUP_SUFFIX = ".bak"

Inputs = Iterable[PathLike | None]
Original = bytes | os.stat_result | None


@contextmanager
def writing(
    place: PathLike,
    inputs: Inputs = (),
    *,
    overwrite: bool = False,
    adds_to: Original = None,
    seekable: bool = False,
    is_recording: bool = False,
) -> Iterator[IO[bytes]]:
    """Yield a stream to an output. Enter this before the work, since it may refuse the place.

    A file changes only once all is written, and one that had other contents is first renamed to
    NAME.bak. A device, a pipe, or a file that the shell has opened for us is written to as it is.

    Args:
        place: The file, or a link to it.
        inputs: The files that the command reads, none of which may be the output.
        overwrite: Keep no backup.
        adds_to: Contents that the new ones only add to, and which so need no backup. For a
            file that may be large, its status when it was read stands for them.
        seekable: Make the stream one that can seek, wherever it leads.
        is_recording: What is written is itself sound, as in a download, so it may have such a name.
    """
    if not is_recording:
        check_output(place, inputs)
    path = Path(place)
    if path.is_dir():
        raise InputError(f"cannot write {place}: it is a folder; name a file in it")
    if not is_stream(place):
        with _naming_failure(place), _replacing_file(path, overwrite, adds_to) as file:
            yield file
    elif seekable:
        with _open_stream(place) as stream, TemporaryFile() as file:
            yield file
            file.seek(0)
            shutil.copyfileobj(file, stream)
    else:
        with _open_stream(place) as stream:
            yield stream


@contextmanager
def writing_folder(place: PathLike) -> Iterator[Path]:
    """Yield a folder to fill, whose files then go to a place that is empty or not yet there."""
    path = Path(os.path.realpath(place))
    # A folder that is there must stay, as it may be a mount point or the working folder.
    partial = _partial_in(path if path.is_dir() else path.parent)
    with _naming_failure(place):
        if path.exists() and (not path.is_dir() or any(path.glob("[!.]*"))):
            raise InputError(f"{path} exists and is not an empty folder; choose another place")
        partial.mkdir(parents=True)
        try:
            yield partial
            for written in (*partial.rglob("*"), partial):
                flush(written)
            if partial.parent == path:
                for entry in sorted(partial.iterdir()):
                    keep_backup(path / entry.name)  # it may have come since
                    entry.rename(path / entry.name)
            else:
                partial.rename(path)
            flush(partial.parent)
        finally:
            remove(partial)


def compressing(stream: IO[bytes], place: PathLike) -> AbstractContextManager[Any]:
    """Compress what goes to an output if its name says so, to the same bytes every time."""
    suffix = Path(place).suffix.lower()
    if suffix == ".gz":
        return gzip.GzipFile("", "wb", fileobj=stream, mtime=0)
    return (
        COMPRESSIONS[suffix].open(stream, "wb") if suffix in COMPRESSIONS else nullcontext(stream)
    )


def check_output(place: PathLike, inputs: Inputs = ()) -> None:
    """Refuse an output that is an input or a recording, under whatever name."""
    name = "standard output" if place == STANDARD_STREAM else place
    if output := _identity(place, sys.stdout):
        for given in filter(None, inputs):
            if _identity(given, sys.stdin) == output:
                read_as = "standard input" if given == STANDARD_STREAM else given
                raise InputError(
                    f"the output, {name}, is also an input ({read_as}); write to another file"
                )
    path = Path(os.path.realpath(place))
    is_recording = (is_audio(path) and not path.is_dir()) or holds_sound(path)
    if place != STANDARD_STREAM and is_recording:
        raise InputError(f"the output, {name}, names a recording; write to another file")


def is_stream(place: PathLike) -> bool:
    """Tell whether an output is written to as it is, and not replaced."""
    path = Path(place)
    is_special = path.exists() and not path.is_file() and not path.is_dir()
    return place == STANDARD_STREAM or is_special or _open_descriptor(path) is not None


def keep_backup(path: Path) -> None:
    """Rename whatever is there to NAME.bak or, if that is taken, to NAME.2.bak and so on."""
    if not os.path.lexists(path):
        return
    stems = chain([path.name], (f"{path.name}.{number}" for number in count(2)))
    backups = (path.with_name(stem + BACKUP_SUFFIX) for stem in stems)
    backup = path.rename(next(name for name in backups if not os.path.lexists(name)))
    log.info("what was in %s is kept in %s", path, backup.name)


@contextmanager
def _replacing_file(path: Path, overwrite: bool, adds_to: Original) -> Iterator[IO[bytes]]:
    if path.is_symlink():
        path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial_in(path.parent)
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.is_file() and not overwrite:
            filecmp.clear_cache()
            if not _is_still(path, adds_to) and not filecmp.cmp(path, partial, shallow=False):
                keep_backup(path)
        partial.replace(path)
        flush(path.parent)
    finally:
        remove(partial)


def _is_still(path: Path, original: Original) -> bool:
    if isinstance(original, os.stat_result):
        now = path.stat()
        return (now.st_size, now.st_mtime_ns) == (original.st_size, original.st_mtime_ns)
    return original is not None and path.read_bytes() == original


@contextmanager
def _open_stream(place: PathLike) -> Iterator[IO[bytes]]:
    sys.stdout.flush()
    if place == STANDARD_STREAM:
        yield sys.stdout.buffer
        sys.stdout.flush()
        return
    # Opened anew, a file that the shell has redirected to would lose its place.
    descriptor = _open_descriptor(Path(place))
    with Path(place).open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb") as x:
        yield guarded(x)


def _open_descriptor(path: Path) -> int | None:
    """Find the descriptor of ours that a path such as /dev/stdout or /dev/fd/3 leads to."""
    for descriptor in 1, 2, *([int(path.name)] if path.name.isdecimal() else []):
        with suppress(OSError, OverflowError):
            if path.is_file() and os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _identity(place: PathLike, standard: IO[str]) -> tuple[int, int] | None:
    """Return what all the names of an ordinary file share, or None for anything else."""
    with suppress(OSError, ValueError, AttributeError):
        where = standard.fileno() if place == STANDARD_STREAM else place
        if os.path.isfile(where):  # noqa: PTH113
            status = os.stat(where)  # noqa: PTH116
            return status.st_dev, status.st_ino
    return None


def _partial_in(folder: Path) -> Path:
    return folder / f".seqloom-{uuid.uuid4().hex}.partial"


@contextmanager
def _naming_failure(place: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {place}: {error.strerror or error}") from error
