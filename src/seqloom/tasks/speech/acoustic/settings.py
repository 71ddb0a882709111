"""The acoustic model's settings."""

from typing import Annotated, Literal

from pydantic import Field

from seqloom.settings.data import StreamSettings
from seqloom.settings.recipe import DecodeSettings, OptionalWidth, RecipeSettings
from seqloom.settings.schema import AT_INFERENCE, TRAINING_ONLY, WHEN_FINE_TUNING, Section, Whole
from seqloom.settings.trainer import TrainSettings
from seqloom.tasks.speech.model import SpeechDataSettings, SpeechModelSettings


class AlignedDataSettings(SpeechDataSettings):
    format: Literal["kaldi", "htk", "htk_little"] = "kaldi"
    """What a list file names: Kaldi specifiers, or HTK feature files with text files of labels."""
    length_tolerance: Whole = 0
    """Trim an utterance whose frames and labels differ in number by at most this."""


class AcousticFeatureSettings(Section):
    width: Annotated[OptionalWidth, TRAINING_ONLY] = 0
    """The features in a frame; 0 takes that from the data."""
    normalise: Annotated[Literal["global", "speaker", "none"], AT_INFERENCE] = "global"
    """Mean and variance: from the training data and stored with the model, or from each data
    folder's `cmvn.scp` and `utt2spk`."""


class AcousticModelSettings(SpeechModelSettings):
    classes: Annotated[OptionalWidth, TRAINING_ONLY] = 0
    """The number of pdfs; 0 is one more than the highest label in the training data."""
    delay: Annotated[int, Field(ge=0, le=1000)] = 5
    """The frames that the model sees past the one it classifies."""


class AcousticTrainSettings(TrainSettings):
    metric: Annotated[Literal["loss", "frame_accuracy"], WHEN_FINE_TUNING] = "frame_accuracy"
    """What picks the best model, and what patience and the schedule watch."""


class AcousticSettings(RecipeSettings):
    data: AlignedDataSettings = AlignedDataSettings()
    features: AcousticFeatureSettings = AcousticFeatureSettings()
    model: AcousticModelSettings = AcousticModelSettings()
    batch: StreamSettings
    train: AcousticTrainSettings
    decode: DecodeSettings = DecodeSettings()

    defaults = {
        "model.projection": 128,
        "model.peepholes": True,
        "model.dropout": 0.15,
        "batch.tokens": 1500,
        "optimizer.lr": 0.008,
        "optimizer.betas": [0.9, 0.99],
        "optimizer.weight_decay": 0.1,
        "train.epochs": 15,
    }
