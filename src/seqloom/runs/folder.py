"""The run folder, and which of the files in it are the run's.

A run owns the files that it wrote and no others. It knows those of `assets/` and `model/` from
their lists of checksums, those of `outputs/` from a list of names, and the rest by their names.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from seqloom.errors import InputError
from seqloom.files import LISTING, PathLike, read_json, read_listing, write_text

CHECKPOINT_PARTS = ("model", "optimizer", "carried", "best", "accepted", "average")
CHECKPOINT_FILES = ("state.json", *(f"{part}.safetensors" for part in CHECKPOINT_PARTS))

TENSORBOARD_SUFFIX = ".seqloom"

FINAL_OUTPUTS = ("valid.txt", "test.txt")
_UNLISTED_ASSETS = (
    "vocab.json",
    "sentencepiece.model",
    "tokenizer.json",
    "unigram.safetensors",
    "features.json",
    "fit.json",
)
"""What seqloom may have written among assets that have no list of checksums."""
_PRETRAINED_FILES = (
    *("config.json", "model.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.txt"),
)
_OWN_PAGE = b'<meta name="generator" content="seqloom">'


class RunFolder:
    """Where each part of a run lies."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.config = self.path / "config.toml"
        self.assets = self.path / "assets"
        self.data = self.assets / "data.json"
        self.findings = self.path / "findings.json"
        self.metrics = self.path / "metrics.jsonl"
        self.start = self.path / "start.safetensors"
        self.checkpoints = self.path / "checkpoints"
        self.snapshots = self.path / "snapshots"
        self.outputs = self.path / "outputs"
        self.written_outputs = self.outputs / ".written"
        self.tensorboard = self.path / "tensorboard"
        self.model = self.path / "model"
        self.report = self.path / "report.html"

    @property
    def examples(self) -> Path:
        """The page that quotes the data. A file of the user's may have this name too."""
        return self.path / "examples.html"

    @property
    def owns_examples(self) -> bool:
        return self.examples.is_file() and _OWN_PAGE in self.examples.read_bytes()

    @property
    def holds_run(self) -> bool:
        return self.config.is_file() and self._holds_assets()

    def require_run(self) -> None:
        if not self.holds_run:
            raise InputError(f"{self.path} holds no run; `seqloom train` starts one")

    def described_data(self) -> dict[str, Any]:
        """Read what the run recorded of each of its data sets."""
        described = read_json(self.data)
        try:
            for name in "train", "valid":
                dict(described[name]["sources"])
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.data} is damaged: it lacks {error}") from error
        return described

    def refuse_to_overwrite(self) -> None:
        """Check that a folder which holds no run has nothing where a run would write."""
        if self._holds_assets():  # they are those of a run that died as it started
            return
        for path in vars(self).values():
            if path != self.path and (path.exists() or path.is_symlink()):
                raise InputError(
                    f"{path} is not part of a run, and would be overwritten; choose another folder"
                )

    def asset_files(self) -> list[str]:
        """Name the files that the run wrote in `assets/`."""
        return _written_in(self.assets, self.data.name, _UNLISTED_ASSETS)

    def model_files(self) -> list[str]:
        """Name the files that the run wrote in `model/`, which has a copy of its assets."""
        assets = [name for name in _UNLISTED_ASSETS if (self.assets / name).exists()]
        return _written_in(self.model, "model.json", ["model.safetensors", *assets])

    def write_output(self, name: str, text: str) -> None:
        """Write a file in `outputs/`, unless one of the user's has that name."""
        path = self.outputs / name
        if name in FINAL_OUTPUTS and name not in (written := self._final_outputs()):
            if path.exists():
                raise InputError(f"{path} is not this run's; move it away, and resume the run")
            write_text(self.written_outputs, "\n".join([*written, name]))
        write_text(path, text)

    def remove_run(self) -> None:
        """Remove what the run wrote, but for its assets and its start, which the next one replaces.

        The configuration goes last, so that a kill on the way leaves a run to overwrite again.
        """
        for checkpoint in by_step(self.checkpoints).values():
            remove_files(checkpoint, CHECKPOINT_FILES)
        remove_files(self.model, self.model_files())
        snapshots = [path.name for path in by_step(self.snapshots, ".safetensors").values()]
        outputs = [path.name for path in by_step(self.outputs, ".txt").values()]
        boards = [
            path.name
            for path in self.tensorboard.glob(f"events.out.tfevents.*{TENSORBOARD_SUFFIX}")
        ]
        remove_files(self.checkpoints, [])
        remove_files(self.snapshots, snapshots)
        remove_files(self.outputs, [*outputs, *self._final_outputs(), self.written_outputs.name])
        remove_files(self.tensorboard, boards)
        if self.owns_examples:
            self.examples.unlink()
        for path in self.report, self.findings, self.metrics, self.config:
            path.unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The system frees the lock however this one ends.

        If no run has come of it, nothing is left behind.
        """
        lock_file = self.path / ".lock"
        if not self._holds_assets() and lock_file.is_file() and lock_file.stat().st_size:
            raise InputError(f"{lock_file} is another program's; choose another folder")
        new_folders = [path for path in (self.path, *self.path.parents) if not path.exists()]
        is_new_lock = not lock_file.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(lock_file).acquire(blocking=False)
        except Timeout as error:
            raise InputError(f"{self.path} is in use by another seqloom process") from error
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from error
        try:
            with lock:
                yield
        finally:
            if is_new_lock and not self.holds_run:
                with suppress(OSError):
                    lock_file.unlink(missing_ok=True)
                    for folder in new_folders:
                        folder.rmdir()

    def _final_outputs(self) -> list[str]:
        """Name the final outputs that the run wrote."""
        listed = self.written_outputs.read_bytes().split() if self.written_outputs.is_file() else []
        return [name for name in FINAL_OUTPUTS if name.encode() in listed]

    def _holds_assets(self) -> bool:
        """Tell a run's assets from another program's folder of that name."""
        with suppress(InputError):
            if self.data.name in (read_listing(self.assets) or ()):
                return True
        with suppress(InputError):
            return bool(self.described_data())
        return False


def files_of_model(place: PathLike) -> list[Path]:
    """List the files that opening a run or a model folder may read, so that none is written to."""
    run = RunFolder(place)
    if run.holds_run:
        saved = [run.start, *run.checkpoints.glob("step-*/*"), *run.snapshots.glob("step-*")]
        assets = [run.assets / name for name in run.asset_files()]
        return [run.config, run.findings, run.metrics, *saved, *assets, *files_of_model(run.model)]
    return [
        folder / name
        for folder in (run.path, run.model)
        for name in (*_written_in(folder, "model.json", _UNLISTED_ASSETS), *_PRETRAINED_FILES)
    ]


def _written_in(folder: Path, mark: str, unlisted: Sequence[str]) -> list[str]:
    """Name seqloom's files in a folder where it always writes `mark`: by its listing, if any."""
    with suppress(InputError):
        if (listing := read_listing(folder)) is not None and mark in listing:
            return [*listing, LISTING]
    return [mark, *unlisted, LISTING] if (folder / mark).is_file() else []


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Remove those files from the folder, and the folder too if nothing else is in it."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def by_step(folder: Path, suffix: str = "") -> dict[int, Path]:
    """Find the entries of a folder that are named after a step, oldest first.

    Those without a suffix are checkpoints, and must have some file of one.
    """
    entries = {}
    for path in folder.glob("step-*"):
        match = re.fullmatch(rf"step-([0-9]{{8,}}){re.escape(suffix)}", path.name)
        if match and (suffix or any((path / name).exists() for name in CHECKPOINT_FILES)):
            entries[int(match[1])] = path
    return dict(sorted(entries.items()))
