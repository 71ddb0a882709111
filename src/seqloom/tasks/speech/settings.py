"""The settings that the two speech tasks share."""

from typing import Annotated

from seqloom.settings.data import DataSettings
from seqloom.settings.recipe import ModelSettings, OptionalWidth
from seqloom.settings.schema import ANY_TIME, LOCAL
from seqloom.tasks.speech.kaldi.locations import Locator


class SpeechDataSettings(DataSettings):
    allow_commands: Annotated[bool, ANY_TIME, LOCAL] = False
    """Run the `command |` entries of Kaldi's tables. Taken from the command line or the API
    only."""

    def locator(self) -> Locator:
        """Make what finds and reads the inputs that the data names."""
        return Locator(self.allow_commands, self.encoding)


class SpeechModelSettings(ModelSettings):
    projection: OptionalWidth = 0
    """Above 0, each layer's output is projected to this width."""
    peepholes: bool = False
    """Let the gates see the cell."""
