"""The settings and the sizes of the three language models."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from seqloom.settings.data import DataSettings, StreamSettings, VocabularySize
from seqloom.settings.recipe import (
    AttentionModelSettings,
    DecodeSettings,
    LoraSettings,
    ModelSettings,
    OptionalWidth,
    RecipeSettings,
    SizedModelSettings,
    Tune,
    Width,
)
from seqloom.settings.schema import (
    AT_INFERENCE,
    LOCAL,
    TRAINING_ONLY,
    WHEN_FINE_TUNING,
    Amount,
    Count,
    Flat,
    Section,
    Whole,
    when,
)
from seqloom.settings.trainer import TrainSettings
from seqloom.tasks.sizing import ModelSize, Sizes, transformer_shape

CACHE_LIMIT = 30
"""The most that a number of the neural cache may be. Its votes then stay within float32."""

_HIERARCHICAL = when("model.cell", "hmlstm")
_LARGE = {"vocab.size": 7936, "batch.tokens": 8192}

TEXT_SIZES = Sizes(
    standard={
        "vocab.size": 3840,
        **transformer_shape(4, 128),
        "model.context": 256,
        "model.dropout": 0.05,
        "batch.tokens": 4096,
    },
    ladder=(
        ModelSize({"model.layers": 2, "batch.tokens": 2048}),
        ModelSize({}, corpus=500e3, work=3e6),
        ModelSize(transformer_shape(4, 192), corpus=4e6, work=25e6, cost=2),
        ModelSize(transformer_shape(4, 256) | _LARGE, corpus=16e6, work=100e6, cost=4),
        ModelSize(transformer_shape(8, 256) | _LARGE, corpus=64e6, work=400e6, cost=7),
    ),
    dropouts={0: 0.0, 2: 0.05, 6: 0.15, 20: 0.3},
    small_corpora={150e3: {"vocab.size": 768}, 400e3: {"vocab.size": 1792}},
    rate=400e3,
)


def _lstm_shape(layers: int, width: int, embedding: int) -> dict[str, int]:
    return {"model.layers": layers, "model.width": width, "model.embedding": embedding}


WORD_SIZES = Sizes(
    standard={
        "vocab.size": 30_000,
        **_lstm_shape(1, 256, 160),
        "model.dropout": 0.25,
        "batch.size": 64,
    },
    ladder=(
        ModelSize({"batch.size": 32}),
        ModelSize({}, corpus=200e3, work=3e6),
        ModelSize(_lstm_shape(1, 384, 256), corpus=2e6, work=25e6, cost=2),
        ModelSize(_lstm_shape(1, 640, 320), corpus=8e6, work=100e6, cost=4),
        ModelSize(_lstm_shape(2, 640, 400), corpus=32e6, work=400e6, cost=8),
    ),
    dropouts={0: 0.1, 3: 0.25, 20: 0.35},
    small_corpora={200e3: {"model.dropout": 0.5}},
    rate=480e3,
)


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
    tied: bool = True
    """Use the word vectors as the output layer too, through a projection if the widths differ."""
    embedding_dropout: Annotated[bool, TRAINING_ONLY] = True
    """Drop out the word vectors, as well as each layer's output."""
    zipf_start: Annotated[bool, TRAINING_ONLY] = True
    """Start the output layer's bias at the words' frequencies by Zipf's law, and not at 0."""


class WordTrainSettings(LanguageTrainSettings):
    sampled_words: Annotated[Whole, WHEN_FINE_TUNING] = 0
    """Above 0, training scores each target against a sample of this many words, if the vocabulary
    has more. Evaluation takes all the words. Giving `train.init_from` or `data.weights` turns it
    off, since they upset the order of frequency in which it takes the vocabulary to be."""


class WordDecodeSettings(DecodeSettings):
    cache: bool | list[float] = True
    """In `evaluate` and `score`, make the words that a text has already used likelier. `true` fits
    the weight, the sharpness and the fading of that cache to the validation data at the end of the
    run, and is off until then."""

    @field_validator("cache", mode="wrap")
    @classmethod
    def _is_a_switch_or_three_numbers(cls, value: Any, parse: Callable[[Any], Any]) -> Any:
        with suppress(ValidationError):
            cache = parse(value[0] if isinstance(value, list) and len(value) == 1 else value)
            if isinstance(cache, bool) or [0 <= x <= CACHE_LIMIT for x in cache] == [True] * 3:
                return cache
        raise ValueError(f"give true, false, or three numbers from 0 to {CACHE_LIMIT}")

    @property
    def fitted_cache(self) -> list[float]:
        return [] if isinstance(self.cache, bool) else self.cache


class WordSettings(RecurrentSettings):
    train: WordTrainSettings
    decode: WordDecodeSettings = WordDecodeSettings()
    model: WordModelSettings = WordModelSettings()

    defaults = WORD_SIZES.standard | {
        "batch.window": 35,
        "batch.rotate": True,
        "optimizer.lr": 0.008,
        "optimizer.betas": [0.9, 0.99],
        "optimizer.weight_decay": 0.1,
        "schedule.warmup": 0.03,
        "train.epochs": 6,
        "train.sampled_words": 2048,
    }

    @classmethod
    def replaced_by(cls, changed: Flat, lower: Flat) -> set[str]:
        replaced = super().replaced_by(changed, lower)
        is_upset = changed.get("train.init_from") or changed.get("data.weights")
        return replaced | {"train.sampled_words"} if is_upset else replaced


class CharacterDataSettings(LanguageDataSettings):
    strip: bool = False
    """Remove white space from both ends of each line."""


class CharacterModelSettings(ModelSettings):
    cell: Literal["lstm", "hmlstm"] = "lstm"
    """An ordinary stack, or the hierarchical multiscale LSTM, which is slower and which `segment`
    needs."""
    embedding: Width = 64
    """The width of the character vectors."""
    readout: Width = 192
    """The width of the gated output module."""
    layer_norm: Annotated[bool, _HIERARCHICAL] = True
    """Normalise each matrix product in the cell."""
    slope: Annotated[float, Field(ge=1), _HIERARCHICAL, TRAINING_ONLY] = 3
    """The slope of the boundary's gradient grows from 1 to this."""
    slope_epochs: Annotated[Count, _HIERARCHICAL, TRAINING_ONLY] = 10
    """The epochs that it takes to get there."""
    boundary_norm: Annotated[Amount, _HIERARCHICAL, TRAINING_ONLY] = 1.9365
    """Above 0, the largest norm of the weights that decide each boundary."""

    @property
    def has_boundaries(self) -> bool:
        return self.cell == "hmlstm" and self.layers > 1


class CharacterSettings(RecurrentSettings):
    data: CharacterDataSettings = CharacterDataSettings()
    model: CharacterModelSettings = CharacterModelSettings()

    defaults = {
        "model.layers": 3,
        "model.width": 128,
        "model.dropout": 0.05,
        "batch.size": 32,
        "batch.window": 64,
        "batch.rotate": True,
        "optimizer.lr": 0.006,
        "optimizer.betas": [0.9, 0.99],
        "optimizer.weight_decay": 0.1,
        "schedule.warmup": 0.03,
        "train.epochs": 8,
    }


class PieceVocabSettings(VocabSettings):
    size: VocabularySize = 3840
    """The most entries that the vocabulary may have, apart from the 256 bytes."""


class TextModelSettings(AttentionModelSettings, SizedModelSettings):
    context: Annotated[int, Field(ge=2, le=8192), WHEN_FINE_TUNING | AT_INFERENCE] = 256
    """The most tokens of a text's window, or of a chat that is trained on. For chats it is by
    default 1,024."""

    @model_validator(mode="after")
    def _can_rotate(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("rotary positions need model.width / model.heads to be even")
        return self


class TextDecodeSettings(DecodeSettings):
    lines_apart: bool | Literal["auto"] = "auto"
    """Sample each line with no sight of those before. `auto` becomes true at the end of a run whose
    documents have one line each, since its model has never seen what follows a line."""


class TextDataSettings(LanguageDataSettings):
    chats: bool = True
    """Read records with a prompt and a completion, or with messages, as chats, even if they have a
    `text` too. Another `data.field` turns that off."""


class TextTrainSettings(TrainSettings):
    metric: Annotated[
        Literal["loss", "perplexity", "token_accuracy", "exact_match"], WHEN_FINE_TUNING
    ] = "loss"
    """What picks the best model, and what patience and the schedule watch. The last two are for
    chats, and `token_accuracy` is the default for those of a published model."""
    tune: Annotated[Tune, when("train.init_from")] = "auto"
    """What is trained of the start: its own weights, or LoRA's adapters of its linear layers."""
    freeze_words: Annotated[bool, when("train.init_from"), WHEN_FINE_TUNING, LOCAL] = False
    """Leave the word embeddings as they are. LoRA always does."""


class TextSettings(LanguageSettings):
    data: TextDataSettings = TextDataSettings()
    train: TextTrainSettings  # type: ignore[assignment]  # it has one more metric
    lora: LoraSettings = LoraSettings()
    decode: TextDecodeSettings = TextDecodeSettings()
    vocab: PieceVocabSettings = PieceVocabSettings()
    model: TextModelSettings = TextModelSettings()

    defaults = TEXT_SIZES.standard | {
        "batch.mixed": True,
        "optimizer.lr": 0.01,
        "optimizer.momentum": 0.85,
        "optimizer.betas": [0.9, 0.98],
        "optimizer.weight_decay": 0.1,
        "schedule.warmup": 0.03,
        "train.epochs": 4,
    }
