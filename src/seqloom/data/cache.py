"""Prepared data, made once and found again by the content and settings that it came from.

The cache has a limit on its size, past which the entries that were used longest ago are evicted.
A job that runs holds a *lease*: a locked file beside a list of the entries that it has opened.
"""

import hashlib
import json
import logging
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from seqloom.errors import InputError, log
from seqloom.files import (
    LISTING,
    read_json,
    remove,
    remove_whole,
    replacing_folder,
    verify_listing,
    write_json,
    write_listing,
)

_VERSION = 6  # raise it whenever the same input would be prepared differently
_DEFAULT_GB = 20
_NOTES = "notes.json"
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}")
_OWN_NAME = re.compile(rf"\.?{_ENTRY_NAME.pattern}(\.\w+)?|leases|eviction\.lock")
_OWNER_ONLY = 0o700  # the entries give the corpora back
_ENTRY_MARKS = (LISTING, ".sizes")  # the second is that of earlier layouts

_current_lease: ContextVar["_Lease | None"] = ContextVar("lease", default=None)


def cached(key: Any, build: Callable[[Path], object]) -> Path:
    """Return this key's folder, which `build` fills if it is missing or damaged.

    Of several processes, only one builds it.
    """
    name = hashlib.sha256(json.dumps([_VERSION, key]).encode()).hexdigest()[:32]
    with using_cache() as lease:
        folder = lease.take(name)
        if _is_whole(folder):
            return folder
        try:
            folder.parent.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
            lock = FileLock(folder.with_suffix(".lock")).acquire()
        except OSError as error:
            raise InputError(
                f"cannot write to {folder.parent}: {error.strerror}; "
                "set SEQLOOM_CACHE to another folder"
            ) from error
        with lock:
            if not _is_whole(folder):
                with replacing_folder(folder) as partial:
                    partial.chmod(_OWNER_ONLY)
                    build(partial)
                    write_listing(partial)
        _evict(folder.parent)
    return folder


def cached_with_notes(key: Any, build: Callable[[Path], object]) -> Path:
    """Do as `cached`, and say again what `build` said. The key must have any path that it names."""
    level = log.getEffectiveLevel()
    notes: list[tuple[int, str]] = []

    def keep(record: logging.LogRecord) -> bool:
        notes.append((record.levelno, record.getMessage()))
        return record.levelno >= level

    def build_with_notes(folder: Path) -> None:
        with ExitStack() as stack:
            stack.callback(log.setLevel, log.level)
            stack.callback(log.removeFilter, keep)
            log.setLevel(min(level, logging.INFO))
            log.filters.insert(0, keep)  # before any that drops what has been said already
            build(folder)
        if notes:
            write_json(folder / _NOTES, notes)

    folder = cached(key, build_with_notes)
    if not notes and (folder / _NOTES).exists():
        for severity, message in read_json(folder / _NOTES):
            log.log(severity, "%s", message)
    return folder


@contextmanager
def using_cache() -> Iterator["_Lease"]:
    """While this is entered, no process evicts an entry that this thread has asked for."""
    if lease := _current_lease.get():
        yield lease
        return
    with ExitStack() as stack:
        lease = _Lease(stack)
        stack.callback(_current_lease.reset, _current_lease.set(lease))
        yield lease


class _Lease:
    """The entries that one job has opened. Its files are made with the first of them."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._root: Path | None = None
        self._name = uuid.uuid4().hex

    def take(self, entry: str) -> Path:
        """Return the entry's folder, now marked as the latest used and as not to be evicted."""
        is_first = self._root is None
        if self._root is None:
            _size_limit()  # a faulty limit is named before any work is done
            self._root = _find_root()
            _make_private(self._root)
        listing = self._root / "leases" / f"{self._name}.txt"
        with suppress(OSError):  # nothing evicts from a cache that cannot be written to
            listing.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self._root / "eviction.lock"):
                if is_first:
                    self._stack.callback(_remove_lease, listing)
                    self._stack.enter_context(FileLock(listing.with_suffix(".lock")))
                with listing.open("a", encoding="ascii") as file:
                    file.write(f"{entry}\n")
            os.utime(self._root / entry)
        return self._root / entry


def _find_root() -> Path:
    """Return the folder that `SEQLOOM_CACHE` names, or else one in the user's cache."""
    if named := os.environ.get("SEQLOOM_CACHE"):
        return Path(named)
    with suppress(OSError, RuntimeError):  # the second is for a user without a home
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seqloom"
        root.mkdir(parents=True, exist_ok=True)
        if os.access(root, os.W_OK):
            return root
    return Path(_temporary_root().name)


def _make_private(root: Path) -> None:
    """Keep other users out. Of a folder that also has other things, only the entries are ours."""
    with suppress(OSError):
        root.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
        if root.stat().st_mode & ~_OWNER_ONLY & 0o777:
            is_all_ours = all(_OWN_NAME.fullmatch(path.name) for path in root.iterdir())
            for folder in [root] if is_all_ours else filter(_is_entry, root.iterdir()):
                folder.chmod(_OWNER_ONLY)


@cache
def _temporary_root() -> "tempfile.TemporaryDirectory[str]":
    log.info("the home folder is read-only, so prepared data is not kept; see SEQLOOM_CACHE")
    return tempfile.TemporaryDirectory(prefix="seqloom-", ignore_cleanup_errors=True)


def _size_limit() -> float:
    text = os.environ.get("SEQLOOM_CACHE_GB") or _DEFAULT_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"SEQLOOM_CACHE_GB must be a number of gigabytes, not {text!r}")


def _is_whole(folder: Path) -> bool:
    try:
        verify_listing(folder)
    except InputError:
        return False
    return (folder / LISTING).is_file()


def _evict(root: Path) -> None:
    """Remove entries that no job has open, the longest unused first, until the rest fit."""
    with suppress(OSError), FileLock(root / "eviction.lock"):
        for path in root.glob(".*.old"):  # a job was killed while it removed an entry
            if _ENTRY_NAME.fullmatch(path.stem[1:]):
                remove(path)
        entries = sorted(filter(_is_entry, root.iterdir()), key=lambda path: path.stat().st_mtime)
        sizes = [sum(file.stat().st_size for file in entry.iterdir()) for entry in entries]
        excess = sum(sizes) - _size_limit()
        leased = _leased_entries(root) if excess > 0 else set()
        for entry, size in zip(entries, sizes, strict=True):
            if excess > 0 and entry.name not in leased:
                # Windows will not move an entry that is still mapped, but would delete half of it.
                with suppress(PermissionError):
                    remove_whole(entry)
                    remove(entry.with_suffix(".lock"))
                    excess -= size


def _is_entry(path: Path) -> bool:
    """Tell an entry from whatever else the user keeps in the same folder."""
    is_marked = any((path / mark).is_file() for mark in _ENTRY_MARKS)
    return bool(_ENTRY_NAME.fullmatch(path.name)) and is_marked and not path.is_symlink()


def _leased_entries(root: Path) -> set[str]:
    """Read the leases of the jobs that are running, and clear away those of any that died."""
    leased = set()
    for listing in (root / "leases").glob("*.txt"):
        try:
            FileLock(listing.with_suffix(".lock")).acquire(blocking=False).lock.release()
        except Timeout:
            leased.update(listing.read_text(encoding="ascii").split())
        else:
            _remove_lease(listing)
    return leased


def _remove_lease(listing: Path) -> None:
    with suppress(OSError):
        listing.unlink(missing_ok=True)
        listing.with_suffix(".lock").unlink(missing_ok=True)
