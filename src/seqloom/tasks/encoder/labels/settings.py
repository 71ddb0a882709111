"""The settings of `classify` and `tag`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from seqloom.settings.data import DataSettings, TableColumns
from seqloom.settings.recipe import RecipeSettings
from seqloom.settings.schema import ANY_TIME, WHEN_FINE_TUNING, Rate
from seqloom.settings.trainer import TrainSettings
from seqloom.tasks.encoder.settings import BertModelSettings, Length, WordPieceSettings

Labels = Annotated[str, Field(coerce_numbers_to_str=True)]


class TextDataSettings(DataSettings):
    columns: TableColumns = None
    """A table's text, its second text if it has pairs, and its label, by name or by number from 1,
    where its header does not settle them."""
    unlabelled: Labels = "auto"
    """The labels that mean no label, with commas between, such as `-1`. Their rows are left out.
    If it is empty, every label is a class."""
    max_length: Length = 256
    """The most tokens of a text or a pair, its markers included, if `model.positions` allows as
    many. A longer one loses its end."""


class WordDataSettings(DataSettings):
    columns: TableColumns = None
    """The column of the labels, or those of the words and the labels, by name or by number from 1.
    By default they are `form` and `upos` in CoNLL-U, and otherwise the first and the last."""
    unlabelled: Labels = "auto"
    """The labels that mean no label, with commas between; by default `_` in CoNLL-U. Their words
    are only context."""
    max_length: Length = 128
    """The most tokens that are read at once, if `model.positions` allows as many. A longer sentence
    is read in windows that overlap."""


class LabelModelSettings(BertModelSettings):
    attention_dropout: Annotated[bool, WHEN_FINE_TUNING] = False
    """Drop out attention weights too."""
    head_rate: Annotated[float, Field(ge=1, le=1000)] = 1
    """The output layer's input is scaled by this, so that it learns that many times as fast."""


class LabelTrainSettings(TrainSettings):
    divisor: ClassVar[Any] = "tokens"  # type: ignore[misc]  # they are the labels
    label_smoothing: Annotated[Rate, ANY_TIME] = 0.1
    """The share of each target that is spread over all the labels."""
    subword_dropout: Annotated[Rate, ANY_TIME] = 0.1
    """The chance that a piece is cut in two in training, as those of a new word will be."""
    token_dropout: Annotated[Rate, ANY_TIME] = 0.1
    """The chance that a piece is hidden behind `[MASK]` in training."""
    freeze_words: Annotated[bool, WHEN_FINE_TUNING] = False
    """Leave the word embeddings as they are, which saves much time if they are large."""


class ClassifyTrainSettings(LabelTrainSettings):
    metric: Annotated[Literal["loss", "accuracy", "macro_f1"], WHEN_FINE_TUNING] = "loss"
    """What picks the best model, and what patience and the schedule watch."""


class TagTrainSettings(LabelTrainSettings):
    metric: Annotated[Literal["loss", "accuracy", "macro_f1", "f1"], WHEN_FINE_TUNING] = "loss"
    """What picks the best model, and what patience and the schedule watch."""


class LabelSettings(RecipeSettings):
    data: TextDataSettings | WordDataSettings
    vocab: WordPieceSettings = WordPieceSettings()
    model: LabelModelSettings = LabelModelSettings()
    train: LabelTrainSettings

    defaults = {
        "vocab.keep_marks": True,
        "model.width": 128,
        "model.ffn": 256,
        "model.dropout": 0.1,
        "batch.size": 32,
        "batch.mixed": True,
        "optimizer.weight_decay": 0.1,
        "schedule.name": "linear",
        "schedule.warmup": 0.06,
        "train.epochs": 10,
        "train.final": "last",
    }

    @property
    def longest(self) -> int:
        """The most tokens in a sequence."""
        return min(self.data.max_length, self.model.positions)


class ClassifySettings(LabelSettings):
    data: TextDataSettings = TextDataSettings()
    train: ClassifyTrainSettings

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
