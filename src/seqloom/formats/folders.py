"""Finding the files that a folder or a pattern stands for."""

import glob
import os
from pathlib import Path

from seqloom.errors import InputError
from seqloom.formats.kinds import SUFFIXES, TABLES, Kind, kind_of
from seqloom.formats.outputs import BACKUP_SUFFIX


def paths_under(path: str) -> list[str]:
    """List all that is in a folder, at any depth, or that a pattern matches.

    What is hidden is left out, and so are the backups of outputs and a run that was trained into
    the data's own folder.
    """
    pattern = f"{glob.escape(path)}/**" if Path(path).is_dir() else path
    found = [Path(name) for name in glob.glob(pattern, recursive=True)]  # noqa: PTH207
    if not path.endswith(BACKUP_SUFFIX):
        found = [name for name in found if name.suffix != BACKUP_SUFFIX]
    folders = {parent for name in found for parent in name.parents}
    runs = {x for x in folders - {Path(path), *Path(path).parents} if _looks_like_run(x)}
    kept = (str(name) for name in found if runs.isdisjoint(name.parents))
    return sorted(kept, key=lambda name: name.replace(os.sep, "/"))  # one order on every system


def _looks_like_run(folder: Path) -> bool:
    """Go by the names alone, so that a run which is damaged is not taken for data either."""
    return (folder / "config.toml").is_file() and (folder / "assets" / "data.json").is_file()


def find_files(path: str) -> list[str]:
    """List the file itself, the files anywhere in a folder, or those that a pattern matches."""
    if Path(path).exists() and not Path(path).is_dir():
        if not Path(path).is_file():
            raise InputError(f"{path} must be an ordinary file, not a folder or a pipe")
        return [path]
    files = [name for name in paths_under(path) if Path(name).is_file()]
    if not files:
        raise InputError(f"cannot read {path}: no such file, and no files in or matching it")
    return files


def tables_in(path: str) -> list[str]:
    """Of a folder, take only the files whose names say that they are tables."""
    files = find_files(path)
    if Path(path).is_dir():
        tables = [file for file in files if kind_of(file) in TABLES]
        files = tables or [file for file in files if kind_of(file) == Kind.JSON]
    if not files:
        raise InputError(f"{path} has no table ({' '.join(SUFFIXES[kind] for kind in TABLES)})")
    return files
