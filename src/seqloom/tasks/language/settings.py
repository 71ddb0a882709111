"""The settings that all language models have, and those of the word and character models."""

from typing import Annotated, Literal

from pydantic import Field

from seqloom.settings.data import DataSettings, StreamSettings, VocabularySize
from seqloom.settings.recipe import (
    DecodeSettings,
    ModelSettings,
    OptionalWidth,
    RecipeSettings,
    SizedModelSettings,
    Width,
)
from seqloom.settings.schema import (
    TRAINING_ONLY,
    WHEN_FINE_TUNING,
    Amount,
    Count,
    Section,
    Whole,
    when,
)
from seqloom.settings.trainer import TrainSettings

_HIERARCHICAL = when("model.cell", "hmlstm")


class VocabSettings(Section):
    size: VocabularySize = 30_000
    """The most symbols to keep, the commonest first. Others become `<unk>`."""


class LanguageBatchSettings(StreamSettings):
    rotate: Annotated[bool, when("batch.window")] = False
    """Start the streams at another place in the text each epoch."""


class LanguageTrainSettings(TrainSettings):
    metric: Annotated[Literal["loss", "perplexity"], WHEN_FINE_TUNING] = "loss"
    """What picks the best model, and what patience and the schedule watch."""


class LanguageDataSettings(DataSettings):
    field: str = "text"
    """The key of the text in JSON Lines records. If it is empty, they are read as plain text."""


class LanguageSettings(RecipeSettings):
    data: LanguageDataSettings = LanguageDataSettings()
    train: LanguageTrainSettings
    vocab: VocabSettings = VocabSettings()
    decode: DecodeSettings = DecodeSettings()


class RecurrentSettings(LanguageSettings):
    batch: LanguageBatchSettings


class WordModelSettings(SizedModelSettings):
    embedding: OptionalWidth = 0
    """The width of the word vectors; 0 is `model.width`."""
    tied: bool = False
    """Use the word vectors as the output layer too, through a projection if the widths differ."""
    embedding_dropout: Annotated[bool, TRAINING_ONLY] = True
    """Drop out the word vectors, as well as each layer's output."""
    zipf_start: Annotated[bool, TRAINING_ONLY] = False
    """Start the output layer's bias at the words' frequencies by Zipf's law, and not at 0."""


class WordTrainSettings(LanguageTrainSettings):
    sampled_words: Annotated[Whole, WHEN_FINE_TUNING] = 0
    """Above 0, training scores each target against a sample of this many words, if the vocabulary
    has more. Evaluation takes all the words."""


class WordSettings(RecurrentSettings):
    train: WordTrainSettings
    model: WordModelSettings = WordModelSettings()


class CharacterDataSettings(LanguageDataSettings):
    strip: bool = False
    """Remove white space from both ends of each line."""


class CharacterModelSettings(ModelSettings):
    cell: Literal["hmlstm", "lstm"] = "hmlstm"
    """The hierarchical multiscale LSTM, or an ordinary stack as its baseline."""
    embedding: Width = 128
    """The width of the character vectors."""
    readout: Width = 512
    """The width of the gated output module."""
    layer_norm: Annotated[bool, _HIERARCHICAL] = False
    """Normalise each matrix product in the cell."""
    slope: Annotated[float, Field(ge=1), _HIERARCHICAL, TRAINING_ONLY] = 1
    """The slope of the boundary's gradient grows from 1 to this."""
    slope_epochs: Annotated[Count, _HIERARCHICAL, TRAINING_ONLY] = 100
    """The epochs that it takes to get there."""
    boundary_norm: Annotated[Amount, _HIERARCHICAL, TRAINING_ONLY] = 0
    """Above 0, the largest norm of the weights that decide each boundary."""

    @property
    def has_boundaries(self) -> bool:
        return self.cell == "hmlstm" and self.layers > 1


class CharacterSettings(RecurrentSettings):
    data: CharacterDataSettings = CharacterDataSettings()
    model: CharacterModelSettings = CharacterModelSettings()
