"""CTC's loss and error rates."""

from collections.abc import Iterator, Sequence
from functools import cache

from torch import Tensor
from torch.nn import functional as F

from seqloom.data.arrays import Indices
from seqloom.errors import import_extra
from seqloom.nn.indexing import pad, to_device
from seqloom.parallel.lanes import Lanes
from seqloom.parallel.sums import Sums
from seqloom.settings.schema import Flat
from seqloom.tasks.inference import decoding_arithmetic
from seqloom.tasks.speech.ctc.assets import CTCAssets
from seqloom.tasks.speech.ctc.dataset import TranscriptBatch, Transcripts
from seqloom.tasks.speech.ctc.search import Search, hear
from seqloom.tasks.speech.ctc.settings import CTCDecodeSettings, CTCSettings
from seqloom.tasks.speech.features import Features, evenly_spaced
from seqloom.tasks.speech.model import SpeechModel
from seqloom.training.task import Decoded, Task

_CALIBRATION_FRAMES = 30_000
_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0)
_BONUSES = (-2.0, 0.0, 1.0, 2.0, 4.0, 6.0)


class CTCTask(Task[SpeechModel]):
    """Maximises the probability of each transcript, summed over its alignments."""

    def __init__(self, model: SpeechModel, assets: CTCAssets, settings: CTCSettings) -> None:
        super().__init__(model)
        self.assets = assets
        self.settings = settings
        self.decoding = settings.decode
        self.jiwer = import_extra("jiwer", "speech")  # now, and not at the first validation

    def criterion(self, output: Tensor, batch: TranscriptBatch) -> Sums:
        logits = self.model.output(output).to(self.model.output.bias.dtype)
        padded = pad(logits.log_softmax(1), batch.layout)  # (utterances, steps, symbols)
        loss = F.ctc_loss(
            padded.transpose(0, 1),
            to_device(batch.targets, padded.device),
            input_lengths=batch.steps.tolist(),
            target_lengths=batch.target_lengths.tolist(),
            blank=self.assets.blank_id,
            reduction="sum",
            zero_infinity=True,
        )
        return {"loss": loss}

    def decode(self, dataset: Transcripts, lanes: Lanes, final: bool) -> Decoded:
        decoding = self.decoding if final else self.decoding.model_copy(update={"beam": 1})
        search = Search(self.assets, decoding)
        hypotheses = [search.text(pieces) for pieces in self._hear(dataset, dataset.items, lanes)]
        clips = [dataset.corpus.clips[item] for item in dataset.items]
        wer, cer = self._error_rates([clip.text for clip in clips], hypotheses)
        lines = [f"{clip.key} {text}" for clip, text in zip(clips, hypotheses, strict=True)]
        return Decoded({"wer": wer, "cer": cer}, lines)

    def calibrate(self, valid: Transcripts, lanes: Lanes) -> Flat:
        """Choose the language model's weight and the word bonus in turn, twice over."""
        decoding = self.decoding
        grids = {"lm_weight": _WEIGHTS, "word_bonus": _BONUSES}
        open_grids = {key: grid for key, grid in grids.items() if getattr(decoding, key) == "auto"}
        if decoding.beam == 1 or not self.assets.language_model or not open_grids:
            return {}
        count = len(valid.items) * _CALIBRATION_FRAMES // int(valid.lengths(0).sum())
        items = evenly_spaced(valid.items, count + 1)
        references = [valid.corpus.clips[item].text for item in items]
        heard = list(self._hear(valid, items, lanes))

        @cache
        def errors(settings: CTCDecodeSettings) -> tuple[float, float]:
            return self._error_rates(references, [*map(Search(self.assets, settings).text, heard)])

        best = decoding.model_copy(update=dict(zip(grids, decoding.weight_and_bonus, strict=True)))
        for key, grid in 2 * list(open_grids.items()):
            nearest_first = sorted(grid, key=lambda value: abs(value - getattr(best, key)))
            best = min((best.model_copy(update={key: x}) for x in nearest_first), key=errors)
        self.decoding = best
        return {f"decode.{key}": getattr(best, key) for key in open_grids}

    def _hear(self, dataset: Transcripts, items: Indices, lanes: Lanes) -> Iterator[list[Features]]:
        settings = self.settings.model_copy(update={"batch": dataset.batch})
        recordings = ((None, [dataset.corpus.stored.features[item]]) for item in items)
        with decoding_arithmetic(self.model, self.decoding).in_use():
            for _, pieces in hear(self.model, self.assets, settings, recordings, lanes):
                yield list(pieces)

    def _error_rates(self, references: Sequence[str], texts: Sequence[str]) -> tuple[float, float]:
        """Return the word error rate, and the character error rate."""
        return float(self.jiwer.wer(references, texts)), float(self.jiwer.cer(references, texts))
