"""The settings of `classify` and `tag`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from seqloom.settings.data import DataSettings, TableColumns
from seqloom.settings.recipe import TunedTrainSettings
from seqloom.settings.schema import ANY_TIME, WHEN_FINE_TUNING, Rate, Share
from seqloom.tasks.encoder.settings import (
    BertModelSettings,
    EncoderDecodeSettings,
    Length,
    TunedSettings,
)

Labels = Annotated[str, Field(coerce_numbers_to_str=True)]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, int | float) else value


class TextDataSettings(DataSettings):
    columns: TableColumns = None
    """A table's text, its second text if it has pairs, and its label, by name or by number from 1,
    where its header does not settle them."""
    label_kind: Literal["auto", "class", "several", "number"] = "auto"
    """What a row's label is. `auto` takes lists and joined labels as several, fractions as numbers,
    and all else as classes."""
    unlabelled: Labels = "auto"
    """The labels that mean no label, with commas between, such as `-1`. Their rows are left out.
    If it is empty, every label is a class."""
    max_length: Length = 256
    """The most tokens of a text or a pair, its markers included, if `model.positions` allows as
    many. A longer one loses its end."""


class WordDataSettings(DataSettings):
    columns: TableColumns = None
    """The column of the labels, or those of the words and the labels, by name or by number from 1.
    By default they are `form` and `upos` in CoNLL-U, and otherwise the first and the last. For
    records, they are the keys."""
    unlabelled: Labels = "auto"
    """The labels that mean no label, with commas between; by default `_` in CoNLL-U. Their words
    are only context."""
    max_length: Length = 128
    """The most tokens that are read at once, if `model.positions` allows as many. A longer sentence
    is read in windows that overlap."""


class LabelModelSettings(BertModelSettings):
    attention_dropout: Annotated[bool, WHEN_FINE_TUNING] = False
    """Drop out attention weights too."""
    head_rate: Annotated[float, Field(ge=1, le=1000), WHEN_FINE_TUNING] = 1
    """The output layer's input is scaled by this, so that it learns that many times as fast."""


class LabelTrainSettings(TunedTrainSettings):
    label_smoothing: Annotated[Rate, ANY_TIME] = 0.1
    """The share of each target that is spread over all the labels, if those are classes."""
    subword_dropout: Annotated[Rate, ANY_TIME] = 0.1
    """The chance that a piece is cut in two in training, as those of a new word will be."""
    token_dropout: Annotated[Rate, ANY_TIME] = 0.1
    """The chance that a piece is hidden behind `[MASK]` in training."""


class ClassifyTrainSettings(LabelTrainSettings):
    metric: Annotated[
        Literal["loss", "accuracy", "macro_f1", "micro_f1", "spearman", "pearson", "rmse"],
        WHEN_FINE_TUNING,
    ] = "loss"
    """What picks the best model, and what patience and the schedule watch."""


class TagTrainSettings(LabelTrainSettings):
    metric: Annotated[Literal["loss", "accuracy", "macro_f1", "f1"], WHEN_FINE_TUNING] = "loss"
    """What picks the best model, and what patience and the schedule watch."""


class LabelDecodeSettings(EncoderDecodeSettings):
    temperature: Annotated[float, Field(ge=0.001, le=1000)] | None = None
    """What the logits are divided by. By default it is fitted to the validation data at the end of
    the run, and is 1 until then."""


class ClassifyDecodeSettings(LabelDecodeSettings):
    thresholds: Annotated[list[Share] | None, BeforeValidator(_as_list)] = None
    """Of several labels, the probability above which each is given: one for all, or one for each in
    their order. By default they are chosen with the temperature, and are 0.5 until then."""


class LabelSettings(TunedSettings):
    data: TextDataSettings | WordDataSettings
    model: LabelModelSettings = LabelModelSettings()
    train: LabelTrainSettings
    decode: LabelDecodeSettings = LabelDecodeSettings()

    @property
    def longest(self) -> int:
        """The most tokens in a sequence."""
        return min(self.data.max_length, self.model.positions)


class ClassifySettings(LabelSettings):
    data: TextDataSettings = TextDataSettings()
    train: ClassifyTrainSettings
    decode: ClassifyDecodeSettings = ClassifyDecodeSettings()

    defaults = LabelSettings.defaults | {"vocab.size": 4000, "optimizer.lr": 0.002}


class TagSettings(LabelSettings):
    data: WordDataSettings = WordDataSettings()
    train: TagTrainSettings

    defaults = LabelSettings.defaults | {
        "vocab.size": 2000,
        "vocab.lower_case": False,
        "model.local_start": True,
        "train.subword_dropout": 0.15,
    }
