"""The GNMT task."""

from typing import Any, Self

from pydantic import model_validator

from seqloom.models.gnmt import GNMT
from seqloom.settings import Whole
from seqloom.tasks.translation.settings import PairSettings, PairShape
from seqloom.tasks.translation.task import TranslationTask


class GNMTShape(PairShape):
    bidirectional: Whole = 1
    """How many of the encoder's lowest layers read both ways. The top layer never does, so a
    single layer makes the default 0."""
    residual: bool = False
    """Add its input to the output of each decoder layer but the first, and of each forward-only
    encoder layer but the first."""
    embedding_dropout: bool = False
    """Drop out the embeddings, as well as the layers' outputs."""

    @model_validator(mode="before")
    @classmethod
    def _default_by_depth(cls, values: Any) -> Any:
        single = isinstance(values, dict) and str(values.get("layers")) == "1"
        return {"bidirectional": 0} | values if single else values

    @model_validator(mode="after")
    def _ends_in_one_direction(self) -> Self:
        if self.bidirectional >= self.layers:
            raise ValueError("model.bidirectional must be less than model.layers")
        return self


class GNMTSettings(PairSettings):
    model: GNMTShape = GNMTShape()


class GNMTTask(TranslationTask[GNMTSettings]):
    settings_class = GNMTSettings
    layout = GNMT.layout

    def make_model(self) -> GNMT:
        shape = self.settings.model.model_dump(exclude={"init", "init_scale"})
        return GNMT(len(self.vocabulary), smoothing=self.settings.train.label_smoothing, **shape)
