"""BERT's settings, and those that every encoder has."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from seqloom.settings.data import VOCABULARY_LIMIT, DataSettings
from seqloom.settings.recipe import (
    AttentionModelSettings,
    DecodeSettings,
    LoraSettings,
    RecipeSettings,
    SizedModelSettings,
    TunedTrainSettings,
)
from seqloom.settings.schema import (
    AT_INFERENCE,
    TRAINING_ONLY,
    WHEN_FINE_TUNING,
    Count,
    Location,
    Positive,
    Section,
    Share,
    when,
)
from seqloom.settings.trainer import TrainSettings
from seqloom.tasks.sizing import ModelSize, Sizes, transformer_shape

_LARGE = {"vocab.size": 16_000, "batch.tokens": 4096}

SIZES = Sizes(
    standard={
        "vocab.size": 8000,
        **transformer_shape(3, 128),
        "model.dropout": 0.05,
        "batch.tokens": 2048,
    },
    ladder=(
        ModelSize({"batch.tokens": 1024}),
        ModelSize({}, work=800e3),
        ModelSize(transformer_shape(3, 192), corpus=2e6, work=40e6, cost=2),
        ModelSize(transformer_shape(4, 256) | _LARGE, corpus=8e6, work=160e6, cost=4),
        ModelSize(transformer_shape(8, 256) | _LARGE, corpus=32e6, work=640e6, cost=8),
    ),
    dropouts={0: 0.0, 4: 0.05},
    rate=430e3,
)

Length = Annotated[int, Field(ge=5, le=16_384)]


class DocumentDataSettings(DataSettings):
    layout: Literal["auto", "blank-lines", "wikitext", "lines", "jsonl"] = "auto"
    """What separates documents: blank lines, WikiText's titles, or each line or JSON record is
    one."""
    field: Annotated[str, when("data.layout", "auto", "jsonl")] = "text"
    """The key of the text in JSON Lines records."""
    max_length: Length = 64
    """The most tokens in a sequence, its markers included."""
    short_share: Share = 0.1
    """How often a document is cut into shorter sequences, of a random length."""
    next_sentence: bool = True
    """Train the next-sentence task too. Without it, a sequence is one stretch of text."""


class WordPieceSettings(Section):
    size: Annotated[
        int, Field(ge=20, le=VOCABULARY_LIMIT), when("vocab.file", None), TRAINING_ONLY
    ] = 8000
    """The most WordPieces to learn."""
    file: Annotated[Location, TRAINING_ONLY] = None
    """A `vocab.txt` or `tokenizer.json` to use, in place of learning one."""
    lower_case: Annotated[bool, AT_INFERENCE] = True
    """Lower the case and, unless `vocab.keep_marks`, strip accents. A `tokenizer.json` has its own
    rule."""
    keep_marks: Annotated[bool, when("vocab.file", None), TRAINING_ONLY] = False
    """Keep accents, vowel signs and tone marks, which tell words apart in most scripts."""


class MaskSettings(Section):
    changes = WHEN_FINE_TUNING | AT_INFERENCE

    share: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The share of a sequence's positions that are predicted."""
    most: Count = 20
    """The most positions of one sequence that are."""
    whole_words: bool = False
    """Choose all the pieces of a word together."""


class BertModelSettings(AttentionModelSettings):
    positions: Length = 512
    """The longest input that the model can take."""
    epsilon: Positive = 1e-12
    """Added to the variance in layer normalisation."""
    local_start: Annotated[bool, when("model.init", "default"), TRAINING_ONLY] = False
    """Start each attention head looking at a neighbour, which it would take long to find."""


class PretrainingModelSettings(BertModelSettings, SizedModelSettings):
    unigram_start: Annotated[bool, TRAINING_ONLY] = True
    """Start the output bias at the log-frequencies of the tokens in the training text."""


class BertTrainSettings(TrainSettings):
    divisor: ClassVar[Any] = "tokens"  # type: ignore[misc]  # each loss has its own count
    metric: Annotated[Literal["loss", "masked_accuracy"], WHEN_FINE_TUNING] = "loss"
    """What picks the best model, and what patience and the schedule watch."""


class EncoderDecodeSettings(DecodeSettings):
    prompt: str | None = None
    """For `embed`, the name of one of a published model's prompts, such as `query`, in place of its
    default one."""


class TunedSettings(RecipeSettings):
    """Those of a task that puts a trained encoder to use."""

    vocab: WordPieceSettings = WordPieceSettings()
    model: BertModelSettings = BertModelSettings()
    train: TunedTrainSettings
    lora: LoraSettings = LoraSettings()
    decode: EncoderDecodeSettings = EncoderDecodeSettings()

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


class BertSettings(RecipeSettings):
    data: DocumentDataSettings = DocumentDataSettings()
    vocab: WordPieceSettings = WordPieceSettings()
    masking: MaskSettings = MaskSettings()
    model: PretrainingModelSettings = PretrainingModelSettings()
    train: BertTrainSettings
    decode: EncoderDecodeSettings = EncoderDecodeSettings()

    defaults = SIZES.standard | {
        "vocab.keep_marks": True,
        "model.local_start": True,
        "optimizer.lr": 0.003,
        "optimizer.betas": [0.9, 0.98],
        "optimizer.eps": 1e-06,
        "optimizer.weight_decay": 0.1,
        "train.epochs": 20,
    }

    @model_validator(mode="after")
    def _fits_the_model(self) -> Self:
        if self.data.max_length > self.model.positions:
            raise ValueError(
                f"data.max_length must be at most model.positions={self.model.positions}"
            )
        return self
