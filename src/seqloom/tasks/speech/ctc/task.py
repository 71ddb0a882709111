"""CTC's loss, and the tuning of its search."""

from collections.abc import Iterator
from functools import cache
from itertools import compress

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.layout import Indices
from seqloom.formats.audio.words import with_words_apart
from seqloom.kernels.devices import on_gpu, pad, to_device
from seqloom.parallel.lanes import Lanes
from seqloom.parallel.micro_batches import Sums
from seqloom.settings.schema import Flat
from seqloom.tasks.loaded import decoding_arithmetic
from seqloom.tasks.speech.ctc.assets import CTCAssets
from seqloom.tasks.speech.ctc.corpus import TranscriptBatch
from seqloom.tasks.speech.ctc.search import CTCModel, Search, log_posteriors_of_pieces
from seqloom.tasks.speech.ctc.settings import CTCDecodeSettings, CTCSettings
from seqloom.tasks.speech.features import Features, evenly_spaced
from seqloom.tasks.speech.recognition.corpus import Transcripts
from seqloom.tasks.speech.recognition.task import RecognitionTask

_CALIBRATION_FRAMES = 30_000
_STEPS = np.array([(0.25, 1), (-0.25, -1), (0, 1), (0, -1), (0.25, 0), (-0.25, 0)])
"""Changes of the weight and the bonus. A higher weight drops words unless the bonus rises too."""
_MOST_STEPS = 5
_LEAST_SAVING = 3  # fewer words may well be chance


class CTCTask(RecognitionTask[CTCModel]):
    """Maximises the probability of each transcript, summed over its alignments."""

    def __init__(self, model: CTCModel, assets: CTCAssets, settings: CTCSettings) -> None:
        super().__init__(model, settings.data.normalise)
        self.assets = assets
        self.settings = settings
        self.decoding = settings.decode

    def criterion(self, output: Tensor, batch: TranscriptBatch) -> Sums:
        logits = self.model.output(output).to(self.model.output.weight.dtype)
        padded = pad(logits.log_softmax(1), batch.layout)  # (utterances, steps, symbols)
        if not on_gpu(padded):  # other accelerators, such as Apple's, have no such operator
            padded = padded.cpu()
        loss = F.ctc_loss(
            padded.transpose(0, 1),
            to_device(batch.targets, padded.device),
            input_lengths=batch.steps.tolist(),
            target_lengths=batch.target_lengths.tolist(),
            blank=self.assets.blank_id,
            reduction="sum",
            zero_infinity=True,
        )
        return {"loss": loss.to(output.device)}

    def texts(self, dataset: Transcripts, lanes: Lanes, is_greedy: bool) -> list[str]:
        decoding = self.decoding.model_copy(update={"beam": 1}) if is_greedy else self.decoding
        search = Search(self.assets, decoding)
        return [*map(search.text, self._log_posteriors(dataset, dataset.items, lanes))]

    def calibrate(self, valid: Transcripts, lanes: Lanes) -> Flat:
        """Climb from the usual weight and bonus, for as long as a step saves several words."""
        decoding = self.decoding
        keys = "lm_weight", "word_bonus"
        is_open = np.array([getattr(decoding, key) == "auto" for key in keys])
        if decoding.beam == 1 or not self.assets.language_model or not is_open.any():
            return {}
        count = len(valid.items) * _CALIBRATION_FRAMES // int(valid.lengths(0).sum())
        items = evenly_spaced(valid.items, count + 1)
        references = [with_words_apart(valid.corpus.clips[item].text) for item in items]
        posteriors = list(self._log_posteriors(valid, items, lanes))

        def settings_at(point: tuple[float, ...]) -> CTCDecodeSettings:
            return decoding.model_copy(update=dict(zip(keys, point, strict=True)))

        @cache
        def wrong_words(point: tuple[float, ...]) -> int:
            texts = map(Search(self.assets, settings_at(point)).text, posteriors)
            found = self.jiwer.process_words(references, [*map(with_words_apart, texts)])
            return found.substitutions + found.deletions + found.insertions

        best: tuple[float, ...] = decoding.weight_and_bonus
        for _ in range(_MOST_STEPS):
            nearby = (np.array(best) + _STEPS * is_open).clip([0, -100], 100)
            rival = min(map(tuple, nearby.tolist()), key=wrong_words)
            if wrong_words(best) - wrong_words(rival) < _LEAST_SAVING:
                break
            best = rival
        self.decoding = settings_at(best)
        return {f"decode.{key}": getattr(self.decoding, key) for key in compress(keys, is_open)}

    def _log_posteriors(
        self, dataset: Transcripts, items: Indices, lanes: Lanes
    ) -> Iterator[list[Features]]:
        settings = self.settings.model_copy(update={"batch": dataset.batch})
        recordings = ((None, [dataset.corpus.stored.features[item]]) for item in items)
        with decoding_arithmetic(self.model, self.decoding).in_use():
            for _, pieces in log_posteriors_of_pieces(
                self.model, self.assets, settings, recordings, lanes
            ):
                yield list(pieces)
