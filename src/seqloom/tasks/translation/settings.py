"""The settings of the two translation models."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from seqloom.settings.data import DataSettings, TableColumns, VocabularySize
from seqloom.settings.recipe import (
    AttentionModelSettings,
    DecodeSettings,
    ModelSettings,
    RecipeSettings,
)
from seqloom.settings.schema import (
    ANY_TIME,
    TRAINING_ONLY,
    WHEN_FINE_TUNING,
    Amount,
    Rate,
    Section,
    Whole,
)
from seqloom.settings.trainer import TrainSettings

BEAM_LIMIT = 1000
SOURCE_LIMIT = 1024
"""The tokens of a line that are translated."""
PAIR_LIMIT = 10_000
"""The tokens on each side of a pair that can be scored."""


class PairDataSettings(DataSettings):
    source: str | None = None
    """The source language: the suffix of its files, or the code or name of its column."""
    target: str | None = None
    """The target language."""
    columns: TableColumns = None
    """A table's source and target columns, by name or by number from 1, where its header does not
    settle them."""
    max_length: Annotated[int, Field(ge=1, le=PAIR_LIMIT)] = 250
    """Pairs with more tokens on either side are left out of training."""


class PairVocabSettings(Section):
    kind: Literal["subwords", "words", "marked"] = "subwords"
    """SentencePiece pieces, whole words, or text already cut with `@@` marks. Both sides share
    it."""
    size: VocabularySize = 8000
    """The most entries that the vocabulary may have."""


class TranslationModelSettings(ModelSettings):
    tied: bool = True
    """Use one matrix for both embeddings and the output layer."""


class TranslationTrainSettings(TrainSettings):
    metric: Annotated[Literal["loss", "perplexity", "bleu"], WHEN_FINE_TUNING] = "loss"
    """What picks the best model, and what patience and the schedule watch."""
    label_smoothing: Annotated[Rate, ANY_TIME] = 0
    """The share of each target that is spread over the whole vocabulary."""


class BeamSettings(DecodeSettings):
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


class TranslationSettings(RecipeSettings):
    data: PairDataSettings = PairDataSettings()
    vocab: PairVocabSettings = PairVocabSettings()
    model: TranslationModelSettings
    train: TranslationTrainSettings
    decode: BeamSettings = BeamSettings()

    @model_validator(mode="after")
    def _can_be_judged(self) -> Self:
        if self.train.metric == "bleu" and not self.decode.valid_beam:
            raise ValueError("train.metric=bleu needs decode.valid_beam above 0")
        return self


class TransformerModelSettings(TranslationModelSettings, AttentionModelSettings):
    norm: Literal["pre", "post"] = "pre"
    """Layer normalisation before each sublayer, or after its residual sum."""
    input_norm: bool = False
    """Normalise the embedded input of both stacks too."""
    positions: Literal["paper", "gluon", "rotary"] = "paper"
    """Sinusoids added to the embeddings, with a frequency for each pair of columns or, as in
    GluonNLP, for each column; or queries and keys rotated in self-attention."""

    @model_validator(mode="after")
    def _can_rotate(self) -> Self:
        if self.positions == "rotary" and self.width % (2 * self.heads):
            raise ValueError(
                "model.positions=rotary needs model.width / model.heads to be even; "
                "change one of those, or choose model.positions=paper"
            )
        return self


class TransformerSettings(TranslationSettings):
    model: TransformerModelSettings = TransformerModelSettings()


class GNMTModelSettings(TranslationModelSettings):
    bidirectional: Whole = 1
    """How many of the encoder's lowest layers read both ways. The top layer never does, so a
    single layer makes the default 0."""
    residual: bool = False
    """Add its input to the output of each decoder layer but the first, and of each forward-only
    encoder layer but the first."""
    embedding_dropout: Annotated[bool, TRAINING_ONLY] = False
    """Drop out the embeddings, as well as the layers' outputs."""

    @model_validator(mode="before")
    @classmethod
    def _default_by_depth(cls, values: Any) -> Any:
        is_single = isinstance(values, dict) and str(values.get("layers")) == "1"
        return {"bidirectional": 0} | values if is_single else values

    @model_validator(mode="after")
    def _ends_in_one_direction(self) -> Self:
        if self.bidirectional >= self.layers:
            raise ValueError("model.bidirectional must be less than model.layers")
        return self


class GNMTSettings(TranslationSettings):
    model: GNMTModelSettings = GNMTModelSettings()
