"""The part of a model folder that is the same for every task: its settings and its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from seqloom.errors import InputError
from seqloom.files import FORMAT, read_versioned, verify_listing, write_json
from seqloom.runs.weights import Weights, write_weights
from seqloom.settings.schema import Flat, Section

_RECORD = "model.json"
_WEIGHTS = "model.safetensors"


def holds_model(folder: Path) -> bool:
    return (folder / _RECORD).is_file()


def write_model(folder: Path, chosen: Flat, weights: Weights, settings: Section) -> None:
    """Write the weights and the settings, of which some were `chosen` at the end of the run."""
    stored = settings.without_local(settings.flat() | chosen)
    write_json(folder / _RECORD, {"format": FORMAT, "settings": stored})
    write_weights(folder / _WEIGHTS, weights)


@dataclass(frozen=True)
class ModelFolder:
    """A model folder whose record has been read."""

    weights_path: Path
    version: int
    settings: Flat

    @classmethod
    def open(cls, folder: Path) -> Self:
        _refuse_links_out_of(folder)
        record = read_versioned(folder / _RECORD)
        verify_listing(folder)
        if not isinstance(record.get("settings"), dict):
            raise InputError(f"{folder / _RECORD} is damaged: it has no settings")
        return cls(folder / _WEIGHTS, record["format"], record["settings"])


def check_folder(folder: Path) -> None:
    """Refuse a run's assets if they are damaged, or lead outside their folder."""
    _refuse_links_out_of(folder)
    verify_listing(folder)


def _refuse_links_out_of(folder: Path) -> None:
    """Make sure that opening a stranger's folder reads nothing outside it."""
    for path in folder.iterdir() if folder.is_dir() else ():
        if path.is_symlink() and not path.resolve().is_relative_to(folder.resolve()):
            raise InputError(
                f"{path} is a link that leaves the model folder; put the file itself there"
            )
