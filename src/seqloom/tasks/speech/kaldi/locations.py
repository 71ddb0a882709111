"""Kaldi's names for input: paths, `-` and `command |`. Only this module runs input commands."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from seqloom.data.cache import digest
from seqloom.data.text import COMPRESSIONS, open_bytes, read_lines
from seqloom.errors import InputError, refuse


@dataclass(frozen=True)
class Found:
    name: str
    """What to call it in messages."""
    path: Path
    """An ordinary, uncompressed file with its content."""


def vet_command(command: str, allowed: bool, where: str) -> None:
    if not allowed:
        raise InputError(
            f"{where}: {command!r} is a command; "
            "if you trust it, add data.allow_commands=true to the command line"
        )


class Locator:
    """Finds inputs, and remembers them so that their content can be told again later."""

    def __init__(self, allow_commands: bool, encoding: str) -> None:
        self.allow_commands, self.encoding = allow_commands, encoding
        self._found: dict[tuple[str, Path | None], Found] = {}
        self._spool: TemporaryDirectory[str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Delete the copies that were made of compressed files and of commands' output."""
        if self._spool:
            self._spool.cleanup()

    def find(self, location: str, listed_in: Path | None, where: str) -> Found:
        """A relative path is tried from the working folder, then from the folder of the file
        that lists it, then from that folder's parent."""
        key = location, listed_in
        if key not in self._found:
            self._found[key] = self._fetch(location.strip(), listed_in, where)
        return self._found[key]

    def table(self, found: Found) -> Iterator[tuple[str, str, str]]:
        """For each line of a text table that is not blank: its key, the rest, and where it is."""
        seen, problems = dict[str, int](), []
        for number, line in enumerate(read_lines(found.path, self.encoding, compose=False), 1):
            if fields := line.split(maxsplit=1):
                where = f"{found.name}, line {number}"
                if seen.setdefault(fields[0], number) != number:
                    problems.append(f"{where}: {fields[0]} is on line {seen[fields[0]]} already")
                yield fields[0], "".join(fields[1:]).strip(), where
        refuse(problems)

    def has_found(self, path: str) -> bool:
        wanted = Path(path).resolve()
        return any(Path(found.name).resolve() == wanted for found in self._found.values())

    def sources(self) -> dict[str, str]:
        return {found.name: digest(found.path) for found in self._found.values()}

    def _fetch(self, location: str, listed_in: Path | None, where: str) -> Found:
        if location.endswith("|") or location.startswith("|"):
            vet_command(location, self.allow_commands, where)
            with (copy := self._spare()).open("wb") as output:
                status = subprocess.call(location.strip("|"), shell=True, stdout=output)
            if status:
                raise InputError(f"{where}: the command {location!r} failed with status {status}")
            return Found(location, copy)
        if location == "-" and listed_in is None:
            with (copy := self._spare()).open("wb") as output:
                shutil.copyfileobj(sys.stdin.buffer, output)
            return Found("standard input", copy)
        path = _look_for(location, listed_in, where)
        if path.is_file() and path.suffix.lower() not in COMPRESSIONS:
            return Found(str(path), path)
        with open_bytes(path) as stream, (copy := self._spare()).open("wb") as output:
            shutil.copyfileobj(stream, output)
        return Found(str(path), copy)

    def _spare(self) -> Path:
        self._spool = self._spool or TemporaryDirectory(prefix="seqloom-")
        return Path(self._spool.name, str(len(self._found)))


def _look_for(location: str, listed_in: Path | None, where: str) -> Path:
    folders = dict.fromkeys([Path.cwd(), *(listed_in.absolute().parents[:2] if listed_in else ())])
    spellings = dict.fromkeys([location, location.strip('"').replace("\\", "/")])
    with suppress(OSError):
        for path in (folder / spelling for folder in folders for spelling in spellings):
            if path.is_file() or (path.is_fifo() and not listed_in):
                return path
    tried = "" if Path(location).is_absolute() else f" in {' or '.join(map(str, folders))}"
    raise InputError(f"{where}: cannot find {location[:300]!r}{tried}")
