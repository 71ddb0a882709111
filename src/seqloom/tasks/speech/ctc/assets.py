"""What a CTC model learns from its data before training, and how it spells."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from seqloom.data.tokenizers import Subwords, Tokenizer
from seqloom.pretrained.published import Origin
from seqloom.tasks.speech.ctc.language_model import LanguageModel
from seqloom.tasks.speech.ctc.settings import CTCSettings
from seqloom.tasks.speech.features import FeatureStatistics
from seqloom.tasks.speech.recognition.front_ends import FrontEnd, KaldiFilterbanks, RawSamples
from seqloom.tasks.speech.recognition.normalisation import Normalisation


@dataclass(frozen=True)
class AudioStatistics(FeatureStatistics):
    sample_rate: int


@dataclass(frozen=True)
class CTCAssets:
    statistics: AudioStatistics
    tokenizer: Tokenizer
    normalisation: Normalisation | None
    """It acts only with `data.normalise`."""
    language_model: LanguageModel | None
    origin: Origin | None = None
    """The wav2vec 2.0 that it comes of, if any."""

    @property
    def config(self) -> dict[str, Any] | None:
        return self.origin.config if self.origin else None

    @property
    def has_alphabet(self) -> bool:
        """A model that was only pre-trained has just the two markers."""
        return len(self.tokenizer) > 2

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
        for part in (
            self.statistics,
            self.tokenizer,
            self.normalisation,
            self.language_model,
            self.origin,
        ):
            if part:
                part.save(folder)


def front_end_of(settings: CTCSettings, assets: CTCAssets | None) -> FrontEnd:
    if settings.model.encoder == "wav2vec2":
        return RawSamples()
    features = settings.features
    rate = assets.statistics.sample_rate if assets else features.sample_rate
    return KaldiFilterbanks(rate, features.max_rate, features.bins, features.level)
