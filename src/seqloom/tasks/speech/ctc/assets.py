"""What a CTC model learns from its data before training."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from seqloom.data.tokenizers import Tokenizer
from seqloom.tasks.speech.ctc.language_model import LanguageModel
from seqloom.tasks.speech.ctc.text import spellings_of
from seqloom.tasks.speech.statistics import FeatureStatistics


@dataclass(frozen=True)
class AudioStatistics(FeatureStatistics):
    sample_rate: int


@dataclass(frozen=True)
class CTCAssets:
    statistics: AudioStatistics
    tokenizer: Tokenizer
    language_model: LanguageModel | None

    @property
    def blank_id(self) -> int:
        """CTC's blank. No transcript holds an end marker, so it takes that id."""
        return self.tokenizer.end_id

    @cached_property
    def spellings(self) -> list[str]:
        return spellings_of(self.tokenizer)

    def save(self, folder: Path) -> None:
        self.statistics.save(folder)
        self.tokenizer.save(folder)
        if self.language_model:
            self.language_model.save(folder)
