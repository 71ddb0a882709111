"""Recordings with their transcripts: read once, checked, and made into batches."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from seqloom.data.cache import cached
from seqloom.data.corpora import ExampleIndex
from seqloom.data.dataset import Dataset
from seqloom.data.layout import Ids, Indices, Lengths, Rows
from seqloom.data.plans import ITEM
from seqloom.data.tokenizers import Tokenizer
from seqloom.errors import InputError, first_few, quoted
from seqloom.files import read_json, write_json
from seqloom.formats.audio.corpora import ClipFinder
from seqloom.formats.audio.samples import FAULTS_IN_WORDS, Clip, Fault, Reading, rate_of
from seqloom.formats.kaldi.records import FRAME_LIMIT
from seqloom.search.ctc import steps_needed
from seqloom.tasks.speech.ctc.augmentation import Augmenter
from seqloom.tasks.speech.ctc.filterbanks import (
    FRAMES_A_SECOND,
    filterbanks,
    levelled,
    stack_frames,
)
from seqloom.tasks.speech.ctc.normalisation import Normalisation
from seqloom.tasks.speech.ctc.orthography import normalisation_for
from seqloom.tasks.speech.ctc.settings import AudioFeatureSettings, CTCSettings
from seqloom.tasks.speech.features import (
    FeatureBatch,
    Features,
    StoredFeatures,
    evenly_spaced,
    pack_by_time,
    store_features,
)

_READER = 2  # raise it whenever the same file would give other samples
_RATE, _FAULTS = range(2)  # the notes stored for each clip: its file's rate, and its faults
_CLIPS_FOR_RATE = 100
_MOST_LISTED = 30


@dataclass(frozen=True)
class TranscribedCorpus:
    """Clips with their transcripts, and their filterbanks, which are not yet levelled."""

    name: str
    clips: list[Clip]
    sample_rate: int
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
    settings: CTCSettings,
    sample_rate: int,
    normalisation: Normalisation | None,
    is_for_training: bool = False,
) -> TranscribedCorpus:
    """Read some corpora. A `sample_rate` of 0 and a missing normalisation are chosen for them."""
    data = settings.data
    bins = settings.features.bins
    with data.locator() as locator:
        finder = ClipFinder(locator, data.columns)
        by_corpus = [finder.corpus(path, is_for_training) for path in paths]
        clips = [clip for own in by_corpus for clip in own]
        normalisation = normalisation or normalisation_for([clip.text for clip in clips])
        dropped: Counter[str] = Counter()
        is_transcribed = np.array([bool(clip.text) for clip in clips])
        for item, clip in enumerate(clips if data.normalise else ()):
            speech = normalisation.speech_in(clip.text)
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
        rate = sample_rate or _capped(_commonest_rate(clips, stretches), settings.features)

        def read(clip: Clip) -> tuple[Features, list[int]]:
            reading = Reading(clip, longest=FRAME_LIMIT / FRAMES_A_SECOND)
            features = np.concatenate([*filterbanks(reading.blocks(rate), rate, bins)])
            return features, [reading.rate, reading.faults]

        stored = store_features([_READER, stretches, rate, bins], clips, read)
    index = ExampleIndex.of(stored.keys, [*map(len, by_corpus)], lambda item: clips[item].where)
    return TranscribedCorpus(
        first_few(paths),
        clips,
        rate,
        stored,
        sources,
        index,
        normalisation,
        dropped,
        is_transcribed,
    )


def _capped(rate: int, features: AudioFeatureSettings) -> int:
    """Lower a rate to `max_rate`, unless the bins then have no room."""
    capped = min(rate, features.max_rate)
    try:
        next(filterbanks([], capped, features.bins))
    except InputError:
        return rate
    return capped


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
class TranscriptBatch(FeatureBatch):
    steps: Lengths
    """Those of each utterance that the loss is over."""
    targets: Ids
    """The symbols of one transcript after another."""
    target_lengths: Lengths


@dataclass(frozen=True)
class EncodedCorpus:
    """A corpus with the symbols of its transcripts, and which utterances CTC cannot take."""

    corpus: TranscribedCorpus
    targets: list[list[int]]
    is_too_short: NDArray[np.bool_]
    is_too_long: NDArray[np.bool_]

    @classmethod
    def of(cls, corpus: TranscribedCorpus, targets: list[list[int]], settings: CTCSettings) -> Self:
        frames = corpus.stored.features.lengths
        is_too_short = -(-frames // settings.model.stack) < [*map(steps_needed, targets)]
        is_too_long = frames > settings.data.max_seconds * FRAMES_A_SECOND
        return cls(corpus, targets, is_too_short, is_too_long)


class Transcripts(Dataset):
    """Some utterances of a transcribed corpus. In training they are augmented anew each epoch."""

    def __init__(
        self,
        encoded: EncodedCorpus,
        items: Indices,
        settings: CTCSettings,
        augment: Augmenter | None = None,
    ) -> None:
        """It is for training if it has `augment`."""
        self.corpus = corpus = encoded.corpus
        seed = settings.train.seed if augment else None
        super().__init__(settings.batch, seed, corpus.sources, corpus.index.select(items))
        self.items = items
        self.encoded = encoded
        self._stack = settings.model.stack
        self._level = settings.features.level
        self._augment = augment

    def lengths(self, epoch: int) -> Lengths:
        return self.corpus.stored.features.lengths[self.items, None]

    def collate(self, rows: Rows, epoch: int) -> TranscriptBatch:
        items = self.items[rows[:, ITEM]]
        utterances, transcripts = zip(*(self._example(item, epoch) for item in items), strict=True)
        layout, inputs = pack_by_time([stack_frames(x, self._stack) for x in utterances])
        is_scored = ~self.encoded.is_too_long[items]
        frames = self.corpus.stored.features.lengths[items[is_scored]]  # before augmentation
        return TranscriptBatch(
            {"tokens": int(frames.sum()), "examples": len(items)},
            len(inputs),
            layout,
            inputs,
            steps=layout.lengths * is_scored,
            targets=np.array([symbol for ids in transcripts for symbol in ids], dtype=np.int64),
            target_lengths=np.array([*map(len, transcripts)]),
        )

    def facts(self) -> dict[str, Any]:
        """The faults are counted in the whole corpus, since training leaves some of them out."""
        corpus = self.corpus
        rates = Counter(corpus.stored.notes[self.items, _RATE].tolist())
        symbols = [x for item in self.items for x in self.encoded.targets[item]]
        return {
            "hours": float(self.lengths(0).sum() / FRAMES_A_SECOND / 3600),
            "speakers": len(set(corpus.speakers_of(self.items)) - {""}),
            "sample_rates": {str(rate): count for rate, count in rates.most_common()},
            **{str(x.name).lower(): int(corpus.has(x).sum()) for x in FAULTS_IN_WORDS},
            "unknown_share": symbols.count(Tokenizer.unknown_id) / max(len(symbols), 1),
            "too_short": int(self.encoded.is_too_short.sum()),
            "too_long": int(self.encoded.is_too_long.sum()),
            "untranscribed": int((~corpus.is_transcribed).sum()),
            "dropped": dict(corpus.dropped.most_common(_MOST_LISTED)),
        }

    def _example(self, item: int, epoch: int) -> tuple[Features, list[int]]:
        features = self.corpus.stored.features[item]
        symbols = self.encoded.targets[item]
        if self.encoded.is_too_long[item]:  # one frame holds its place
            return levelled(features[:1], self._level), []
        if not self._augment:
            return levelled(features, self._level), symbols
        assert self.seed is not None
        random = np.random.default_rng([self.seed, epoch, item, 1])
        features, has_words = self._augment(features, steps_needed(symbols) * self._stack, random)
        return features, symbols if has_words else []
