"""Utterances with a label for each frame."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from seqloom.data.arrays import Ints
from seqloom.data.cache import cached
from seqloom.data.dataset import Dataset
from seqloom.data.layout import TimeMajor
from seqloom.data.plans import ITEM, LENGTH, START
from seqloom.data.sequences import Sequences, occurrences, writing
from seqloom.data.settings import StreamSettings
from seqloom.errors import InputError, log, refuse, some
from seqloom.models.speech import FrameBatch
from seqloom.tasks.speech.acoustic.alignments import SpeakerStatistics, find_aligned, read_features
from seqloom.tasks.speech.features import Stored, store_features
from seqloom.tasks.speech.kaldi.archives import table_in
from seqloom.tasks.speech.kaldi.locations import Locator


@dataclass(frozen=True)
class Aligned:
    path: str
    keys: list[str]
    stored: Stored
    labels: Sequences
    """Trimmed, where that is allowed, to no more than the frames."""
    sources: dict[str, str]

    def counts(self, classes: int) -> Ints:
        """Each class's frames. With 0 classes, there are as many as the labels call for."""
        values, starts = self.labels.values, self.labels.offsets[:-1]
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        limit = classes or 1_000_000
        refuse(
            f"{self.path}, utterance {self.keys[i]}: label {low[i] if low[i] < 0 else high[i]} is "
            f"not among the {limit} classes (model.classes). "
            "Transition ids are not pdf ids: convert them with ali-to-pdf"
            for i in np.flatnonzero((low < 0) | (high >= limit))
        )
        return occurrences(values, classes or int(high.max()) + 1)


def read_aligned(
    path: str, locator: Locator, *, form: str, width: int, by_speaker: bool, tolerance: int
) -> Aligned:
    """`width` is that of the features, or 0 for the first utterance's."""
    features, labels = find_aligned(path, form, locator)
    speakers = None
    if by_speaker:
        folder = Path(path) if Path(path).is_dir() else Path(path).parent
        tables = table_in(folder, "cmvn.scp", "cmvn.ark"), table_in(folder, "utt2spk")
        speakers = SpeakerStatistics.read(*tables, locator)
    entries = [entry for key, entry in features.items() if key in labels]
    width = width or next((x.shape[1] for entry in entries if len(x := entry.read())), 0)
    sources = locator.sources()
    origin = [list(sources.values()), form, width, by_speaker, locator.encoding]
    stored = store_features(origin, entries, lambda entry: read_features(entry, width, speakers))
    keys = [entries[index].key for index in stored.kept]
    if not keys:
        raise InputError(
            f"{path}: no utterance has both features and labels; their keys must match"
        )
    if skipped := sorted(features.keys() - set(keys)):
        count, shown = len(skipped), some(skipped)
        log.warning(f"{path}: skipped {count} utterances with no labels or no frames ({shown})")

    def build(folder: Path) -> None:
        problems = []
        with writing(folder / "labels") as writer:
            for key, frames in zip(keys, stored.features.lengths, strict=True):
                values = labels[key].read()
                if abs(len(values) - frames) > tolerance or not len(values):
                    problems.append(
                        f"{labels[key].where}: {frames} frames but {len(values)} labels; "
                        "data.length_tolerance allows trimming"
                    )
                writer.append(values[:frames])
        refuse(problems)

    folder = cached(["labels", origin, tolerance], build)
    return Aligned(path, keys, stored, Sequences(folder / "labels"), sources)


class Frames(Dataset):
    """The output for frame t comes `delay` steps later. So the input is extended by that many
    copies of its last frame, and the first outputs are not scored."""

    def __init__(
        self, aligned: Aligned, items: Ints, delay: int, batch: StreamSettings, seed: int | None
    ) -> None:
        super().__init__(batch, seed, aligned.sources)
        self.aligned, self.items, self.delay = aligned, items, delay
        self.planned_delay = delay if batch.window else 0

    def example_lengths(self) -> Ints:
        return self.aligned.labels.lengths[self.items]

    def lengths(self, epoch: int) -> Ints:
        return self.example_lengths()[:, None] + self.planned_delay

    def collate(self, rows: Ints, epoch: int) -> FrameBatch:
        features, labels = self.aligned.stored.features, self.aligned.labels
        layout = TimeMajor(rows[:, LENGTH] + self.delay - self.planned_delay)
        items = self.items[rows[:, ITEM]][layout.rows]
        times = rows[layout.rows, START] + layout.times
        frames = features.offsets[items] + np.minimum(times, labels.lengths[items] - 1)
        scored = times >= self.delay
        labelled = labels.offsets[items] + (times - self.delay) * scored
        inputs, targets = features.values[frames], np.where(scored, labels.values[labelled], -1)
        counts = {"tokens": int(scored.sum()), "examples": len(rows)}
        return FrameBatch(counts, len(times), layout, inputs, targets.astype(np.int64))

    def facts(self) -> dict[str, Any]:
        features = self.aligned.stored.features.values.shape[1]
        return {"features": features, "highest_label": int(self.aligned.labels.values.max())}
