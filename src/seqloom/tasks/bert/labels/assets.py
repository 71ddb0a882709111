"""What a classifier or a tagger learns from its data before training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from seqloom.errors import InputError
from seqloom.files import read_json_object, write_json
from seqloom.tasks.bert.wordpiece import WordPieces

_FILE = "labels.json"


@dataclass(frozen=True)
class LabelAssets:
    tokenizer: WordPieces
    labels: list[str]
    majority: str
    """The commonest label in training."""
    has_pairs: bool

    @classmethod
    def load(cls, folder: Path) -> Self:
        tokenizer = WordPieces.read(folder / "tokenizer.json")
        try:
            return cls(tokenizer, **read_json_object(folder / _FILE))
        except TypeError as error:
            raise InputError(f"{folder / _FILE} is damaged: it has the wrong keys") from error

    def save(self, folder: Path) -> None:
        self.tokenizer.save(folder)
        record = {"labels": self.labels, "majority": self.majority, "has_pairs": self.has_pairs}
        write_json(folder / _FILE, record)
