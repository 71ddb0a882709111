"""What the trainer needs from a task."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from seqloom.data.dataset import Dataset
from seqloom.training.lanes import Lanes

Metrics = dict[str, float | str]


class Job(Protocol):
    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        """Figures from the model's sums and the batches' counts; `loss` is among them."""

    def decode_all(self, dataset: Dataset, lanes: Lanes, final: bool) -> tuple[Metrics, list[str]]:
        """The figures that need decoding, and the outputs in corpus order. Both may be empty."""

    def cost(self, metrics: Metrics) -> float:
        """`train.metric`, with the sign that makes lower better. It may warn of what it sees."""

    def save(self, folder: Path) -> None:
        """Write the model as it is now into an empty folder."""


@dataclass(frozen=True)
class Splits:
    train: Dataset
    valid: Dataset
    test: Dataset | None

    def named(self) -> dict[str, Dataset]:
        return {name: dataset for name, dataset in vars(self).items() if dataset}
