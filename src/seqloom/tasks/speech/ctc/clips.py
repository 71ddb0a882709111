"""Where an utterance is, and what is known of it before it is heard."""

from dataclasses import dataclass

from seqloom.tasks.speech.kaldi.locations import InputFile


@dataclass(frozen=True)
class Clip:
    """Pairs a recording, or the part of it from `start` to `end` in seconds, with its text."""

    key: str
    file: InputFile
    text: str = ""
    start: float = 0.0
    end: float | None = None
    channel: int | None = None
    """The one that is wanted, from 0. Otherwise the channels are averaged."""
    offset: int = 0
    """The byte at which the recording begins, in an archive of several."""
    speaker: str = ""
    recording: str = ""
    """Kaldi's name for the recording, if the clip is one of its segments."""

    @property
    def where(self) -> str:
        """Name the file and any utterance, for messages."""
        return f"{self.file.name}, utterance {self.key}" if self.key else self.file.name
