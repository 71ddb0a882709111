"""The sections that every task's settings have."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from seqloom.data.settings import BatchSettings, DataSettings
from seqloom.models.blocks import BlockShape
from seqloom.models.stack import Initialiser
from seqloom.settings import Positive, Rate, Section, when
from seqloom.training.settings import TrainerSettings

Layers = Annotated[int, Field(ge=1, le=1000)]
Width = Annotated[int, Field(ge=1, le=1_000_000)]
OptionalWidth = Annotated[int, Field(ge=0, le=1_000_000)]


class ModelSettings(Section):
    layers: Layers = 2
    """Layers in each stack."""
    width: Width = 256
    """Units in a layer."""
    dropout: Rate = 0
    """The dropout rate; 0 turns all dropout off."""
    init: Initialiser = "default"
    """How weight matrices start: as the model prefers, U(±s), N(0, s²), or U(±√(2s / (in +
    out)))."""
    init_scale: Annotated[Positive, when("model.init", "uniform", "normal", "xavier")] = 0.1
    """The s of `model.init`."""


class AttentionShape(ModelSettings):
    heads: Layers = 4
    """Attention heads. The CPU is fastest when `model.width` / `model.heads` is a multiple of
    16."""
    ffn: Width = 1024
    """Units in each feed-forward block."""
    attention_dropout: bool = True
    """Drop out attention weights too."""

    def blocks(self, pre_norm: bool) -> BlockShape:
        attention_dropout = self.dropout if self.attention_dropout else 0.0
        return BlockShape(
            self.width, self.heads, self.ffn, self.dropout, attention_dropout, pre_norm
        )

    @model_validator(mode="after")
    def _has_whole_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(
                f"model.width={self.width} must be a multiple of model.heads={self.heads}"
            )
        return self


class Settings(TrainerSettings):
    task: str
    """The kind of model and data."""
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    batch: BatchSettings

    @model_validator(mode="after")
    def _can_divide(self) -> Self:
        if self.train.divisor == "window" and not getattr(self.batch, "window", 0):
            raise ValueError("train.divisor=window needs batch.window; choose tokens or examples")
        return self
