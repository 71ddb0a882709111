"""What a speech model knows of its features before training."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

from seqloom.errors import InputError
from seqloom.files import read_json, write_json

_FILE = "features.json"


@dataclass(frozen=True)
class FeatureStatistics:
    """The mean and the standard deviation of each feature. A task adds its own facts to them."""

    mean: list[float]
    deviation: list[float]

    @classmethod
    def load(cls, folder: Path) -> Self:
        record = read_json(folder / _FILE)
        names = [field.name for field in fields(cls)]
        if not isinstance(record, dict) or not record.keys() >= set(names):
            raise InputError(f"{folder / _FILE} is damaged: it must have {', '.join(names)}")
        return cls(**{name: record[name] for name in names})

    def save(self, folder: Path) -> None:
        write_json(folder / _FILE, vars(self))
