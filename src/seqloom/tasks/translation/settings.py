"""The settings that both translation models have."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from seqloom.data.settings import DataSettings, VocabularySize
from seqloom.settings import Amount, Rate, Section
from seqloom.tasks.settings import ModelSettings, Settings
from seqloom.training.settings import TrainSettings

BEAM_LIMIT = 1000
SOURCE_LIMIT = 1024
"""The tokens of a line that are translated."""
PAIR_LIMIT = 10_000
"""The tokens on each side of a pair that can be scored."""


class PairData(DataSettings):
    source: str | None = None
    """The source language: the suffix of its files."""
    target: str | None = None
    """The target language."""
    max_length: Annotated[int, Field(ge=1, le=PAIR_LIMIT)] = 250
    """Pairs with more tokens on either side are left out of training."""


class PairVocab(Section):
    kind: Literal["subwords", "words", "marked"] = "subwords"
    """SentencePiece pieces, whole words, or text already cut with `@@` marks. Both sides share
    it."""
    size: VocabularySize = 8000
    """The most entries that the vocabulary may have."""


class PairShape(ModelSettings):
    tied: bool = True
    """Use one matrix for both embeddings and the output layer."""


class PairTrain(TrainSettings):
    metric: Literal["loss", "perplexity", "bleu"] = "loss"  # type: ignore[assignment]
    """What picks the best model, and what patience and the schedule watch."""
    label_smoothing: Rate = 0
    """The share of each target that is spread over the whole vocabulary."""


class DecodeSettings(Section):
    beam: Annotated[int, Field(ge=1, le=BEAM_LIMIT)] = 5
    """The beam of `translate`, `evaluate` and the final scores."""
    valid_beam: Annotated[int, Field(ge=0, le=BEAM_LIMIT)] = 1
    """The beam of the validations during training; 0 translates nothing there."""
    alpha: Annotated[float, Field(ge=0, le=10)] = 1.0
    """Scores are log-probabilities over ((k + length) / (k + 1)) ^ alpha."""
    k: Amount = 5
    """The k of that penalty."""
    max_length: Annotated[int, Field(ge=1, le=PAIR_LIMIT)] = 1024
    """The most tokens in a translation."""
    max_ratio: Annotated[float, Field(ge=0, le=1000)] = 2
    """Above 0, a translation also ends at this many times its source's tokens, plus 10."""
    bleu: Literal["13a", "intl", "tweaked", "plain"] = "13a"
    """How BLEU tokenises."""
    lower_case: bool = False
    """Score BLEU and chrF without regard to case."""


class PairSettings(Settings):
    data: PairData = PairData()
    vocab: PairVocab = PairVocab()
    model: PairShape
    train: PairTrain
    decode: DecodeSettings = DecodeSettings()

    @model_validator(mode="after")
    def _can_be_judged(self) -> Self:
        if self.train.metric == "bleu" and not self.decode.valid_beam:
            raise ValueError("train.metric=bleu needs decode.valid_beam above 0")
        return self
