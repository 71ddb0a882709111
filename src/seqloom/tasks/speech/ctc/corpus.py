"""Recordings with their transcripts: read once, and what is wrong with them."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloom.data.arrays import Indices
from seqloom.data.cache import cached
from seqloom.data.corpora import ExampleIndex
from seqloom.errors import InputError, first_few
from seqloom.files import read_json, write_json
from seqloom.tasks.speech.ctc.audio import Fault, Reading, rate_of
from seqloom.tasks.speech.ctc.clips import Clip
from seqloom.tasks.speech.ctc.filterbanks import FRAMES_A_SECOND, filterbanks
from seqloom.tasks.speech.ctc.layouts import ClipFinder
from seqloom.tasks.speech.ctc.settings import AudioFeatureSettings, CTCSettings
from seqloom.tasks.speech.ctc.text import normalised
from seqloom.tasks.speech.features import Features, StoredFeatures, evenly_spaced, store_features
from seqloom.tasks.speech.kaldi.records import FRAME_LIMIT

_RATE, _FAULTS = range(2)  # the notes that are stored for each clip
_CLIPS_FOR_RATE = 100


@dataclass(frozen=True)
class TranscribedCorpus:
    """Clips with their transcripts, and their filterbanks, which are not yet levelled."""

    name: str
    clips: list[Clip]
    sample_rate: int
    stored: StoredFeatures
    sources: dict[str, str]
    index: ExampleIndex

    @property
    def own_rates(self) -> NDArray[np.int64]:
        """The sample rate of each clip's file."""
        return self.stored.notes[:, _RATE]

    def has(self, fault: Fault) -> NDArray[np.bool_]:
        return self.stored.notes[:, _FAULTS] & int(fault) != 0

    def speakers_of(self, items: Indices) -> list[str]:
        return [self.clips[item].speaker for item in items]


def read_transcribed(
    paths: Sequence[str],
    settings: CTCSettings,
    sample_rate: int,
    is_format_1: bool,
    is_for_training: bool = False,
) -> TranscribedCorpus:
    """Read some corpora. With a `sample_rate` of 0, it is chosen to suit them."""
    data = settings.data
    bins = settings.features.bins
    with data.locator() as locator:
        finder = ClipFinder(locator, data.columns, is_format_1)
        by_corpus = [finder.corpus(path, is_for_training) for path in paths]
        clips = [clip for own in by_corpus for clip in own]
        if data.normalise:
            clips = [replace(clip, text=normalised(clip.text)) for clip in clips]
        sources = locator.sources()
        stretches = [(sources[x.file.name], x.offset, x.channel, x.start, x.end) for x in clips]
        rate = sample_rate or _capped(_commonest_rate(clips, stretches), settings.features)

        def read(clip: Clip) -> tuple[Features, list[int]]:
            reading = Reading(clip, longest=FRAME_LIMIT / FRAMES_A_SECOND)
            features = np.concatenate([*filterbanks(reading.blocks(rate), rate, bins)])
            return features, [reading.rate, reading.faults]

        stored = store_features([stretches, rate, bins], clips, read)
    index = ExampleIndex.of(stored.keys, [*map(len, by_corpus)], lambda item: clips[item].where)
    return TranscribedCorpus(first_few(paths), clips, rate, stored, sources, index)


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
