"""The settings of transcribed corpora, and of their augmentation."""

from typing import Annotated, Literal

from pydantic import Field

from seqloom.formats.audio.corpora import ClipFinder
from seqloom.formats.kaldi.locations import Locator
from seqloom.settings.data import TableColumns
from seqloom.settings.recipe import DecodeSettings, LoraSettings, RecipeSettings
from seqloom.settings.schema import WHEN_FINE_TUNING, Section, Share, when
from seqloom.tasks.speech.model import SpeechDataSettings

Masks = Annotated[int, Field(ge=0, le=100)]
Level = Literal["peak", "sustained"]
Metric = Annotated[Literal["loss", "wer", "cer"], WHEN_FINE_TUNING]
Beam = Annotated[int, Field(ge=1, le=1000)]

_ON_SPECTRA = when("model.encoder", "convolutions", "lstm", None)
"""wav2vec 2.0 reads the samples themselves."""


class TranscriptDataSettings(SpeechDataSettings):
    columns: TableColumns = None
    """A table's columns of recordings and transcripts, by name or by number from 1, where its
    header does not settle them. Two more name the starts and the ends of segments."""
    tier: TableColumns = None
    """The tiers of ELAN or Praat that hold transcripts, by name or by number from 1, where a file
    does not settle them. `tx` stands for every speaker's, as `tx@A`, and `*` for any characters."""
    normalise: bool = True
    """Put transcripts in lower case, and drop a sentence's punctuation and events in brackets, in
    training and scoring alike."""
    max_seconds: Annotated[float, Field(ge=1, le=10_000)] = 60
    """A longer utterance is left out of training and of the loss, whose memory grows with the
    square of its length."""

    def finder(self, locator: Locator) -> ClipFinder:
        return ClipFinder(locator, self.columns, self.tier)


class AugmentSettings(Section):
    """How training varies each utterance."""

    changes = WHEN_FINE_TUNING

    speed: Annotated[float, Field(ge=0, le=0.5)] = 0.15
    """The largest share by which tempo and pitch change: each on its own, but for wav2vec 2.0
    together."""
    gain: Annotated[float, Field(ge=0, le=40), _ON_SPECTRA] = 4
    """The most decibels by which each region of the spectrum is made louder or softer."""
    noise: Annotated[Share, _ON_SPECTRA] = 0.5
    """The chance of noise of any colour, 10 to 45 dB below the level."""
    bursts: Annotated[Share, _ON_SPECTRA] = 0.2
    """The chance of one to three clicks, up to 25 dB above it."""
    reverberation: Annotated[Share, _ON_SPECTRA] = 0.2
    """The chance of a room that rings for 0.1 to 0.8 s."""
    bandwidth: Annotated[Share, _ON_SPECTRA] = 0.25
    """The chance of losing up to two fifths of the bins at the top, and a few at the bottom."""
    silence: Annotated[Share, _ON_SPECTRA] = 0.3
    """The chance of up to half a second of silence at each end. One time in twenty, noise without
    words takes the utterance's place."""
    bands: Annotated[Masks, _ON_SPECTRA] = 2
    """Frequency bands hidden in each training utterance."""
    band_share: Annotated[Share, when("augment.bands"), _ON_SPECTRA] = 0.15
    """The widest band, as a share of the bins."""
    gaps: Masks = 2
    """Stretches of time hidden in each."""
    gap_share: Annotated[Share, when("augment.gaps")] = 0.04
    """The longest stretch, as a share of the utterance."""

    @property
    def changes_the_sound(self) -> bool:
        return any([self.noise, self.bursts, self.reverberation, self.bandwidth, self.silence])


class RecognitionSettings(RecipeSettings):
    data: TranscriptDataSettings = TranscriptDataSettings()
    augment: AugmentSettings = AugmentSettings()
    lora: LoraSettings = LoraSettings()
    decode: DecodeSettings = DecodeSettings()
