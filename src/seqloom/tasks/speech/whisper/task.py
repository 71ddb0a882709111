"""Whisper's loss."""

from collections.abc import Mapping

from torch import Tensor

from seqloom.kernels.devices import take
from seqloom.parallel.lanes import Lanes
from seqloom.parallel.micro_batches import Sums
from seqloom.settings.schema import Flat
from seqloom.tasks.loaded import decoding_arithmetic
from seqloom.tasks.speech.recognition.corpus import Transcripts
from seqloom.tasks.speech.recognition.task import RecognitionTask
from seqloom.tasks.speech.whisper.assets import WhisperAssets
from seqloom.tasks.speech.whisper.model import Whisper, WhisperBatch
from seqloom.tasks.speech.whisper.search import WhisperListener
from seqloom.tasks.speech.whisper.settings import WhisperSettings
from seqloom.training.task import Metrics


class WhisperTask(RecognitionTask[Whisper]):
    objective = {"loss": "targets"}

    def __init__(self, model: Whisper, assets: WhisperAssets, settings: WhisperSettings) -> None:
        super().__init__(model, settings.data.normalise)
        self.assets = assets
        self.settings = settings

    def criterion(self, output: Tensor, batch: WhisperBatch) -> Sums:
        if not len(batch.scored):
            return {"loss": 0 * output.sum()}
        return {
            "loss": self.model.output.cross_entropy(take(output, batch.scored), batch.targets).total
        }

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        return {"loss": sums["loss"] / max(sums["targets"], 1), "tokens": int(sums["tokens"])}

    def texts(self, dataset: Transcripts, lanes: Lanes, is_greedy: bool) -> list[str]:
        decode = self.settings.decode.model_copy(update={"beam": 1} if is_greedy else {})
        settings = self.settings.model_copy(update={"decode": decode, "batch": dataset.batch})
        listener = WhisperListener(self.model, self.assets, settings, has_times=False)
        with decoding_arithmetic(self.model, decode).in_use():
            return listener.texts((dataset.corpus.stored.features[x] for x in dataset.items), lanes)

    def calibrate(self, valid: Transcripts, lanes: Lanes) -> Flat:
        """Show among the model's settings the language that was found."""
        found = not self.settings.data.language and self.assets.generation.language
        return {"data.language": found} if found else {}

    def after_update(self) -> None:
        self.model.front.is_tuned.fill_(1)
