"""The settings that every built-in task has, beyond the trainer's."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from seqloom.settings.data import BatchSettings, DataSettings
from seqloom.settings.schema import (
    ANY_TIME,
    LOCAL,
    ON_RESUME,
    TRAINING_ONLY,
    WHEN_FINE_TUNING,
    Positive,
    Rate,
    Section,
    when,
)
from seqloom.settings.trainer import ParallelSettings, TrainerSettings, TrainSettings

Size = Annotated[Literal["auto", "standard"], Field(exclude=True), WHEN_FINE_TUNING]
"""It only chooses other settings, so it is never stored."""
Layers = Annotated[int, Field(ge=1, le=1000)]
Width = Annotated[int, Field(ge=1, le=1_000_000)]
OptionalWidth = Annotated[int, Field(ge=0, le=1_000_000)]
Tune = Annotated[Literal["auto", "all", "lora"], WHEN_FINE_TUNING, LOCAL]
Initialiser = Literal["default", "uniform", "normal", "xavier"]


class ModelSettings(Section):
    layers: Layers = 2
    """Layers in each stack."""
    width: Width = 256
    """Units in a layer."""
    dropout: Annotated[Rate, WHEN_FINE_TUNING | ON_RESUME] = 0
    """The dropout rate; 0 turns all dropout off."""
    init: Annotated[Initialiser, TRAINING_ONLY] = "default"
    """How weight matrices start: as the model prefers, U(±s), N(0, s²), or U(±√(2s / (in +
    out)))."""
    init_scale: Annotated[
        Positive, when("model.init", "uniform", "normal", "xavier"), TRAINING_ONLY
    ] = 0.1
    """The s of `model.init`."""


class SizedModelSettings(ModelSettings):
    """The model of a task that can choose its own size."""

    size: Size = "auto"
    """What a new run takes for the vocabulary, shape, batch and dropout that are not set: the
    task's `standard` ones, or with `auto` those that suit its corpus and budget."""


class AttentionModelSettings(ModelSettings):
    """The shape of a model that is made of the Transformer's blocks."""

    heads: Layers = 4
    """Attention heads. The CPU is fastest when `model.width` / `model.heads` is a multiple of
    16."""
    ffn: Width = 1024
    """Units in each feed-forward block."""
    attention_dropout: Annotated[bool, TRAINING_ONLY] = False
    """Drop out attention weights too."""

    @property
    def attention_dropout_rate(self) -> float:
        return self.dropout if self.attention_dropout else 0.0

    @model_validator(mode="after")
    def _has_whole_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(
                f"model.width={self.width} must be a multiple of model.heads={self.heads}"
            )
        return self


class DecodeSettings(Section):
    """How a trained model gives its answers."""

    changes = ANY_TIME

    precision: Literal["float32", "bfloat16", "int8"] = "float32"
    """The products of search, sampling, scoring, labelling and embedding on the CPU. The losses of
    `evaluate` stay in `float32`."""


class TunedTrainSettings(TrainSettings):
    divisor: ClassVar[Any] = "tokens"  # type: ignore[misc]  # the loss has its own count
    tune: Annotated[Tune, when("train.init_from")] = "auto"
    """What is trained of the start: its own weights, or LoRA's adapters of its linear layers."""
    freeze_words: Annotated[bool, WHEN_FINE_TUNING] = False
    """Leave the word embeddings as they are, which saves much time if they are large. LoRA always
    does."""


class LoraSettings(Section):
    changes = WHEN_FINE_TUNING

    rank: Annotated[int, Field(ge=1, le=1024), when("train.tune", "lora"), LOCAL] = 16
    """The rank of each adapter."""


class RecipeSettings(TrainerSettings):
    """All that a recipe can say. Each task's own class adds keys and sections to it."""

    parallel: ParallelSettings = ParallelSettings()
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    batch: BatchSettings

    @model_validator(mode="after")
    def _names_its_devices_once(self) -> Self:
        if self.parallel.devices and self.parallel.stages > 1:
            raise ValueError("give only one of parallel.devices and parallel.stages")
        if self.parallel.devices and self.train.device != "auto":
            raise ValueError("give only one of parallel.devices and train.device")
        return self

    @model_validator(mode="after")
    def _can_divide(self) -> Self:
        if self.train.divisor == "window" and not getattr(self.batch, "window", 0):
            raise ValueError("train.divisor=window needs batch.window; choose tokens or examples")
        return self
