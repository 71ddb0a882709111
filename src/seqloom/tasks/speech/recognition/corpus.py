"""Recordings with their transcripts: read once, and checked."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloom.data.cache import cached
from seqloom.data.corpora import ExampleIndex
from seqloom.data.dataset import Dataset
from seqloom.data.layout import Indices, Lengths
from seqloom.errors import InputError, first_few, quoted
from seqloom.files import read_json, write_json
from seqloom.formats.audio.samples import FAULTS_IN_WORDS, Clip, Fault, Reading, rate_of
from seqloom.formats.kaldi.records import FRAME_LIMIT
from seqloom.tasks.speech.features import Features, StoredFeatures, evenly_spaced, store_features
from seqloom.tasks.speech.recognition.augmentation import Augment
from seqloom.tasks.speech.recognition.filterbanks import FRAMES_A_SECOND
from seqloom.tasks.speech.recognition.front_ends import FrontEnd
from seqloom.tasks.speech.recognition.normalisation import Normalisation
from seqloom.tasks.speech.recognition.orthography import normalisation_for
from seqloom.tasks.speech.recognition.settings import RecognitionSettings, TranscriptDataSettings

_READER = 2  # raise it whenever the same file would give other samples
_RATE, _FAULTS = range(2)  # the notes stored for each clip: its file's rate, and its faults
_CLIPS_FOR_RATE = 100
_MOST_LISTED = 30


@dataclass(frozen=True)
class TranscribedCorpus:
    """Clips with their transcripts, and their frames, which are not yet prepared."""

    name: str
    clips: list[Clip]
    written: list[str]
    """Each one's transcript with its case and its punctuation, however the clip's is normalised."""
    front_end: FrontEnd
    stored: StoredFeatures
    sources: dict[str, str]
    index: ExampleIndex
    normalisation: Normalisation
    dropped: Counter[str]
    """The events and the punctuation that the transcripts had."""
    is_transcribed: NDArray[np.bool_]
    """Whether each has a word, or an event such as `[noise]`, which says that there is none."""

    def has(self, fault: Fault) -> NDArray[np.bool_]:
        return self.stored.notes[:, _FAULTS] & int(fault) != 0

    def transcribed(self, items: Indices) -> Indices:
        return items[self.is_transcribed[items]]

    def speakers_of(self, items: Indices) -> list[str]:
        return [self.clips[item].speaker for item in items]


def read_transcribed(
    paths: Sequence[str],
    data: TranscriptDataSettings,
    front_end: FrontEnd,
    normalisation: Normalisation | None,
    is_for_training: bool = False,
) -> TranscribedCorpus:
    """Read some corpora. A missing normalisation is chosen for them."""
    with data.locator() as locator:
        finder = data.finder(locator)
        by_corpus = [finder.corpus(path, is_for_training) for path in paths]
        clips = [clip for own in by_corpus for clip in own]
        normalisation = normalisation or normalisation_for([clip.text for clip in clips])
        dropped: Counter[str] = Counter()
        is_transcribed = np.array([bool(clip.text) for clip in clips])
        written = [clip.text for clip in clips]
        for item, clip in enumerate(clips if data.normalise else ()):
            speech = normalisation.speech_in(clip.text)
            written[item] = normalisation.without_events(clip.text) if speech.events else clip.text
            clips[item] = replace(clip, text=normalisation.spelled(speech.text))
            dropped.update(x[:_MOST_LISTED] for x in (*speech.events, *speech.punctuation))
            is_transcribed[item] = bool(clips[item].text or speech.events)
        if not any(clip.text for clip in clips) and (is_for_training or not is_transcribed.any()):
            raise InputError(
                f"{first_few(paths)}: its transcripts have nothing but events and punctuation "
                f"({quoted([*dropped])}); if those are speech, add data.normalise=false"
            )
        sources = locator.sources()
        stretches = [(sources[x.file.name], x.offset, x.channel, x.start, x.end) for x in clips]
        front_end = front_end.for_corpus(lambda: _commonest_rate(clips, stretches))

        def read(clip: Clip) -> tuple[Features, list[int]]:
            reading = Reading(clip, longest=FRAME_LIMIT / FRAMES_A_SECOND)
            features = np.concatenate([*front_end.frames(reading.blocks(front_end.rate))])
            return features, [reading.rate, reading.faults]

        stored = store_features([_READER, stretches, *front_end.key], clips, read)
    index = ExampleIndex.of(stored.keys, [*map(len, by_corpus)], lambda item: clips[item].where)
    return TranscribedCorpus(
        first_few(paths),
        clips,
        written,
        front_end,
        stored,
        sources,
        index,
        normalisation,
        dropped,
        is_transcribed,
    )


def _commonest_rate(clips: Sequence[Clip], key: Any) -> int:
    """Go by some clips from all through the corpus. Opening one may run a command, so cache it."""

    def build(folder: Path) -> None:
        rates: Counter[int] = Counter()
        for item in evenly_spaced(np.arange(len(clips)), _CLIPS_FOR_RATE):
            with suppress(InputError):  # it is named, with all the others, when they are read
                rates[rate_of(clips[item])] += 1
        write_json(folder / "rate.json", rates.most_common(1)[0][0] if rates else rate_of(clips[0]))

    return read_json(cached(["sample rate", key], build) / "rate.json")


@dataclass(frozen=True)
class EncodedCorpus:
    """A corpus with the symbols of its transcripts, and which utterances a model cannot take."""

    corpus: TranscribedCorpus
    targets: list[list[int]]
    is_too_short: NDArray[np.bool_]
    is_too_long: NDArray[np.bool_]

    @property
    def is_unfit(self) -> NDArray[np.bool_]:
        """Mark those that cannot be trained on."""
        corpus = self.corpus
        is_mute = corpus.has(Fault.SILENT) & np.array([*map(bool, self.targets)])
        is_faulty = is_mute | corpus.has(Fault.EMPTY) | ~corpus.is_transcribed
        return self.is_too_short | self.is_too_long | is_faulty


class Transcripts(Dataset):
    """Some utterances of a transcribed corpus. In training they are augmented anew each epoch."""

    def __init__(
        self,
        encoded: EncodedCorpus,
        items: Indices,
        settings: RecognitionSettings,
        augment: Augment | None = None,
    ) -> None:
        """It is for training if it has `augment`."""
        self.corpus = corpus = encoded.corpus
        seed = settings.train.seed if augment else None
        super().__init__(settings.batch, seed, corpus.sources, corpus.index.select(items))
        self.items = items
        self.encoded = encoded
        self._augment = augment

    def lengths(self, epoch: int) -> Lengths:
        return self.example_lengths()[:, None]

    def example_lengths(self) -> Lengths:
        return self.corpus.stored.features.lengths[self.items]

    def facts(self) -> dict[str, Any]:
        """The faults are counted in the whole corpus, since training leaves some of them out."""
        corpus = self.corpus
        rates = Counter(corpus.stored.notes[self.items, _RATE].tolist())
        return {
            "hours": float(self.example_lengths().sum() / FRAMES_A_SECOND / 3600),
            "speakers": len(set(corpus.speakers_of(self.items)) - {""}),
            "sample_rates": {str(rate): count for rate, count in rates.most_common()},
            **{str(x.name).lower(): int(corpus.has(x).sum()) for x in FAULTS_IN_WORDS},
            "too_short": int(self.encoded.is_too_short.sum()),
            "too_long": int(self.encoded.is_too_long.sum()),
            "untranscribed": int((~corpus.is_transcribed).sum()),
            "dropped": dict(corpus.dropped.most_common(_MOST_LISTED)),
        }
