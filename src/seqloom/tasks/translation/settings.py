"""The settings and the sizes of the two translation models."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, get_args

import regex
from pydantic import Field, field_validator, model_validator

from seqloom.data.records import require_small
from seqloom.settings.data import DataSettings, TableColumns, VocabularySize
from seqloom.settings.recipe import (
    AttentionModelSettings,
    DecodeSettings,
    LoraSettings,
    ModelSettings,
    RecipeSettings,
    SizedModelSettings,
    Tune,
)
from seqloom.settings.schema import (
    ANY_TIME,
    LOCAL,
    TRAINING_ONLY,
    WHEN_FINE_TUNING,
    Amount,
    Flat,
    Rate,
    Section,
    Whole,
    when,
)
from seqloom.settings.trainer import TrainSettings
from seqloom.tasks.sizing import ModelSize, Sizes, transformer_shape

BEAM_LIMIT = 1000
PARAGRAPH_LIMIT = 100_000
"""The characters of a line that are translated."""
SOURCE_LIMIT = 1024
"""The tokens that are translated at once."""
PAIR_LIMIT = 10_000
"""The tokens on each side of a pair that can be scored."""

SpanKind = Literal[
    "links",
    "emails",
    "placeholders",
    "tags",
    "code",
    "emoji",
    "numbers",
    "scripts",
    "markup",
    "paths",
    "accelerators",
]
_SUBWORDS_ONLY = when("vocab.kind", "subwords")
_LONGEST_LANGUAGE = 24
_TRAINED_FOR_EACH_VALIDATED = 5
_LARGE = {"vocab.size": 8000, "batch.tokens": 4096}

SIZES = Sizes(
    standard={
        "vocab.size": 4000,
        **transformer_shape(3, 128),
        "model.dropout": 0.1,
        "batch.tokens": 2048,
        "data.max_length": 250,
        "train.guided_epochs": 2,
        "train.validate_epochs": 1,
    },
    ladder=(
        ModelSize({"model.layers": 2, "batch.tokens": 1024}),
        ModelSize({}, corpus=150e3, work=2e6),
        ModelSize(transformer_shape(3, 192), corpus=1e6, work=12e6, cost=2),
        ModelSize(transformer_shape(3, 256) | _LARGE, corpus=4e6, work=50e6, cost=4),
        ModelSize(transformer_shape(6, 256) | _LARGE, corpus=16e6, work=200e6, cost=7),
    ),
    dropouts={0: 0.0, 4: 0.1, 40: 0.2},
    rate=200e3,
)


def for_few_pairs(pairs: int) -> Flat:
    """Shrink the vocabulary of a small corpus, which then makes more tokens of the same pairs."""
    if pairs < 1500:
        return {"vocab.size": 500, "data.max_length": 600, "train.guided_epochs": 0}
    if pairs < 2500:
        return {"vocab.size": 1000, "data.max_length": 450, "train.guided_epochs": 0}
    if pairs < 5000:
        return {"vocab.size": 2000, "data.max_length": 350}
    return {}


def epochs_between_validations(share: float) -> int:
    """Keep a validation set that is that share of the corpus from taking much of the budget.

    Translating a pair takes about as long as training on it.
    """
    return max(int(_TRAINED_FOR_EACH_VALIDATED * min(share, 1)), 1)


class PairDataSettings(DataSettings):
    source: str | None = None
    """The source language: the suffix of its files, or the code or name of its column."""
    target: str | None = None
    """The target language, or several with commas between, for one model of them all."""
    columns: TableColumns = None
    """A table's source and target columns, by name or by number from 1, where its header does not
    settle them."""
    max_length: Annotated[int, Field(ge=1, le=PAIR_LIMIT)] = 250
    """Pairs with more tokens on either side are left out of training."""
    protect: Annotated[list[SpanKind], _SUBWORDS_ONLY] = Field(default=[])
    """The kinds of span that pass through unchanged: `all`, `none`, or some of `links`, `emails`,
    `placeholders`, `tags`, `code`, `emoji`, `numbers`, `scripts`, `markup`, `paths` and
    `accelerators`."""
    patterns: Annotated[list[str] | str | None, when("data.protect")] = None
    """A regular expression for spans of your own, which pass through too, or a JSON list."""

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(filter(None, map(str.strip, (self.target or "").split(",")))))

    def for_each_target(self) -> list[Self]:
        """Return these settings as they would be for each target language alone."""
        if len(self.targets) < 2:
            return [self]
        return [self.model_copy(update={"target": language}) for language in self.targets]

    @field_validator("target", mode="before")
    @classmethod
    def _join_languages(cls, value: Any) -> Any:
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else value

    @field_validator("patterns", mode="before")
    @classmethod
    def _list_patterns(cls, value: Any) -> Any:
        if isinstance(value, str) and value.startswith('["'):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        patterns = [value] if isinstance(value, str) else value
        for pattern in patterns if isinstance(patterns, list | tuple) else ():
            try:
                regex.compile(require_small(str(pattern)))
            except regex.error as error:
                raise ValueError(f"this is not a regular expression: {error}") from error
        return patterns if value else None

    @field_validator("protect", mode="before")
    @classmethod
    def _spell_out_kinds(cls, value: Any) -> Any:
        """Store the kinds by name, so that a model keeps them when more are added."""
        given = value if isinstance(value, list | tuple) else [value or "none"]
        names = {str(name).lower() for name in given}
        if unknown := names - {"all", "none", *get_args(SpanKind)}:
            raise ValueError(
                f"{min(unknown)} is not a kind of span; give all, none, or some of "
                + ", ".join(get_args(SpanKind))
            )
        if "none" in names and len(names) > 1:
            raise ValueError("give none alone")
        return [kind for kind in get_args(SpanKind) if kind in names or "all" in names]


class PairVocabSettings(Section):
    kind: Literal["subwords", "words", "marked"] = "subwords"
    """SentencePiece pieces, whole words, or text already cut with `@@` marks. Both sides share
    it."""
    size: VocabularySize = 4000
    """The most entries that the vocabulary may have, apart from bytes and sentinels."""
    bytes: Annotated[bool, _SUBWORDS_ONLY, TRAINING_ONLY] = False
    """Write a character that has no piece as its bytes, so that nothing is unknown."""


class TranslationModelSettings(ModelSettings):
    tied: bool = True
    """Use one matrix for both embeddings and the output layer."""


class TranslationTrainSettings(TrainSettings):
    metric: Annotated[
        Literal["loss", "perplexity", "bleu", "chrf", "corrected"], WHEN_FINE_TUNING
    ] = "bleu"
    """What picks the best model, and what patience and the schedule watch. With
    `decode.valid_beam=0` it is by default the loss. `corrected` is the share of the corrections
    that the model reproduces."""
    corrections: Annotated[bool, when("train.init_from"), WHEN_FINE_TUNING, LOCAL] = False
    """Learn `data.train` by heart, among pairs that the start was trained on. It is the default for
    up to 500 pairs, if those are few beside the start's."""
    tune: Annotated[Tune, when("train.init_from")] = "auto"
    """What is trained of the start: its own weights, or LoRA's adapters of its linear layers."""
    freeze_words: Annotated[bool, when("train.init_from"), WHEN_FINE_TUNING, LOCAL] = False
    """Leave the word embeddings as they are, which saves time if they are large. LoRA always
    does."""
    label_smoothing: Annotated[Rate, ANY_TIME] = 0.1
    """The share of each target that is spread over the whole vocabulary."""
    subword_dropout: Annotated[Rate, _SUBWORDS_ONLY, ANY_TIME] = 0
    """The chance that a piece is taken apart again in training, which shows more spellings of each
    word."""
    subword_delay: Annotated[Whole, when("train.subword_dropout"), _SUBWORDS_ONLY, ANY_TIME] = 0
    """The epochs for which that chance is 0. It then grows to its full size over as many again."""
    guided_alignment: Annotated[Amount, ANY_TIME] = 1.0
    """The weight of a loss that draws one head's attention to the source tokens that a statistical
    aligner links with each target token. Translating and copying are then learned much sooner."""
    guided_epochs: Annotated[Whole, when("train.guided_alignment"), ANY_TIME] = 0
    """The epochs after which that loss is left out, and its time saved; 0 keeps it to the end."""


class BeamSettings(DecodeSettings):
    beam: Annotated[int, Field(ge=1, le=BEAM_LIMIT)] = 5
    """The beam of `translate`, `evaluate` and the final scores."""
    valid_beam: Annotated[int, Field(ge=0, le=BEAM_LIMIT)] = 1
    """The beam of the validations during training; 0 translates nothing there."""
    alpha: Annotated[float, Field(ge=0, le=10)] | Literal["auto"] = "auto"
    """Scores are log-probabilities over ((k + length) / (k + 1)) ^ alpha. `auto` is chosen on the
    validation data at the end of the run, and is 1 until then."""
    k: Amount = 5
    """The k of that penalty."""
    max_length: Annotated[int, Field(ge=1, le=PAIR_LIMIT)] = 1024
    """The most tokens in a translation."""
    max_ratio: Annotated[float, Field(ge=0, le=1000)] = 2
    """Above 0, a translation also ends at this many times its source's tokens, plus 10."""
    split: bool = True
    """Translate a line in parts if it has more sentences, or is longer, than those in training."""
    bleu: Literal["auto", "13a", "intl", "zh", "char", "tweaked", "plain"] = "auto"
    """How BLEU tokenises. `auto` goes by the script of the references."""
    lower_case: bool = False
    """Score BLEU and chrF without regard to case."""

    @property
    def alpha_or_default(self) -> float:
        return 1.0 if self.alpha == "auto" else self.alpha

    def limit_for(self, source_tokens: int) -> int:
        """Return the most tokens in the translation of a source with that many."""
        if not self.max_ratio:
            return self.max_length
        return min(self.max_length, int(source_tokens * self.max_ratio) + 10)


class TranslationSettings(RecipeSettings):
    data: PairDataSettings = PairDataSettings()
    vocab: PairVocabSettings = PairVocabSettings()
    model: TranslationModelSettings
    train: TranslationTrainSettings
    lora: LoraSettings = LoraSettings()
    decode: BeamSettings = BeamSettings()

    defaults = {
        "data.protect": ["all"],
        "vocab.bytes": True,
        "optimizer.lr": 0.01,
        "optimizer.betas": [0.9, 0.98],
        "train.epochs": 15,
    }

    @classmethod
    def defaults_beside(cls, chosen: Flat) -> Flat:
        is_silent = str(chosen.get("decode.valid_beam")) == "0"
        return super().defaults_beside(chosen) | ({"train.metric": "loss"} if is_silent else {})

    @model_validator(mode="after")
    def _can_be_judged(self) -> Self:
        if self.train.metric in ("bleu", "chrf", "corrected") and not self.decode.valid_beam:
            raise ValueError(f"train.metric={self.train.metric} needs decode.valid_beam above 0")
        return self

    @model_validator(mode="after")
    def _can_name_its_targets(self) -> Self:
        targets = self.data.targets
        if len(targets) > 1 and self.vocab.kind != "subwords":
            raise ValueError("several languages in data.target need vocab.kind=subwords")
        if len(targets) > 1 and self.data.columns:
            raise ValueError(
                "data.columns names one target, so with several languages in data.target the "
                "tables need a header that names them"
            )
        if len(targets) > 1 and max(map(len, targets)) > _LONGEST_LANGUAGE:
            raise ValueError(f"a language in data.target may have {_LONGEST_LANGUAGE} characters")
        return self


class TransformerModelSettings(
    TranslationModelSettings, AttentionModelSettings, SizedModelSettings
):
    norm: Literal["pre", "post"] = "pre"
    """Layer normalisation before each sublayer, or after its residual sum."""
    input_norm: bool = False
    """Normalise the embedded input of both stacks too."""
    positions: Literal["paper", "gluon", "rotary", "published"] = "rotary"
    """Sinusoids added to the embeddings, with a frequency for each pair of columns or, as in
    GluonNLP, for each column; or queries and keys rotated in self-attention. A published start
    brings its own."""

    @model_validator(mode="after")
    def _has_whole_heads(self) -> Self:
        """A published model's heads have a size of their own."""
        if self.positions != "published" and self.width % self.heads:
            raise ValueError(
                f"model.width={self.width} must be a multiple of model.heads={self.heads}"
            )
        return self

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

    defaults = {
        **TranslationSettings.defaults,
        **SIZES.standard,
        "batch.mixed": True,
        "optimizer.momentum": 0.85,
        "optimizer.weight_decay": 0.15,
        "train.subword_dropout": 0.1,
        "train.subword_delay": 8,
    }


class GNMTModelSettings(TranslationModelSettings):
    bidirectional: Whole = 1
    """How many of the encoder's lowest layers read both ways. The top layer never does, so a
    single layer makes the default 0."""
    residual: bool = True
    """Add its input to the output of each decoder layer but the first, and of each forward-only
    encoder layer but the first."""
    embedding_dropout: Annotated[bool, TRAINING_ONLY] = True
    """Drop out the embeddings, as well as the layers' outputs."""
    shortcut: bool = True
    """Add the source's embeddings to the encoder's output, and the attention's context to the
    decoder's. With `model.tied`, even an untrained model then writes the token that it looks at."""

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

    defaults = TranslationSettings.defaults | {
        "model.width": 128,
        "model.dropout": 0.1,
        "batch.tokens": 2048,
        "optimizer.weight_decay": 0.05,
        "schedule.warmup": 0.03,
        "train.guided_epochs": 3,
    }
