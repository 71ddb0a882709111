"""A trained acoustic model: log-likelihoods for Kaldi's decoders, and samples for the report."""

from collections.abc import Iterator

import numpy as np

from seqloom.data.layout import Ids
from seqloom.errors import InputError, log
from seqloom.formats.kaldi.locations import Locator
from seqloom.formats.kaldi.writer import write_matrices
from seqloom.kernels.cpu.products import Arithmetic
from seqloom.parallel.lanes import one_ahead
from seqloom.tasks.builder import Bundle
from seqloom.tasks.loaded import LoadedModel, inference
from seqloom.tasks.samples import Picture, Samples
from seqloom.tasks.speech.acoustic.alignments import (
    SpeakerStatistics,
    index_features,
    read_features,
)
from seqloom.tasks.speech.acoustic.corpus import AcousticAssets, Frames
from seqloom.tasks.speech.acoustic.settings import AcousticSettings
from seqloom.tasks.speech.features import Features, evenly_spaced, group_by_frames
from seqloom.tasks.speech.model import SpeechModel, log_posteriors

Utterances = Iterator[tuple[str, Features]]

_SHOWN_FRAMES = 500
_SHOWN_RUNS = 30


class AcousticModel(LoadedModel[AcousticSettings, AcousticAssets, SpeechModel]):
    """Turns features into the scaled likelihoods of each pdf."""

    def log_likelihoods(
        self, features: str, cmvn: str | None = None, utt2spk: str | None = None
    ) -> Utterances:
        """Yield each utterance's key, and its log-likelihoods as (frames, pdfs)."""
        with self._settings.data.locator() as locator:
            yield from self._score(self._open_features(locator, features, cmvn, utt2spk))

    def forward(
        self,
        features: str,
        output: str,
        cmvn: str | None = None,
        utt2spk: str | None = None,
        *,
        overwrite: bool = False,
    ) -> int:
        """Write the log-likelihoods for Kaldi's decoders, and return the number of utterances."""
        with self._settings.data.locator() as locator:
            utterances = self._open_features(locator, features, cmvn, utt2spk)
            return write_matrices(
                output,
                self._score(utterances),
                [*locator.names, *self._bundle.files],
                allow_commands=locator.allow_commands,
                overwrite=overwrite,
            )

    def _open_features(
        self, locator: Locator, features: str, cmvn: str | None, utt2spk: str | None
    ) -> Utterances:
        """Open the tables at once, so that their faults come before any output."""
        method = self._settings.features.normalise
        if (method == "speaker") != bool(cmvn) or (utt2spk and not cmvn):
            needs = "needs" if method == "speaker" else "takes no"
            raise InputError(
                f"a model with features.normalise={method} {needs} --cmvn and --utt2spk"
            )
        speakers = SpeakerStatistics.read(cmvn, utt2spk, locator) if cmvn else None
        entries = index_features(features, locator)

        def read() -> Utterances:
            for key, entry in entries.items():
                frames = read_features(entry, len(self._assets.mean), speakers)
                if len(frames):
                    yield key, frames
                else:
                    log.warning("%s has no frames; skipped", entry.where)

        return read()

    def _score(self, utterances: Utterances) -> Utterances:
        log_priors = self._assets.log_priors
        for group in one_ahead(group_by_frames(utterances)):
            arithmetic, frames = self._arithmetic_for(self._settings.decode), [x for _, x in group]
            results = frame_log_posteriors(self._model, self._settings, frames, arithmetic)
            for (key, _), result in zip(group, results, strict=True):
                yield key, result - log_priors


def frame_log_posteriors(
    model: SpeechModel,
    settings: AcousticSettings,
    utterances: list[Features],
    arithmetic: Arithmetic | None = None,
) -> list[Features]:
    """Return each utterance's log-posteriors as (frames, pdfs), with the delay undone."""
    delay = settings.model.delay
    extended = [np.concatenate([frames, frames[-1:].repeat(delay, 0)]) for frames in utterances]
    with inference(model, arithmetic) as lanes:
        results = log_posteriors(model, extended, settings.batch.eval_size, lanes)
    return [result[delay:] for result in results]


def show_alignments(bundle: Bundle, dataset: Frames) -> Samples:
    corpus = dataset.corpus
    items = evenly_spaced(dataset.items)
    lengths = np.minimum(corpus.labels.lengths, _SHOWN_FRAMES)
    utterances = [corpus.stored.features[item][: lengths[item]] for item in items]
    results = frame_log_posteriors(bundle.model, bundle.settings, utterances)
    samples = []
    for item, result in zip(items, results, strict=True):
        aligned = corpus.labels[item][: lengths[item]]
        likeliest = result.argmax(1)
        accuracy = f"{(likeliest == aligned).mean():.0%}"
        samples.append((corpus.keys[item], _runs(aligned), _runs(likeliest), accuracy))
    title = f"Posteriors over time for {corpus.keys[items[0]]}"
    picture = Picture(title, np.exp(results[0]).T, "frame", "pdf")
    columns = "Utterance", "Aligned pdfs", "Likeliest pdfs", "Frames right"
    return Samples(columns, samples, picture)


def _runs(labels: Ids) -> str:
    """Write each run of equal labels once."""
    firsts = labels[np.diff(labels, prepend=-1) != 0]
    return " ".join(map(str, firsts[:_SHOWN_RUNS]))
