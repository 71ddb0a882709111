"""Finding the parts of a speech corpus."""

from collections.abc import Callable, Collection
from pathlib import Path

from seqloom.data.corpora import paths_under
from seqloom.data.text import COMPRESSIONS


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
