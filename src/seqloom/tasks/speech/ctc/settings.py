"""The settings of speech to text with CTC."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from seqloom.settings.data import TableColumns, VocabularySize
from seqloom.settings.recipe import DecodeSettings, OptionalWidth, RecipeSettings, Size
from seqloom.settings.schema import (
    LOCAL,
    NEVER,
    TRAINING_ONLY,
    WHEN_FINE_TUNING,
    Flat,
    Section,
    Share,
    when,
)
from seqloom.settings.trainer import TrainSettings
from seqloom.tasks.sizing import ModelSize, Sizes
from seqloom.tasks.speech.model import SpeechDataSettings, SpeechModelSettings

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

Masks = Annotated[int, Field(ge=0, le=100)]
Level = Literal["peak", "sustained"]

_LSTM_ONLY = when("model.encoder", "lstm")
_USUAL_WEIGHT = 0.5
_USUAL_BONUS = 2.0


class TranscriptDataSettings(SpeechDataSettings):
    columns: TableColumns = None
    """A table's columns of recordings and transcripts, by name or by number from 1, where its
    header does not settle them. Two more name the starts and the ends of segments."""
    normalise: Annotated[bool, NEVER] = True
    """Put transcripts in lower case, and drop a sentence's punctuation and events in brackets, in
    training and scoring alike."""
    max_seconds: Annotated[float, Field(ge=1, le=10_000)] = 60
    """A longer utterance is left out of training and of the loss, whose memory grows with the
    square of its length."""


class AudioFeatureSettings(Section):
    sample_rate: Annotated[int, Field(ge=0, le=384_000), TRAINING_ONLY] = 0
    """The rate that all audio is resampled to; 0 is the commonest in the training data."""
    max_rate: Annotated[int, Field(ge=1000, le=384_000), TRAINING_ONLY] = 16_000
    """The highest rate that `features.sample_rate=0` chooses, if the bins have room at it."""
    bins: Annotated[int, Field(ge=4, le=128)] = 40
    """Mel filterbanks."""
    level: Level = "sustained"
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


class AugmentSettings(Section):
    """How training varies each utterance."""

    changes = WHEN_FINE_TUNING

    speed: Annotated[float, Field(ge=0, le=0.5)] = 0.15
    """The largest share by which tempo and pitch change, each on its own."""
    gain: Annotated[float, Field(ge=0, le=40)] = 4
    """The most decibels by which each region of the spectrum is made louder or softer."""
    noise: Share = 0.5
    """The chance of noise of any colour, 10 to 45 dB below the level."""
    bursts: Share = 0.2
    """The chance of one to three clicks, up to 25 dB above it."""
    reverberation: Share = 0.2
    """The chance of a room that rings for 0.1 to 0.8 s."""
    bandwidth: Share = 0.25
    """The chance of losing up to two fifths of the bins at the top, and a few at the bottom."""
    silence: Share = 0.3
    """The chance of up to half a second of silence at each end. One time in twenty, noise without
    words takes the utterance's place."""
    bands: Masks = 2
    """Frequency bands hidden in each training utterance."""
    band_share: Annotated[Share, when("augment.bands")] = 0.15
    """The widest band, as a share of the bins."""
    gaps: Masks = 2
    """Stretches of time hidden in each."""
    gap_share: Annotated[Share, when("augment.gaps")] = 0.04
    """The longest stretch, as a share of the utterance."""

    @property
    def changes_the_sound(self) -> bool:
        return any([self.noise, self.bursts, self.reverberation, self.bandwidth, self.silence])


class CTCModelSettings(SpeechModelSettings):
    size: Annotated[Size, when("model.encoder", "convolutions")] = "auto"
    """What a new run takes for the shape, batch and dropout that are not set: the task's
    `standard` ones, or with `auto` those that suit its corpus and budget."""
    encoder: Literal["convolutions", "lstm"] = "convolutions"
    """A stack of convolutions, or of LSTMs. Each has its own shape, batch, dropout and rate, so
    changing it drops those of lower sources."""
    projection: Annotated[OptionalWidth, _LSTM_ONLY] = 0
    """Above 0, each layer's output is projected to this width."""
    peepholes: Annotated[bool, _LSTM_ONLY] = False
    """Let the gates see the cell."""
    bidirectional: Annotated[bool, _LSTM_ONLY] = True
    """Read the utterance both ways."""
    stack: Annotated[int, Field(ge=1, le=16)] = 3
    """The 10 ms frames that make one step. More is faster, but each symbol needs a step."""


class CTCTrainSettings(TrainSettings):
    metric: Annotated[Literal["loss", "wer", "cer"], WHEN_FINE_TUNING] = "loss"
    """What picks the best model, and what patience and the schedule watch."""


class CTCDecodeSettings(DecodeSettings):
    beam: Annotated[int, Field(ge=1, le=1000)] = 16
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


class CTCSettings(RecipeSettings):
    data: TranscriptDataSettings = TranscriptDataSettings()
    features: AudioFeatureSettings = AudioFeatureSettings()
    vocab: TranscriptVocabSettings = TranscriptVocabSettings()
    augment: AugmentSettings = AugmentSettings()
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
        is_lstm = str(chosen.get("model.encoder")).strip().lower() == "lstm"
        return super().defaults_beside(chosen) | (_FOR_LSTM if is_lstm else {})

    @classmethod
    def replaced_by(cls, changed: Flat, lower: Flat) -> set[str]:
        replaced = super().replaced_by(changed, lower)
        return replaced | set(_FOR_LSTM) if "model.encoder" in changed else replaced
