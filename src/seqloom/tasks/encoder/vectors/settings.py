"""The settings of `embed`."""

from typing import Annotated, Literal

from seqloom.settings.data import DataSettings, TableColumns
from seqloom.settings.recipe import TunedTrainSettings
from seqloom.settings.schema import WHEN_FINE_TUNING
from seqloom.tasks.encoder.settings import Length, TunedSettings


class PairDataSettings(DataSettings):
    columns: TableColumns = None
    """A table's two texts, and its score if it has one, by name or by number from 1, where its
    header does not settle them."""
    max_length: Length = 256
    """The most tokens of a text in training and evaluation, if the model allows as many."""


class EmbedTrainSettings(TunedTrainSettings):
    metric: Annotated[Literal["loss", "spearman", "recall_at_1"], WHEN_FINE_TUNING] = "loss"
    """What picks the best model, and what patience and the schedule watch."""


class EmbedSettings(TunedSettings):
    data: PairDataSettings = PairDataSettings()
    train: EmbedTrainSettings

    defaults = TunedSettings.defaults | {"vocab.size": 4000, "optimizer.lr": 0.002}
