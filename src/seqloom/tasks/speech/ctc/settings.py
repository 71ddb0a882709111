"""The settings of speech to text with CTC."""

from typing import Annotated, Literal

from pydantic import Field

from seqloom.settings.data import TableColumns, VocabularySize
from seqloom.settings.recipe import DecodeSettings, RecipeSettings
from seqloom.settings.schema import TRAINING_ONLY, WHEN_FINE_TUNING, Section, Share, when
from seqloom.settings.trainer import TrainSettings
from seqloom.tasks.speech.settings import SpeechDataSettings, SpeechModelSettings

Masks = Annotated[int, Field(ge=0, le=100)]


class TranscriptDataSettings(SpeechDataSettings):
    columns: TableColumns = None
    """A table's columns of recordings and transcripts, by name or by number from 1, where its
    header does not settle them."""


class AudioFeatureSettings(Section):
    sample_rate: Annotated[int, Field(ge=0, le=384_000), TRAINING_ONLY] = 0
    """The rate that all audio must have; 0 is that of the first training recording."""
    bins: Annotated[int, Field(ge=4, le=128)] = 40
    """Mel filterbanks."""


class TranscriptVocabSettings(Section):
    kind: Literal["characters", "subwords"] = "characters"
    """What the model spells with."""
    size: VocabularySize = 500
    """The most entries that the vocabulary may have."""


class AugmentSettings(Section):
    """What SpecAugment hides."""

    changes = WHEN_FINE_TUNING

    bands: Masks = 2
    """Frequency bands hidden in each training utterance."""
    band_share: Annotated[Share, when("augment.bands")] = 0.2
    """The widest band, as a share of the bins."""
    gaps: Masks = 2
    """Stretches of time hidden in each."""
    gap_share: Annotated[Share, when("augment.gaps")] = 0.1
    """The longest stretch, as a share of the utterance."""


class CTCModelSettings(SpeechModelSettings):
    bidirectional: bool = True
    """Read the utterance both ways."""
    stack: Annotated[int, Field(ge=1, le=16)] = 2
    """The 10 ms frames that make one step. More is faster, but each symbol needs a step."""


class CTCTrainSettings(TrainSettings):
    metric: Annotated[Literal["loss", "wer", "cer"], WHEN_FINE_TUNING] = "loss"
    """What picks the best model, and what patience and the schedule watch."""


class CTCSettings(RecipeSettings):
    data: TranscriptDataSettings = TranscriptDataSettings()
    features: AudioFeatureSettings = AudioFeatureSettings()
    vocab: TranscriptVocabSettings = TranscriptVocabSettings()
    augment: AugmentSettings = AugmentSettings()
    model: CTCModelSettings = CTCModelSettings()
    train: CTCTrainSettings
    decode: DecodeSettings = DecodeSettings()
