"""Prepared data, made once and found again by the content and settings that it came from."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from seqloom.errors import InputError
from seqloom.files import PathLike, read_json, replacing_folder, write_json

_LAYOUT = 2  # raise it whenever the same input would be prepared differently


def cache_root() -> Path:
    """Return the folder that `SEQLOOM_CACHE` names, or else one in the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seqloom"
    return Path(os.environ.get("SEQLOOM_CACHE") or default)


def digest(path: PathLike) -> str:
    """Return the SHA-256 of a file's content."""
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise InputError(f"{path} must be an ordinary file, not a folder or a pipe")
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def cached(key: Any, build: Callable[[Path], object]) -> Path:
    """Return this key's folder, which `build` fills if need be. Only one process builds it."""
    name = hashlib.sha256(json.dumps([_LAYOUT, key]).encode()).hexdigest()[:32]
    folder = cache_root() / name
    if _is_complete(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock")).acquire()
    except OSError as error:
        raise InputError(
            f"cannot write to {folder.parent}: {error.strerror}; "
            "set SEQLOOM_CACHE to another folder"
        ) from error
    with lock:
        if not _is_complete(folder):
            with replacing_folder(folder) as partial:
                build(partial)
                write_json(partial / ".sizes", _sizes(partial))
    return folder


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.glob("[!.]*")}


def _is_complete(folder: Path) -> bool:
    """Return whether the folder's files all have the sizes that they were built with."""
    try:
        return read_json(folder / ".sizes") == _sizes(folder)
    except InputError:
        return False
