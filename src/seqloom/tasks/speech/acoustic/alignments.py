"""Features with a label for each frame, from a Kaldi data folder or a list file."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from seqloom.errors import InputError
from seqloom.formats.kaldi.archives import Entry, find_table, index_table, location_of
from seqloom.formats.kaldi.locations import Locator
from seqloom.formats.kaldi.records import parse_labels, read_htk, read_labels, read_matrix
from seqloom.formats.text import read_lines, suffix_of

FEATURE_TABLES = ("feats.scp", "feats.ark")

_NO_TRANSFORM = "NO_FEATURE_TRANSFORM"
_HTK_ORDERS = {"htk": ">", "htk_little": "<"}


def find_aligned(
    path: str, form: str, locator: Locator
) -> tuple[dict[str, Entry], dict[str, Entry]]:
    """Index the features and the labels of a folder or a list file, each by utterance."""
    if not Path(path).is_dir():
        return _index_list_file(path, form, locator)
    feature_table = find_table(Path(path), *FEATURE_TABLES)
    label_table = find_table(Path(path), "pdf.ark", "pdf.scp", "post.scp", "post.ark")
    features = index_table(feature_table, read_matrix, locator)
    labels = index_table(label_table, read_labels, locator)
    return features, labels


def index_features(specifier: str, locator: Locator) -> dict[str, Entry]:
    """Index a table of features, that of a data folder, or that which a list file begins with."""
    if os.path.isdir(specifier):  # noqa: PTH112 - a specifier may be too long to be a path
        return index_table(find_table(Path(specifier), *FEATURE_TABLES), read_matrix, locator)
    if suffix_of(specifier) == ".feats" and location_of(specifier) == specifier:
        where, line = next(iter(_read_list_file(specifier, locator)), (specifier, ""))
        location = _without_transform(line, "kaldi", where)
        return index_table(location, read_matrix, locator, Path(specifier), where)
    return index_table(specifier, read_matrix, locator)


def _read_list_file(path: str, locator: Locator) -> list[tuple[str, str]]:
    """Return the whereabouts and the text of each line that is not blank."""
    source = locator.find(path, None, "the data")
    return [
        (f"{path}, line {number}", line.strip())
        for number, line in enumerate(read_lines(source.path, locator.encoding, compose=False), 1)
        if line.strip()
    ]


def _index_list_file(
    path: str, form: str, locator: Locator
) -> tuple[dict[str, Entry], dict[str, Entry]]:
    """Index a file whose lines name features and their labels in turn."""
    listing = Path(path)
    lines = _read_list_file(path, locator)
    if not lines or len(lines) % 2:
        raise InputError(
            f"{path}: a list file has two lines an entry, features then labels; it has {len(lines)}"
        )
    all_features: dict[str, Entry] = {}
    all_labels: dict[str, Entry] = {}
    for index in range(0, len(lines), 2):
        feature_where, feature_line = lines[index]
        label_where, label_location = lines[index + 1]
        feature_location = _without_transform(feature_line, form, feature_where)
        if form == "kaldi":
            features = index_table(feature_location, read_matrix, locator, listing, feature_where)
            labels = index_table(label_location, read_labels, locator, listing, label_where)
        else:  # an HTK file holds one utterance, which goes by the file's name
            key = feature_location
            reader = partial(read_htk, order=_HTK_ORDERS[form])
            feature_file = locator.find(feature_location, listing, feature_where)
            label_file = locator.find(label_location, listing, label_where)
            features = {key: Entry(key, feature_file, reader)}
            labels = {key: Entry(key, label_file, _read_label_file)}
        if repeated := all_features.keys() & features.keys():
            raise InputError(
                f"{feature_where}: utterance {min(repeated)} is in an earlier entry too"
            )
        all_features |= features
        all_labels |= {key: entry for key, entry in labels.items() if key in features}
    return all_features, all_labels


def _read_label_file(file: IO[bytes]) -> NDArray[Any]:
    return parse_labels(" ".join(read_lines(file.name)))


def _without_transform(line: str, form: str, where: str) -> str:
    """Drop the word that says that features have no transform, and refuse a real transform."""
    words = line.split(maxsplit=1)
    if len(words) == 1:
        return line
    transform, location = words
    if transform.upper() == _NO_TRANSFORM:
        return location
    if form == "kaldi" and ":" not in transform:
        raise InputError(
            f"{where}: the transform {transform} is not supported; "
            f"apply it with Kaldi and write {_NO_TRANSFORM}"
        )
    return line


@dataclass(frozen=True)
class SpeakerStatistics:
    """Holds Kaldi's CMVN statistics by speaker, and the speaker of each utterance."""

    statistics: dict[str, Entry]
    speakers: dict[str, str] | None

    @classmethod
    def read(cls, cmvn: str, utt2spk: str | None, locator: Locator) -> "SpeakerStatistics":
        """Index the statistics in `cmvn`. Without `utt2spk`, they are by utterance."""
        speakers = None
        if utt2spk:
            source = locator.find(location_of(utt2spk), None, "utt2spk")
            speakers = {key: speaker for key, speaker, _ in locator.table(source)}
        return cls(index_table(cmvn, read_matrix, locator), speakers)

    def normalise(self, entry: Entry, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """Standardise (frames, width) features by their speaker's mean and variance."""
        speaker = entry.key if self.speakers is None else self.speakers.get(entry.key)
        if speaker is None:
            raise InputError(f"{entry.where}: it is not in utt2spk")
        if speaker not in self.statistics:
            raise InputError(f"{entry.where}: there are no CMVN statistics for {speaker}")
        # The first row has the features' sums and then the count. The second has their squares'.
        sums = self.statistics[speaker].read().astype(np.float64)
        fits = sums.shape == (2, features.shape[1] + 1)
        if not (fits and sums[0, -1] > 0 and np.isfinite(sums).all()):
            raise InputError(
                f"{self.statistics[speaker].where}: "
                f"not CMVN statistics for {features.shape[1]} features"
            )
        mean, mean_square = sums[:, :-1] / sums[0, -1]
        variance = np.maximum(mean_square - mean**2, 1e-10)
        return ((features - mean) / np.sqrt(variance)).astype(np.float32)


def read_features(
    entry: Entry, width: int, speakers: SpeakerStatistics | None
) -> NDArray[np.float32]:
    """Read and check (frames, width) features, and normalise them if there are statistics."""
    with np.errstate(over="ignore", invalid="ignore"):
        features = entry.read().astype(np.float32)
    if len(features) and features.shape[1] != width:
        raise InputError(
            f"{entry.where}: its features are {features.shape[1]} wide, but {width} are expected"
        )
    finite = np.isfinite(features).all(1)
    if not finite.all():
        raise InputError(
            f"{entry.where}: frame {finite.argmin()} has a feature that is NaN or infinite"
        )
    return speakers.normalise(entry, features) if speakers and len(features) else features
