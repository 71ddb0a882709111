"""A trained CTC model: transcribing."""

from collections.abc import Iterable
from pathlib import Path

from seqloom.errors import InputError
from seqloom.files import PathLike
from seqloom.tasks.loaded import LoadedModel
from seqloom.tasks.speech.ctc.assets import CTCAssets
from seqloom.tasks.speech.ctc.audio import Clip
from seqloom.tasks.speech.ctc.corpus import features_of
from seqloom.tasks.speech.ctc.search import transcribe
from seqloom.tasks.speech.ctc.settings import CTCSettings
from seqloom.tasks.speech.kaldi.locations import InputFile
from seqloom.tasks.speech.model import SpeechModel


class Recognizer(LoadedModel[CTCSettings, CTCAssets, SpeechModel]):
    """Turns recordings into text."""

    def transcribe(self, files: Iterable[PathLike]) -> list[str]:
        """Return the text of each WAV or FLAC file."""
        if isinstance(files, str | Path):
            raise InputError("expected a list of files, not one")
        settings = self._settings
        sample_rate = self._assets.statistics.sample_rate
        clips = (Clip("", InputFile(str(file), Path(file))) for file in files)
        with self._decoding(settings.decode) as lanes:
            return transcribe(
                self._model,
                self._assets,
                (features_of(clip, sample_rate, settings.features.bins) for clip in clips),
                stack=settings.model.stack,
                batch_size=settings.batch.eval_size,
                lanes=lanes,
            )
