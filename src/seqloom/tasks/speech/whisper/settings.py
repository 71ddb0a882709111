"""The settings of tuning Whisper, and of transcribing with it."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from seqloom.settings.recipe import (
    AttentionModelSettings,
    DecodeSettings,
    Layers,
    TunedTrainSettings,
)
from seqloom.settings.schema import Flat, Section, Share
from seqloom.tasks.speech.recognition.filterbanks import FRAMES_A_SECOND
from seqloom.tasks.speech.recognition.settings import (
    AugmentSettings,
    Beam,
    Metric,
    RecognitionSettings,
    TranscriptDataSettings,
)

STEP_FRAMES = 2
"""The frames in one step of the encoder, and from one of Whisper's times to the next."""


class WhisperDataSettings(TranscriptDataSettings):
    language: Annotated[str, Field(max_length=60)] | None = None
    """The language that is spoken, by its code or its name. By default it is found from the sound.
    So is the nearest to one that Whisper lacks."""
    normalise: bool = True
    """Drop events in brackets from transcripts, and score without case and a sentence's
    punctuation. The model learns those two all the same."""
    max_seconds: Annotated[float, Field(ge=1, le=10_000)] = 30
    """A longer utterance is left out of training and of the loss. It cannot exceed what the model
    hears at once."""


class WhisperFeatureSettings(Section):
    bins: Annotated[int, Field(ge=4, le=128)] = 80
    """Mel filterbanks."""


class WhisperAugmentSettings(AugmentSettings):
    joined: Share = 0.3
    """The sound that an epoch gains, as a share of it, by joining others to some utterances."""
    windows: Share = 0.4
    """The same for what is joined or padded to all of 30 s, as a long recording is heard."""


class WhisperModelSettings(AttentionModelSettings):
    decoder_layers: Layers = 2
    """Layers in the decoder. `model.layers` are the encoder's."""
    positions: Annotated[int, Field(ge=100, le=10_000)] = 1500
    """The steps of 20 ms that the model can hear at once."""
    context: Annotated[int, Field(ge=16, le=10_000)] = 448
    """The most tokens that it can write for those, with its prefix."""

    @property
    def window(self) -> int:
        """The frames that it can hear at once."""
        return self.positions * STEP_FRAMES


class WhisperTrainSettings(TunedTrainSettings):
    metric: Metric = "loss"
    """What picks the best model, and what patience and the schedule watch."""


class WhisperDecodeSettings(DecodeSettings):
    beam: Beam = 5
    """The beam of `transcribe`, `evaluate` and the final scores. 1 is greedy."""
    window: Annotated[float, Field(ge=2, le=10_000)] = 30
    """The most seconds that the model hears at once. A longer recording is cut at its pauses."""


class WhisperSettings(RecognitionSettings):
    data: WhisperDataSettings = WhisperDataSettings()
    features: WhisperFeatureSettings = WhisperFeatureSettings()
    augment: WhisperAugmentSettings = WhisperAugmentSettings()
    model: WhisperModelSettings = WhisperModelSettings()
    train: WhisperTrainSettings
    decode: WhisperDecodeSettings = WhisperDecodeSettings()

    defaults = {
        "batch.tokens": 3000,
        "schedule.name": "linear",
        "schedule.warmup": 0.06,
        "train.init_from": "openai/whisper-small",
        "train.epochs": 5,
        "train.validate_epochs": 3,
        "train.final": "last",
    }

    @model_validator(mode="after")
    def _fits_the_model(self) -> Self:
        most = self.model.window / FRAMES_A_SECOND
        for key, seconds in (
            ("data.max_seconds", self.data.max_seconds),
            ("decode.window", self.decode.window),
        ):
            if seconds > most:
                raise ValueError(
                    f"{key} must be at most {most:g}, which is all that this model hears"
                )
        return self

    @classmethod
    def defaults_beside(cls, chosen: Flat) -> Flat:
        positions = chosen.get("model.positions")
        seconds = positions * STEP_FRAMES / FRAMES_A_SECOND if isinstance(positions, int) else 30
        return super().defaults_beside(chosen) | {
            "data.max_seconds": seconds,
            "decode.window": seconds,
        }
