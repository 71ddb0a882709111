"""Error rates."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from seqloom.errors import import_extra
from seqloom.formats.audio.words import with_words_apart
from seqloom.parallel.lanes import Lanes
from seqloom.tasks.speech.recognition.corpus import Transcripts
from seqloom.training.task import Decoded, M, Metrics, Task


class RecognitionTask(Task[M], ABC):
    fills_lanes = True

    def __init__(self, model: M, normalises: bool) -> None:
        super().__init__(model)
        self.normalises = normalises
        self.jiwer = import_extra("jiwer", "speech")  # now, and not at the first validation

    @abstractmethod
    def texts(self, dataset: Transcripts, lanes: Lanes, is_greedy: bool) -> list[str]:
        """Transcribe each utterance."""

    def decode(self, dataset: Transcripts, lanes: Lanes, final: bool) -> Decoded:
        texts = self.texts(dataset, lanes, is_greedy=not final)
        clips = [dataset.corpus.clips[item] for item in dataset.items]
        lines = [f"{clip.key} {text}" for clip, text in zip(clips, texts, strict=True)]
        if self.normalises:
            texts = [*map(dataset.corpus.normalisation, texts)]
        return Decoded(self._error_rates([clip.text for clip in clips], texts), lines)

    def chance_in(self, metric: str, first: Metrics, second: Metrics) -> float:
        """Take two standard deviations of the difference between two counts of errors."""
        if metric != "wer":
            return 0.0
        return 2 * math.sqrt(
            (float(first["wer"]) + float(second["wer"])) / max(int(first["words"]), 1)
        )

    def baselines(self, train: Transcripts, valid: Transcripts) -> Metrics:
        return {"silence_wer": 1.0}

    def _error_rates(self, references: Sequence[str], texts: Sequence[str]) -> Metrics:
        cer = self.jiwer.cer(references, texts)
        if self.normalises:
            references, texts = ([*map(with_words_apart, x)] for x in (references, texts))
        words = sum(len(reference.split()) for reference in references)
        return {"wer": float(self.jiwer.wer(references, texts)), "cer": float(cer), "words": words}
