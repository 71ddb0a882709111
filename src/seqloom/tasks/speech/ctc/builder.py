"""Speech to text with CTC, straight from audio."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from seqloom.data import dataset
from seqloom.data.arrays import Ints
from seqloom.data.settings import VocabularySize
from seqloom.data.vocabulary import KINDS, Vocabulary, learn_vocabulary
from seqloom.errors import InputError, log, optional, some
from seqloom.files import PathLike
from seqloom.models.speech import BLANK, CTCHead, SpeechModel
from seqloom.settings import Section
from seqloom.tasks.base import Picture, Showcase
from seqloom.tasks.speech.ctc.audio import Clip, find_clips
from seqloom.tasks.speech.ctc.corpus import (
    AugmentSettings,
    Transcribed,
    Transcripts,
    stacked,
    too_short,
)
from seqloom.tasks.speech.features import Features, by_frames, store_features
from seqloom.tasks.speech.kaldi.locations import Found
from seqloom.tasks.speech.task import SpeechSettings, SpeechShape, SpeechTask, spread
from seqloom.training.job import Metrics
from seqloom.training.lanes import Lanes
from seqloom.training.settings import TrainSettings


class AudioFeatures(Section):
    sample_rate: Annotated[int, Field(ge=0, le=384_000)] = 0
    """The rate that all audio must have; 0 is that of the first training recording."""
    bins: Annotated[int, Field(ge=4, le=128)] = 40
    """Mel filterbanks."""


class TranscriptVocab(Section):
    kind: Literal["characters", "subwords"] = "characters"
    """What the model spells with."""
    size: VocabularySize = 500
    """The most entries that the vocabulary may have."""


class CTCShape(SpeechShape):
    bidirectional: bool = True
    """Read the utterance both ways."""
    stack: Annotated[int, Field(ge=1, le=16)] = 2
    """The 10 ms frames that make one step. More is faster, but each symbol needs a step."""


class CTCTrain(TrainSettings):
    metric: Literal["loss", "wer", "cer"] = "loss"  # type: ignore[assignment]
    """What picks the best model, and what patience and the schedule watch."""


class CTCSettings(SpeechSettings):
    features: AudioFeatures = AudioFeatures()
    vocab: TranscriptVocab = TranscriptVocab()
    augment: AugmentSettings = AugmentSettings()
    model: CTCShape = CTCShape()
    train: CTCTrain


class CTCTask(SpeechTask[CTCSettings]):
    settings_class = CTCSettings
    vocabulary: Vocabulary
    _training: Transcribed | None = None

    def learn_assets(self) -> None:
        self.facts, vocab = {"sample_rate": self.settings.features.sample_rate}, self.settings.vocab
        corpus = self._training = self._transcribed(self.training_path)
        self.facts |= {"mean": corpus.stored.mean, "deviation": corpus.stored.deviation}
        text = [clip.text for clip in corpus.clips]
        self.vocabulary = learn_vocabulary(vocab.kind, vocab.size, text, lambda: text)

    def load_assets(self, folder: Path) -> None:
        super().load_assets(folder)
        self.vocabulary = KINDS[self.settings.vocab.kind].load(folder)

    def save_assets(self, folder: Path) -> None:
        super().save_assets(folder)
        self.vocabulary.save(folder)

    def make_model(self) -> SpeechModel:
        shape = self.settings.model.model_dump(exclude={"init", "init_scale", "stack"})
        entry = self.normaliser(self.settings.model.stack)
        return SpeechModel(entry, CTCHead, len(self.vocabulary), **shape)

    def read(self, path: str) -> Transcripts:
        corpus = self._transcribed(path)
        fate = "they count in the error rates but not in the loss"
        targets, _ = self._targets(corpus, path, fate)
        return self._dataset(corpus, targets, np.arange(len(targets)), None)

    def read_training(self, path: str, hold_out: bool) -> tuple[Transcripts, Transcripts | None]:
        corpus, valid = self._training or self._transcribed(path), None
        fate = "they are left out; a lower model.stack may keep them"
        targets, items = self._targets(corpus, path, fate)
        if not len(items):
            raise InputError(f"{path}: every utterance is too short for its transcript")
        if hold_out:
            kept, held = dataset.hold_out(len(items), "utterances", most=1000)
            items, valid = items[kept], self._dataset(corpus, targets, items[held], None)
        return self._dataset(corpus, targets, items, self.settings.train.seed), valid

    def decode_all(
        self, dataset: Transcripts, lanes: Lanes, final: bool
    ) -> tuple[Metrics, list[str]]:
        jiwer, corpus = optional("jiwer", "speech"), dataset.corpus
        clips = [corpus.clips[item] for item in dataset.items]
        features = (corpus.stored.features[item] for item in dataset.items)
        found = self._heard(features, dataset.batch.eval_size, lanes)
        wanted = [clip.text for clip in clips]
        wer, cer = float(jiwer.wer(wanted, found)), float(jiwer.cer(wanted, found))
        lines = [f"{clip.key} {text}" for clip, text in zip(clips, found, strict=True)]
        return {"wer": wer, "cer": cer}, lines

    def transcribe(self, files: Iterable[PathLike]) -> list[str]:
        """The text of each WAV or FLAC file."""
        if isinstance(files, str | Path):
            raise InputError("expected a list of files, not one")
        clips = (Clip("", Found(str(file), Path(file))) for file in files)
        with self.inference() as lanes:
            return self._heard(map(self._filterbanks, clips), self.settings.batch.eval_size, lanes)

    def showcase(self, dataset: Transcripts) -> Showcase:
        corpus, items = dataset.corpus, spread(dataset.items)
        clips = [corpus.clips[item] for item in items]
        with self.inference() as lanes:
            steps = self._steps([corpus.stored.features[item] for item in items], len(items), lanes)
        shown = np.sort(np.argsort(-steps[0].max(0))[:20])
        rows = ["blank" if token == BLANK else self.vocabulary.symbols[token] for token in shown]
        title = f"Posteriors over time for {clips[0].key}"
        picture = Picture(title, np.exp(steps[0][:500, shown]).T, "step", rows)
        samples = [(c.key, self._text(x), c.text) for c, x in zip(clips, steps, strict=True)]
        return Showcase(("Utterance", "Heard", "Transcript"), samples, picture)

    def _heard(self, utterances: Iterable[Features], batch_size: int, lanes: Lanes) -> list[str]:
        groups = ([x for _, x in group] for group in by_frames(enumerate(utterances)))
        return [self._text(x) for group in groups for x in self._steps(group, batch_size, lanes)]

    def _steps(self, utterances: list[Features], batch_size: int, lanes: Lanes) -> list[Features]:
        inputs = [stacked(x, self.settings.model.stack) for x in utterances]
        return self.log_posteriors(inputs, batch_size, lanes)

    def _text(self, log_posteriors: Features) -> str:
        """The best symbol at each step, without repeats or blanks."""
        best = log_posteriors.argmax(1)
        kept = best[(np.diff(best, prepend=BLANK) != 0) & (best != BLANK)]
        return " ".join(self.vocabulary.decode(kept.tolist()).split())

    def _filterbanks(self, clip: Clip) -> Features:
        """Measured from the loudest frame, so that the level of the recording does not matter."""
        features = clip.filterbanks(self.facts["sample_rate"], self.settings.features.bins)
        return features - features.mean(1).max()

    def _transcribed(self, path: str) -> Transcribed:
        with self.locator() as locator:
            clips, sources = find_clips(path, locator), locator.sources()
            self.facts["sample_rate"] = self.facts["sample_rate"] or clips[0].samples()[1]
            pieces = [(sources[clip.found.name], clip.start, clip.end) for clip in clips]
            origin = [pieces, self.facts["sample_rate"], self.settings.features.bins]
            return Transcribed(clips, store_features(origin, clips, self._filterbanks), sources)

    def _targets(self, corpus: Transcribed, path: str, fate: str) -> tuple[list[list[int]], Ints]:
        """Each utterance's ids, and the utterances that are long enough for theirs."""
        targets = self.vocabulary.encode([clip.text for clip in corpus.clips])
        short = too_short(corpus.stored.features.lengths, targets, self.settings.model.stack)
        if keys := [corpus.clips[item].key for item in np.flatnonzero(short)]:
            problem = f"{len(keys)} utterances are too short for their transcripts"
            log.warning("%s: %s (%s); %s", path, problem, some(keys), fate)
        return targets, np.flatnonzero(~short)

    def _dataset(
        self, corpus: Transcribed, targets: list[list[int]], items: Ints, seed: int | None
    ) -> Transcripts:
        settings = self.settings
        return Transcripts(
            corpus, targets, items, settings.model.stack, settings.augment, settings.batch, seed
        )
