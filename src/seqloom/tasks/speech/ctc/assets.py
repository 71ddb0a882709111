"""What a CTC model learns from its data before training, and how it spells."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from seqloom.data.tokenizers import Subwords, Tokenizer
from seqloom.tasks.speech.ctc.language_model import LanguageModel
from seqloom.tasks.speech.ctc.normalisation import Normalisation
from seqloom.tasks.speech.features import FeatureStatistics


@dataclass(frozen=True)
class AudioStatistics(FeatureStatistics):
    sample_rate: int


@dataclass(frozen=True)
class CTCAssets:
    statistics: AudioStatistics
    tokenizer: Tokenizer
    normalisation: Normalisation
    """It acts only with `data.normalise`."""
    language_model: LanguageModel | None

    @property
    def blank_id(self) -> int:
        """CTC's blank. No transcript holds an end marker, so it takes that id."""
        return self.tokenizer.end_id

    @cached_property
    def spellings(self) -> list[str]:
        """The text of each symbol, with any space that it has."""
        tokenizer = self.tokenizer
        spell = tokenizer.decode_fragment if isinstance(tokenizer, Subwords) else tokenizer.decode
        return [spell([symbol]) for symbol in range(len(tokenizer))]

    def encode_word(self, word: str, is_first: bool, follows_space: bool) -> list[int]:
        """Return the symbols that a word has in its transcript, with any space before it."""
        if isinstance(self.tokenizer, Subwords):
            return self.tokenizer.encode_fragment(f" {word}" if is_first or follows_space else word)
        needs_space = follows_space and not is_first and " " in self.tokenizer.symbols
        return self.tokenizer.encode([f" {word}" if needs_space else word])[0]

    def save(self, folder: Path) -> None:
        self.statistics.save(folder)
        self.tokenizer.save(folder)
        self.normalisation.save(folder)
        if self.language_model:
            self.language_model.save(folder)
