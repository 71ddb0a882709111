"""The settings of speech to text with CTC."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from seqloom.settings.data import VocabularySize
from seqloom.settings.recipe import DecodeSettings, OptionalWidth, Size, Tune
from seqloom.settings.schema import (
    LOCAL,
    TRAINING_ONLY,
    Flat,
    Section,
    when,
)
from seqloom.settings.trainer import TrainSettings
from seqloom.tasks.sizing import ModelSize, Sizes
from seqloom.tasks.speech.model import SpeechModelSettings
from seqloom.tasks.speech.recognition.settings import Beam, Level, Metric, RecognitionSettings

SIZES = Sizes(
    standard={"model.layers": 6, "model.width": 80, "model.dropout": 0.05, "batch.tokens": 6400},
    ladder=(
        ModelSize({}),
        ModelSize({"model.width": 112}, corpus=1e6, work=60e6, cost=1.5),
        ModelSize({"model.layers": 8, "model.width": 144}, corpus=4e6, work=240e6, cost=3),
        ModelSize({"model.layers": 10, "model.width": 176}, corpus=16e6, work=960e6, cost=5),
    ),
    dropouts={0: 0.05},
    rate=1.6e6,
)

_FOR_LSTM = {
    "model.encoder": "lstm",
    "model.stack": 2,
    "model.layers": 2,
    "model.width": 128,
    "model.dropout": 0.15,
    "batch.tokens": 2000,
    "optimizer.lr": 0.006,
}

_FOR_WAV2VEC = {
    "model.encoder": "wav2vec2",
    "batch.tokens": 3000,
    "train.epochs": 10,
    "train.validate_epochs": 3,
    "decode.window": 20,
}

_ON_FILTERBANKS = when("model.encoder", "convolutions", "lstm")
_LSTM_ONLY = when("model.encoder", "lstm")
_USUAL_WEIGHT = 0.5
_USUAL_BONUS = 2.0


class AudioFeatureSettings(Section):
    sample_rate: Annotated[int, Field(ge=0, le=384_000), TRAINING_ONLY] = 0
    """The rate that all audio is resampled to; 0 is the commonest in the training data."""
    max_rate: Annotated[int, Field(ge=1000, le=384_000), _ON_FILTERBANKS, TRAINING_ONLY] = 16_000
    """The highest rate that `features.sample_rate=0` chooses, if the bins have room at it."""
    bins: Annotated[int, Field(ge=4, le=128), _ON_FILTERBANKS] = 40
    """Mel filterbanks."""
    level: Annotated[Level, _ON_FILTERBANKS] = "sustained"
    """What the filterbanks are measured from: the loudest frame, or the loudest sound that lasts,
    which a click cannot move."""

    @field_validator("sample_rate")
    @classmethod
    def _holds_a_frame(cls, rate: int) -> int:
        if 0 < rate < 1000:
            raise ValueError("give a rate in Hz of at least 1000, or 0")
        return rate


class TranscriptVocabSettings(Section):
    kind: Literal["characters", "subwords"] = "characters"
    """What the model spells with."""
    size: VocabularySize = 500
    """The most entries that the vocabulary may have."""


class CTCModelSettings(SpeechModelSettings):
    size: Annotated[Size, when("model.encoder", "convolutions")] = "auto"
    """What a new run takes for the shape, batch and dropout that are not set: the task's
    `standard` ones, or with `auto` those that suit its corpus and budget."""
    encoder: Literal["convolutions", "lstm", "wav2vec2"] = "convolutions"
    """A stack of convolutions, or of LSTMs. Each has its own shape, batch, dropout and rate, so
    changing it drops those of lower sources. `wav2vec2` comes with `train.init_from`."""
    projection: Annotated[OptionalWidth, _LSTM_ONLY] = 0
    """Above 0, each layer's output is projected to this width."""
    peepholes: Annotated[bool, _LSTM_ONLY] = False
    """Let the gates see the cell."""
    bidirectional: Annotated[bool, _LSTM_ONLY] = True
    """Read the utterance both ways."""
    stack: Annotated[int, Field(ge=1, le=16)] = 3
    """The 10 ms frames that make one step. More is faster, but each symbol needs a step."""


class CTCTrainSettings(TrainSettings):
    metric: Metric = "loss"
    """What picks the best model, and what patience and the schedule watch."""
    tune: Annotated[Tune, when("model.encoder", "wav2vec2")] = "auto"
    """What is trained of the start: its own weights, or LoRA's adapters of its linear layers."""


class CTCDecodeSettings(DecodeSettings):
    beam: Beam = 16
    """The beam of `transcribe`, `evaluate` and the final scores. 1 is greedy, and uses no language
    model."""
    lm: Annotated[str | None, LOCAL] = None
    """Plain text, a corpus or an ARPA file to take the language model from, or `none`. By default
    it is of the training transcripts. That of training is pruned, and stored with the model."""
    lm_weight: Annotated[float, Field(ge=0, le=100)] | Literal["auto"] = "auto"
    """What its log-probabilities are multiplied by. `auto` is chosen on the validation data at the
    end of the run, and is 0.5 until then."""
    word_bonus: Annotated[float, Field(ge=-100, le=100)] | Literal["auto"] = "auto"
    """What it adds for each word, in nats. `auto` is chosen with the weight, or is 2."""
    window: Annotated[float, Field(ge=2, le=10_000)] = 6
    """The most seconds that the model hears at once. A longer recording is cut at its pauses."""

    @property
    def weight_and_bonus(self) -> tuple[float, float]:
        weight = _USUAL_WEIGHT if self.lm_weight == "auto" else self.lm_weight
        return weight, _USUAL_BONUS if self.word_bonus == "auto" else self.word_bonus

    @model_validator(mode="before")
    @classmethod
    def _find_language_model(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "lm" not in values:
            return values
        name = str(values["lm"] or "")
        if name.lower() in ("", "none"):
            return values | {"lm": name.lower() or None}
        return values | {"lm": str(Path(name).expanduser().absolute())}

    @model_validator(mode="after")
    def _uses_its_language_model(self) -> Self:
        if self.lm not in (None, "none") and self.beam == 1:
            raise ValueError("decode.lm needs decode.beam above 1")
        return self


class CTCSettings(RecognitionSettings):
    features: AudioFeatureSettings = AudioFeatureSettings()
    vocab: TranscriptVocabSettings = TranscriptVocabSettings()
    model: CTCModelSettings = CTCModelSettings()
    train: CTCTrainSettings
    decode: CTCDecodeSettings = CTCDecodeSettings()

    defaults = SIZES.standard | {
        "optimizer.lr": 0.012,
        "optimizer.momentum": 0.9,
        "optimizer.betas": [0.9, 0.99],
        "optimizer.weight_decay": 0.1,
        "train.epochs": 60,
        "train.final": "last",
    }

    @classmethod
    def defaults_beside(cls, chosen: Flat) -> Flat:
        encoder = str(chosen.get("model.encoder")).strip().lower()
        own: dict[str, Any] = {"lstm": _FOR_LSTM, "wav2vec2": _FOR_WAV2VEC}
        return super().defaults_beside(chosen) | own.get(encoder, {})

    @classmethod
    def replaced_by(cls, changed: Flat, lower: Flat) -> set[str]:
        replaced = super().replaced_by(changed, lower)
        return replaced | set(_FOR_LSTM) if "model.encoder" in changed else replaced
