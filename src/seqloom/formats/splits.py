"""Telling from their names that a folder's files are a data set's training, validation and test."""

import glob
import os
import re
from collections import defaultdict
from pathlib import Path

from seqloom.errors import InputError
from seqloom.formats.folders import paths_under
from seqloom.formats.kinds import is_audio

_SPLITS = {
    "train": ("train", "training"),
    "valid": ("valid", "validation", "val", "dev", "devel", "development", "testa"),
    "test": ("test", "testing", "testb", "tst", "devtest"),
}
_BY_WORD = {word: split for split, words in _SPLITS.items() for word in words}


def splits_in(folder: str) -> dict[str, list[str]]:
    """Return the corpora of each split, or nothing if the folder is not laid out in splits.

    It is if two names differ only in the split and in numbers, as `ptb.train.txt` and
    `ptb.test.txt` do. Stories about a train and a driving test do not.
    """
    named: dict[str, list[Path]] = defaultdict(list)
    stems: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for path in map(Path, paths_under(folder) if Path(folder).is_dir() else ()):
        inner = path.relative_to(folder)
        above, words = _words(str(inner.parent)), _words(inner.name)
        splits = {_BY_WORD[word] for word in words if word in _BY_WORD}
        if len(splits) == 1 and _BY_WORD.keys().isdisjoint(above) and not is_audio(path):
            (split,) = splits
            named[split].append(path)
            stems[split].add(tuple(x for x in above + words if x not in _BY_WORD and x != "set"))
    if stems["train"] & (stems["valid"] | stems["test"]):
        return {split: _as_corpora(named[split]) for split in _SPLITS if named[split]}
    for path in named["valid"] + named["test"]:
        is_plain = path.name.partition(".")[0].lower() in _BY_WORD and path.parent == Path(folder)
        if is_plain and path.is_file():
            raise InputError(
                f"{path} seems not to be for training, but no file beside it is named as its "
                "training data; name those with data.train, or train on all with a pattern such as "
                f"data.train='{Path(folder, '*')}'"
            )
    return {}


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _as_corpora(paths: list[Path]) -> list[str]:
    """Take the uppermost files, since a folder beside `train.tsv` has what that names.

    They are one corpus if a pattern finds just them, as `train.*` finds both languages.
    """
    uppermost = min((len(path.parts), path.is_dir()) for path in paths)
    names = [str(path) for path in paths if (len(path.parts), path.is_dir()) == uppermost]
    start = os.path.commonprefix(names)  # noqa: RUF071
    backwards = [name.removeprefix(start)[::-1] for name in names]
    end = os.path.commonprefix(backwards)[::-1]  # noqa: RUF071
    pattern = f"{glob.escape(start)}*{glob.escape(end)}"
    is_one = len(names) > 1 and not uppermost[1] and paths_under(pattern) == names
    return [pattern] if is_one else names
