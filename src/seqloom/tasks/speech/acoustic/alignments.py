"""Features with a label for each frame, from a Kaldi data folder or a list file."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from seqloom.data.text import read_lines
from seqloom.errors import InputError
from seqloom.tasks.speech.kaldi.archives import Entry, index_table, table_in
from seqloom.tasks.speech.kaldi.locations import Locator
from seqloom.tasks.speech.kaldi.records import parse_labels, read_htk, read_labels, read_matrix

_NO_TRANSFORM = "NO_FEATURE_TRANSFORM"
_HTK_ORDERS = {"htk": ">", "htk_little": "<"}


def find_aligned(
    path: str, form: str, locator: Locator
) -> tuple[dict[str, Entry], dict[str, Entry]]:
    """The features and the labels, each by utterance."""
    if Path(path).is_dir():
        features = table_in(Path(path), "feats.scp", "feats.ark")
        labels = table_in(Path(path), "pdf.ark", "pdf.scp", "post.scp", "post.ark")
        frames = index_table(features, read_matrix, locator)
        return frames, index_table(labels, read_labels, locator)
    return _listed(path, form, locator)


def _listed(path: str, form: str, locator: Locator) -> tuple[dict[str, Entry], dict[str, Entry]]:
    found, listing = locator.find(path, None, "the data"), Path(path)
    lines = [
        (f"{path}, line {number}", line.strip())
        for number, line in enumerate(read_lines(found.path, locator.encoding, compose=False), 1)
        if line.strip()
    ]
    if not lines or len(lines) % 2:
        raise InputError(
            f"{path}: a list file has two lines an entry, features then labels; it has {len(lines)}"
        )
    all_features, all_labels = dict[str, Entry](), dict[str, Entry]()
    for (here, first), (there, second) in zip(lines[::2], lines[1::2], strict=True):
        transform, *rest = first.split(maxsplit=1)
        if rest and transform.upper() == _NO_TRANSFORM:
            first = rest[0]
        elif rest and form == "kaldi" and ":" not in transform:
            raise InputError(
                f"{here}: the transform {transform} is not supported; "
                f"apply it with Kaldi and write {_NO_TRANSFORM}"
            )
        if form == "kaldi":
            features = index_table(first, read_matrix, locator, listing, here)
            labels = index_table(second, read_labels, locator, listing, there)
        else:
            reader = partial(read_htk, order=_HTK_ORDERS[form])
            features = {first: Entry(first, locator.find(first, listing, here), reader)}
            labels = {first: Entry(first, locator.find(second, listing, there), _label_file)}
        if repeated := all_features.keys() & features.keys():
            raise InputError(f"{here}: utterance {min(repeated)} is in an earlier entry too")
        all_features |= features
        all_labels |= {key: entry for key, entry in labels.items() if key in features}
    return all_features, all_labels


def read_features(
    entry: Entry, width: int, speakers: "SpeakerStatistics | None"
) -> NDArray[np.float32]:
    """Checked, and normalised if there are statistics for that."""
    with np.errstate(over="ignore"):
        features = entry.read().astype(np.float32)
    if len(features) and features.shape[1] != width:
        raise InputError(
            f"{entry.where}: its features are {features.shape[1]} wide, but {width} are expected"
        )
    if not (finite := np.isfinite(features).all(1)).all():
        raise InputError(
            f"{entry.where}: frame {finite.argmin()} has a feature that is NaN or infinite"
        )
    return speakers.normalise(entry, features) if speakers and len(features) else features


@dataclass(frozen=True)
class SpeakerStatistics:
    """Kaldi's CMVN statistics, by speaker."""

    statistics: dict[str, Entry]
    speakers: dict[str, str] | None

    @classmethod
    def read(cls, cmvn: str, utt2spk: str | None, locator: Locator) -> "SpeakerStatistics":
        """Without `utt2spk`, the statistics are by utterance."""
        speakers = None
        if utt2spk:
            found = locator.find(utt2spk.removeprefix("ark:"), None, "utt2spk")
            speakers = {key: speaker for key, speaker, _ in locator.table(found)}
        return cls(index_table(cmvn, read_matrix, locator), speakers)

    def normalise(self, entry: Entry, features: NDArray[np.float32]) -> NDArray[np.float32]:
        speaker = entry.key if self.speakers is None else self.speakers.get(entry.key)
        if speaker is None:
            raise InputError(f"{entry.where}: it is not in utt2spk")
        if speaker not in self.statistics:
            raise InputError(f"{entry.where}: there are no CMVN statistics for {speaker}")
        sums = self.statistics[speaker].read().astype(np.float64)
        fits = sums.shape == (2, features.shape[1] + 1)
        if not (fits and sums[0, -1] > 0 and np.isfinite(sums).all()):
            raise InputError(
                f"{self.statistics[speaker].where}: "
                f"not CMVN statistics for {features.shape[1]} features"
            )
        mean, square = sums[:, :-1] / sums[0, -1]
        return ((features - mean) / np.sqrt(np.maximum(square - mean**2, 1e-10))).astype(np.float32)


def _label_file(file: IO[bytes]) -> NDArray[Any]:
    return parse_labels(" ".join(read_lines(file.name)))
