"""What a CTC model learns from its data before training."""

from dataclasses import dataclass
from pathlib import Path

from seqloom.data.tokenizers import Tokenizer
from seqloom.tasks.speech.statistics import FeatureStatistics


@dataclass(frozen=True)
class AudioStatistics(FeatureStatistics):
    sample_rate: int


@dataclass(frozen=True)
class CTCAssets:
    statistics: AudioStatistics
    tokenizer: Tokenizer

    @property
    def blank_id(self) -> int:
        """CTC's blank. No transcript holds an end marker, so it takes that id."""
        return self.tokenizer.end_id

    def save(self, folder: Path) -> None:
        self.statistics.save(folder)
        self.tokenizer.save(folder)
