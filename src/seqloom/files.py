"""Writing so that a crash leaves the old or the new, never a part; and noticing damage."""

import errno
import hashlib
import json
import math
import os
import shutil
import stat
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from seqloom.errors import InputError

PathLike = str | os.PathLike[str]

FORMAT = 3
"""The version of the runs, the models and the checkpoints that this release writes."""

_JSON_BYTES = 1 << 28

LISTING = "checksums.json"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a place beside `path` to make a file or folder in; then flush it and move it there."""
    partial = path.with_name(f".{path.name}.partial")
    old = path.with_name(f".{path.name}.old")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(partial)
        yield partial
        for written in (*partial.rglob("*"), partial):
            flush(written)
        if path.is_dir() and partial.is_dir():
            remove(old)
            path.rename(old)
        partial.replace(path)
        flush(path.parent)
        remove(old)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        remove(partial)


@contextmanager
def replacing_folder(path: Path, replaceable: Collection[str] | None = None) -> Iterator[Path]:
    """Yield an empty folder to fill, which then takes the place of `path`.

    If only some names there are `replaceable`, whatever else is there stays.
    """
    with replacing(path) as partial:
        partial.mkdir()
        yield partial
        if replaceable is not None and path.is_dir():
            for entry in path.iterdir():
                if entry.name not in replaceable:
                    _copy_into(partial, entry)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(text.encode())


def read_json_object(path: Path) -> dict[str, Any]:
    record = read_json(path)
    if not isinstance(record, dict):
        raise InputError(f"{path} is damaged: it is not a JSON object")
    return record


def read_optional_object(path: Path) -> dict[str, Any]:
    """Read a JSON object of options. A file that is not there has none."""
    return read_json_object(path) if path.is_file() else {}


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n", encoding="ascii", newline="\n")


def json_line(figures: Mapping[str, Any]) -> str:
    """Write the figures as strict JSON, in which a number that is not finite becomes null."""
    strict = dict(figures)
    for name, value in figures.items():
        if isinstance(value, float) and not math.isfinite(value):
            strict[name] = None
    return json.dumps(strict)


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > _JSON_BYTES or not path.is_file():
            raise OSError(errno.EFBIG, "it is not an ordinary file of at most 256 MiB")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


class NewerFormat(InputError):
    """The file was written by a later release."""


def read_versioned(path: Path) -> dict[str, Any]:
    """Read a JSON object, if it has a format version that this release understands."""
    record = read_json(path)
    checked_version(record.get("format") if isinstance(record, dict) else None, path)
    return record


def checked_version(version: Any, path: Path) -> int:
    if not isinstance(version, int):
        raise InputError(f"{path} is damaged: it has no format version")
    if version > FORMAT:
        raise NewerFormat(
            f"{path} has format version {version}, and this seqloom reads up to {FORMAT}; "
            "install a newer seqloom"
        )
    return version


def remove(path: Path) -> None:
    if os.name == "nt" and not path.is_symlink():  # Windows deletes nothing that is read-only
        for entry in path, *path.rglob("*"):
            with suppress(OSError):
                if not entry.is_symlink():
                    entry.chmod(entry.stat().st_mode | stat.S_IWRITE)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()


def remove_whole(folder: Path) -> None:
    """Move a folder aside and then remove it, so that no half of it is ever left in view."""
    hidden = folder.with_name(f".{folder.name}.old")
    remove(hidden)
    remove(folder.rename(hidden))


def _copy_into(folder: Path, entry: Path) -> None:
    if os.path.lexists(folder / entry.name):
        raise InputError(f"{entry} is not seqloom's, and would be overwritten; move it away")
    if entry.is_dir() and not entry.is_symlink():
        shutil.copytree(entry, folder / entry.name, symlinks=True)
    else:
        shutil.copy2(entry, folder, follow_symlinks=False)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if path.is_symlink():
        return
    if os.name == "nt" and (path.is_dir() or not path.stat().st_mode & stat.S_IWRITE):
        return  # Windows flushes only what it can open for writing
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # as a folder on SMB answers
            raise
    finally:
        os.close(descriptor)


def checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def write_listing(folder: Path) -> None:
    """List all the files that the folder has now, with their checksums."""
    files = [path for path in sorted(folder.iterdir()) if path.is_file() and path.name != LISTING]
    write_json(folder / LISTING, {path.name: checksum_of(path) for path in files})


def read_listing(folder: Path) -> dict[str, int] | None:
    """Return the checksums by file name, or None for a folder that was stored without any."""
    if not (folder / LISTING).exists():
        return None
    listing = read_json(folder / LISTING)
    if not isinstance(listing, dict) or any(Path(name).name != name for name in listing):
        raise InputError(f"{folder / LISTING} is damaged: it is not a list of this folder's files")
    return listing


def verify_listing(folder: Path) -> None:
    """Refuse a folder in which a listed file is missing or is not as it was written."""
    for name, checksum in (read_listing(folder) or {}).items():
        try:
            is_whole = (folder / name).is_file() and checksum_of(folder / name) == checksum
        except OSError as error:
            raise InputError(f"cannot read {folder / name}: {error.strerror}") from error
        if not is_whole:
            raise InputError(
                f"{folder / name} is damaged or missing: it does not match {folder / LISTING}. "
                f"Restore it or, if you changed it on purpose, delete {LISTING}"
            )


def digest(path: PathLike) -> str:
    """Return the SHA-256 of a file's content."""
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise InputError(f"{path} must be an ordinary file, not a folder or a pipe")
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
