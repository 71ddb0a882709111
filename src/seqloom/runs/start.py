"""The model that a fine-tuned run began with.

It is stored once, so that checkpoints need only what changes, and the run needs no other folder.
"""

from dataclasses import dataclass
from typing import Any, Self

from seqloom.runs.checkpoints import read_with_record, save_snapshot
from seqloom.runs.folder import RunFolder
from seqloom.runs.weights import Weights

_REMEDY = "the run cannot go on without it"


@dataclass(frozen=True)
class Start:
    weights: Weights
    figures: dict[str, Any]
    """Its metrics on the validation data, if it can do the task."""

    @classmethod
    def find(cls, run: RunFolder) -> Self | None:
        if not run.start.is_file():
            return None
        weights, record = read_with_record(run.start, _REMEDY)
        return cls(weights, record.get("figures", {}))

    def save(self, run: RunFolder) -> None:
        save_snapshot(run.start, self.weights, figures=self.figures)


def with_frozen(run: RunFolder, saved: Weights) -> Weights:
    """Complete the weights of a checkpoint or a snapshot."""
    start = Start.find(run)
    return start.weights | saved if start else saved
