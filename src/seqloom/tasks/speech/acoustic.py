"""The acoustic model of a hybrid recogniser: it classifies frames, and Kaldi decodes its output."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from seqloom.data import dataset
from seqloom.data.layout import Ints
from seqloom.data.settings import StreamSettings
from seqloom.data.speech.aligned import SpeakerStatistics, read_features, table_in
from seqloom.data.speech.records import read_matrix
from seqloom.data.speech.tables import index_table, write_matrices
from seqloom.errors import InputError, log
from seqloom.models.speech import FrameHead, SpeechModel
from seqloom.settings import Section, Whole
from seqloom.tasks.base import Picture, Showcase
from seqloom.tasks.settings import OptionalWidth
from seqloom.tasks.speech.features import Features, by_frames
from seqloom.tasks.speech.frames import Aligned, Frames, read_aligned
from seqloom.tasks.speech.task import SpeechData, SpeechSettings, SpeechShape, SpeechTask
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
            items, held = dataset.hold_out(len(items), "utterances", most=1000, scattered=True)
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
        locator, speakers = self.locator(), None
        if (self.settings.features.normalise == "speaker") != bool(cmvn) or (utt2spk and not cmvn):
            needs = "needs" if self.settings.features.normalise == "speaker" else "takes no"
            raise InputError(
                f"this model has features.normalise={self.settings.features.normalise}, "
                f"so it {needs} --cmvn and --utt2spk"
            )
        if cmvn:
            speakers = SpeakerStatistics.read(cmvn, utt2spk, locator)
        specifier = (
            table_in(Path(features), "feats.scp", "feats.ark")
            if Path(features).is_dir()
            else features
        )
        entries = index_table(specifier, read_matrix, locator)

        def read() -> Iterator[tuple[str, Features]]:
            for key, entry in entries.items():
                if len(frames := read_features(entry, len(self.facts["mean"]))):
                    yield key, speakers.normalise(entry, frames) if speakers else frames
                else:
                    log.warning("%s has no frames; skipped", entry.where)

        def results() -> Iterator[tuple[str, Features]]:
            with locator:
                for group in by_frames(read()):
                    found = self._undelayed([frames for _, frames in group])
                    yield from (
                        (key, x - self.log_priors) for (key, _), x in zip(group, found, strict=True)
                    )

        return results()

    def forward(
        self, features: str, output: str, cmvn: str | None = None, utt2spk: str | None = None
    ) -> int:
        """Write log-likelihoods for Kaldi's decoders. Returns the number of utterances."""
        matrices = self.log_likelihoods(features, cmvn, utt2spk)
        return write_matrices(output, matrices, self.settings.data.allow_commands)

    def showcase(self, dataset: Frames) -> Showcase:
        aligned, items = dataset.aligned, dataset.items[:6]
        labels = [aligned.labels[item][:500] for item in items]
        found = self._undelayed(
            [
                aligned.stored.features[item][: len(own)]
                for item, own in zip(items, labels, strict=True)
            ]
        )
        samples = [
            (
                aligned.keys[item],
                _runs(own),
                _runs(x.argmax(1)),
                f"{(x.argmax(1) == own).mean():.0%}",
            )
            for item, own, x in zip(items, labels, found, strict=True)
        ]
        picture = Picture(
            f"Posteriors over time for {samples[0][0]}", np.exp(found[0]).T, "frame", "pdf"
        )
        return Showcase(
            ("Utterance", "Aligned pdfs", "Likeliest pdfs", "Frames right"), samples, picture
        )

    def _undelayed(self, utterances: list[Features]) -> list[Features]:
        delay = self.settings.model.delay
        extended = [np.pad(frames, ((0, delay), (0, 0)), "edge") for frames in utterances]
        with self.inference() as lanes:
            return [
                x[delay:]
                for x in self.log_posteriors(extended, self.settings.batch.eval_size, lanes)
            ]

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
