"""Finding Kaldi's inputs: folders, paths, `-` and `command |`. Only this module runs the last."""

import glob
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import IO, Self

from seqloom.errors import InputError, refuse
from seqloom.files import digest
from seqloom.formats.folders import paths_under
from seqloom.formats.text import COMPRESSIONS, open_bytes, read_lines


class InputFile:
    """Stands for an input that has been located, and can be read any number of times."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        """What to call it in messages."""
        self.path = path
        """An ordinary, uncompressed file with its content."""

    def digest(self, of_file: Callable[[Path], str]) -> str:
        return of_file(self.path)


class _DeferredCommand(InputFile):
    """Runs only if its output is needed. That may be random, as with sox's dither, so the command
    is known by its text and by the files that it names."""

    _running = Lock()  # lanes may come to two segments of one recording at once

    def __init__(self, command: str, run: Callable[[], Path]) -> None:
        self.name = command
        self._run = cache(run)

    @property
    def path(self) -> Path:  # type: ignore[override]
        with self._running:
            return self._run()

    def digest(self, of_file: Callable[[Path], str]) -> str:
        words = self.name.split()
        text = self.name.replace(os.sep, "/")  # `shlex` would drop the backslashes of Windows
        with suppress(ValueError):  # the shell will say what is wrong with its quotes
            words = shlex.split(text.replace("|", " ").replace("<", " "))
        words = [os.path.expanduser(os.path.expandvars(word)) for word in words]  # noqa: PTH111
        named = (x for word in words for x in (word, *sorted(glob.glob(word))))  # noqa: PTH207
        digests = [of_file(Path(name)) for name in named if os.path.isfile(name)]  # noqa: PTH113
        return hashlib.sha256(json.dumps([self.name, digests]).encode()).hexdigest()


def is_command(location: str) -> bool:
    return location.startswith("|") or location.endswith("|")


def vet_command(command: str, allowed: bool, where: str) -> None:
    """Refuse a shell command unless the user has allowed commands."""
    if not allowed:
        raise InputError(
            f"{where}: {command!r} is a command; "
            "if you trust it, add data.allow_commands=true to the command line"
        )


class Locator:
    """Finds inputs, and remembers them so that their content can be told again later."""

    def __init__(self, allow_commands: bool, encoding: str) -> None:
        self.allow_commands = allow_commands
        self.encoding = encoding
        self._inputs: dict[tuple[str, Path | None], InputFile] = {}
        self._spool: TemporaryDirectory[str] | None = None
        self._copies = count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Delete the copies that were made of compressed files and of commands' output."""
        if self._spool:
            self._spool.cleanup()

    def find(
        self, location: str, listed_in: Path | None, where: str, defer: bool = False
    ) -> InputFile:
        """Locate a file, read standard input or run a command, only once for each location.

        A relative path is tried from the working folder, then from the folder of the file that
        lists it, then from that folder's parent. With `defer`, a command waits until it is read.
        """
        key = (location, listed_in)
        if key not in self._inputs:
            self._inputs[key] = self._fetch(location.strip(), listed_in, where, defer)
        return self._inputs[key]

    def table(self, file: InputFile) -> Iterator[tuple[str, str, str]]:
        """Yield the key, the rest and the whereabouts of each line of a text table.

        Blank lines are skipped, and repeated keys are reported at the end.
        """
        first_lines: dict[str, int] = {}
        problems = []
        for number, line in enumerate(read_lines(file.path, self.encoding, compose=False), 1):
            fields = line.split(maxsplit=1)
            if not fields:
                continue
            key = fields[0]
            rest = fields[1].strip() if len(fields) > 1 else ""
            where = f"{file.name}, line {number}"
            if key in first_lines:
                problems.append(f"{where}: {key} is on line {first_lines[key]} already")
            else:
                first_lines[key] = number
            yield key, rest, where
        refuse(problems)

    @property
    def names(self) -> list[str]:
        """The inputs so far. Standard input is `-`."""
        return [x if x == "-" else source.name for (x, _), source in self._inputs.items()]

    def sources(self) -> dict[str, str]:
        """Return the digest of each input so far, by name."""
        of_file = cache(digest)
        return {source.name: source.digest(of_file) for source in self._inputs.values()}

    def _fetch(self, location: str, listed_in: Path | None, where: str, defer: bool) -> InputFile:
        if is_command(location):
            vet_command(location, self.allow_commands, where)
            run = partial(self._run, location, where)
            return _DeferredCommand(location, run) if defer else InputFile(location, run())
        if location == "-" and listed_in is None:
            return InputFile("standard input", self._temporary_copy(sys.stdin.buffer))
        path = _look_for(location, listed_in, where)
        if path.is_file() and path.suffix.lower() not in COMPRESSIONS:
            return InputFile(str(path), path)
        with open_bytes(path) as stream:
            return InputFile(str(path), self._temporary_copy(stream))

    def _run(self, command: str, where: str) -> Path:
        copy = self._temporary_path()
        with copy.open("wb") as output:
            status = subprocess.call(command.strip("|"), shell=True, stdout=output)
        if status:
            raise InputError(f"{where}: the command {command!r} failed with status {status}")
        return copy

    def _temporary_copy(self, stream: IO[bytes]) -> Path:
        copy = self._temporary_path()
        with copy.open("wb") as output:
            shutil.copyfileobj(stream, output)
        return copy

    def _temporary_path(self) -> Path:
        if self._spool is None:
            self._spool = TemporaryDirectory(prefix="seqloom-")
        return Path(self._spool.name, str(next(self._copies)))


def find_parts(path: str, tables: Collection[str], is_listing: Callable[[str], bool]) -> list[str]:
    """List the Kaldi data folders, and the files that list utterances, that a path stands for.

    A data folder has one of the `tables`. In any other folder, a file must pass `is_listing`.
    Where there is nothing to find the path itself is returned, for its reader to refuse.
    """

    def is_data_folder(name: str) -> bool:
        files = (Path(name, table + suffix) for table in tables for suffix in ("", *COMPRESSIONS))
        return any(file.is_file() for file in files)

    is_folder = Path(path).is_dir()
    if is_data_folder(path) or (Path(path).exists() and not is_folder):
        return [path]
    parts: list[str] = []
    data_folders: list[str] = []
    for name in paths_under(path):
        if any(Path(name).is_relative_to(folder) for folder in data_folders):
            continue  # such as the copies that Kaldi keeps in a data folder's split4/
        if Path(name).is_dir() and is_data_folder(name):
            data_folders.append(name)
            parts.append(name)
        elif (not is_folder or is_listing(name)) and Path(name).is_file():
            parts.append(name)
    return parts or [path]


def _look_for(location: str, listed_in: Path | None, where: str) -> Path:
    """Try a path from each folder in turn, as written and then as Windows may have meant it."""
    listing_folders = listed_in.absolute().parents[:2] if listed_in else ()
    folders = dict.fromkeys([Path.cwd(), *listing_folders])
    spellings = dict.fromkeys([location, location.strip('"').replace("\\", "/")])
    with suppress(OSError):
        for folder in folders:
            for spelling in spellings:
                path = folder / spelling
                if path.is_file() or (path.is_fifo() and not listed_in):
                    return path
    tried = "" if Path(location).is_absolute() else f" in {' or '.join(map(str, folders))}"
    raise InputError(f"{where}: cannot find {location[:300]!r}{tried}")
