"""The acoustic model of a hybrid recogniser: it classifies frames, and Kaldi decodes its output."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from seqloom.data import dataset
from seqloom.data.arrays import Ints
from seqloom.data.settings import StreamSettings
from seqloom.errors import InputError, log
from seqloom.models.speech import FrameHead, SpeechModel
from seqloom.settings import Section, Whole
from seqloom.tasks.base import Picture, Showcase
from seqloom.tasks.settings import OptionalWidth
from seqloom.tasks.speech.acoustic.alignments import SpeakerStatistics, read_features
from seqloom.tasks.speech.acoustic.corpus import Aligned, Frames, read_aligned
from seqloom.tasks.speech.features import Features, by_frames
from seqloom.tasks.speech.kaldi.archives import index_table, table_in, write_matrices
from seqloom.tasks.speech.kaldi.locations import Locator
from seqloom.tasks.speech.kaldi.records import read_matrix
from seqloom.tasks.speech.task import SpeechData, SpeechSettings, SpeechShape, SpeechTask, spread
from seqloom.training.job import Metrics
from seqloom.training.settings import TrainSettings


class AlignedData(SpeechData):
    format: Literal["kaldi", "htk", "htk_little"] = "kaldi"
    """What a list file names: Kaldi specifiers, or HTK feature files with text files of labels."""
    length_tolerance: Whole = 0
    """Trim an utterance whose frames and labels differ in number by at most this."""


class AlignedFeatures(Section):
    width: OptionalWidth = 0
    """The features in a frame; 0 takes that from the data."""
    normalise: Literal["global", "speaker", "none"] = "global"
    """Mean and variance: from the training data and stored with the model, or from each data
    folder's `cmvn.scp` and `utt2spk`."""


class AcousticShape(SpeechShape):
    classes: OptionalWidth = 0
    """The number of pdfs; 0 is one more than the highest label in the training data."""
    delay: Annotated[int, Field(ge=0, le=1000)] = 5
    """The frames that the model sees past the one it classifies."""


class AcousticTrain(TrainSettings):
    metric: Literal["loss", "frame_accuracy"] = "loss"  # type: ignore[assignment]
    """What picks the best model, and what patience and the schedule watch."""


class AcousticSettings(SpeechSettings):
    data: AlignedData = AlignedData()
    features: AlignedFeatures = AlignedFeatures()
    model: AcousticShape = AcousticShape()
    batch: StreamSettings
    train: AcousticTrain


class AcousticTask(SpeechTask[AcousticSettings]):
    settings_class = AcousticSettings
    rising = ("frame_accuracy",)
    _training: Aligned | None = None

    def learn_assets(self) -> None:
        aligned = self._training = self._aligned(self.training_path, self.settings.features.width)
        mean, deviation = aligned.stored.mean, aligned.stored.deviation
        if self.settings.features.normalise != "global":
            mean, deviation = [0.0] * len(mean), [1.0] * len(mean)
        self.facts = {
            "mean": mean,
            "deviation": deviation,
            "counts": aligned.counts(self.settings.model.classes).tolist(),
        }

    def make_model(self) -> SpeechModel:
        shape = self.settings.model.model_dump(exclude={"init", "init_scale", "classes", "delay"})
        return SpeechModel(self.normaliser(), FrameHead, len(self.facts["counts"]), **shape)

    def read(self, path: str) -> Frames:
        aligned = self._aligned(path, len(self.facts["mean"]))
        aligned.counts(len(self.facts["counts"]))
        return self._frames(aligned, np.arange(len(aligned.keys)), None)

    def read_training(self, path: str, hold_out: bool) -> tuple[Frames, Frames | None]:
        aligned = self._training or self._aligned(path, len(self.facts["mean"]))
        self.facts["counts"] = aligned.counts(len(self.facts["counts"])).tolist()
        items, valid = np.arange(len(aligned.keys)), None
        if hold_out:
            items, held = dataset.hold_out(len(items), "utterances", most=1000)
            valid = self._frames(aligned, held, None)
        return self._frames(aligned, items, self.settings.train.seed), valid

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        return super().metrics(sums) | {"frame_accuracy": sums["correct"] / max(sums["tokens"], 1)}

    @property
    def log_priors(self) -> NDArray[np.float32]:
        """A class seen at most once gets a prior of 1, so that dividing by it gives no boost."""
        counts = np.array(self.facts["counts"], np.float64)
        return np.log(np.where(counts > 1, counts / counts.sum(), 1)).astype(np.float32)

    def log_likelihoods(
        self, features: str, cmvn: str | None = None, utt2spk: str | None = None
    ) -> Iterator[tuple[str, Features]]:
        """Each utterance's key, and a matrix with a row a frame and a column a pdf."""
        with self.locator() as locator:
            yield from self._scored(self._inputs(locator, features, cmvn, utt2spk))

    def forward(
        self, features: str, output: str, cmvn: str | None = None, utt2spk: str | None = None
    ) -> int:
        """Write log-likelihoods for Kaldi's decoders. Returns the number of utterances."""
        with self.locator() as locator:
            inputs = self._inputs(locator, features, cmvn, utt2spk)
            return write_matrices(output, self._scored(inputs), locator)

    def showcase(self, dataset: Frames) -> Showcase:
        aligned, items = dataset.aligned, spread(dataset.items)
        labels = [aligned.labels[item][:500] for item in items]
        frames = [
            aligned.stored.features[i][: len(own)] for i, own in zip(items, labels, strict=True)
        ]
        found, samples = self._undelayed(frames), []
        for item, wanted, best in zip(items, labels, (x.argmax(1) for x in found), strict=True):
            right = f"{(best == wanted).mean():.0%}"
            samples.append((aligned.keys[item], _runs(wanted), _runs(best), right))
        title = f"Posteriors over time for {samples[0][0]}"
        headings = "Utterance", "Aligned pdfs", "Likeliest pdfs", "Frames right"
        return Showcase(headings, samples, Picture(title, np.exp(found[0]).T, "frame", "pdf"))

    def _inputs(
        self, locator: Locator, features: str, cmvn: str | None, utt2spk: str | None
    ) -> Iterator[tuple[str, Features]]:
        """The tables are opened at once, so that their faults come before any output."""
        method = self.settings.features.normalise
        if (method == "speaker") != bool(cmvn) or (utt2spk and not cmvn):
            needs = "needs" if method == "speaker" else "takes no"
            raise InputError(
                f"a model with features.normalise={method} {needs} --cmvn and --utt2spk"
            )
        speakers = SpeakerStatistics.read(cmvn, utt2spk, locator) if cmvn else None
        if os.path.isdir(features):  # noqa: PTH112 - a specifier may be too long to be a path
            features = table_in(Path(features), "feats.scp", "feats.ark")
        entries = index_table(features, read_matrix, locator)

        def read() -> Iterator[tuple[str, Features]]:
            for key, entry in entries.items():
                if len(frames := read_features(entry, len(self.facts["mean"]), speakers)):
                    yield key, frames
                else:
                    log.warning("%s has no frames; skipped", entry.where)

        return read()

    def _scored(self, inputs: Iterator[tuple[str, Features]]) -> Iterator[tuple[str, Features]]:
        log_priors = self.log_priors
        for group in by_frames(inputs):
            found = self._undelayed([frames for _, frames in group])
            yield from ((key, x - log_priors) for (key, _), x in zip(group, found, strict=True))

    def _undelayed(self, utterances: list[Features]) -> list[Features]:
        delay = self.settings.model.delay
        extended = [np.pad(frames, ((0, delay), (0, 0)), "edge") for frames in utterances]
        with self.inference() as lanes:
            found = self.log_posteriors(extended, self.settings.batch.eval_size, lanes)
        return [x[delay:] for x in found]

    def _aligned(self, path: str, width: int) -> Aligned:
        data, by_speaker = self.settings.data, self.settings.features.normalise == "speaker"
        with self.locator() as locator:
            return read_aligned(
                path,
                locator,
                form=data.format,
                width=width,
                by_speaker=by_speaker,
                tolerance=data.length_tolerance,
            )

    def _frames(self, aligned: Aligned, items: Ints, seed: int | None) -> Frames:
        return Frames(aligned, items, self.settings.model.delay, self.settings.batch, seed)


def _runs(labels: Ints) -> str:
    return " ".join(map(str, labels[np.diff(labels, prepend=-1) != 0][:30]))
