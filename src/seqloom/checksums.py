"""A list of the files that seqloom wrote in a folder, by which damage and strangers are told."""

import zlib
from pathlib import Path

from seqloom.errors import InputError
from seqloom.files import read_json, write_json

LISTING = "checksums.json"


def checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def write_listing(folder: Path) -> None:
    """List all the files that the folder has now, with their checksums."""
    files = [path for path in sorted(folder.iterdir()) if path.name != LISTING]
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
