"""The run folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from seqloom.errors import InputError
from seqloom.files import PathLike


class RunFolder:
    """Where each part of a run lies."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.config = self.path / "config.toml"
        self.assets = self.path / "assets"
        self.data = self.assets / "data.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.snapshots = self.path / "snapshots"
        self.outputs = self.path / "outputs"
        self.tensorboard = self.path / "tensorboard"
        self.model = self.path / "model"
        self.report = self.path / "report.html"

    @property
    def holds_run(self) -> bool:
        return self.config.is_file() and self.data.is_file()

    def foreign_entries(self) -> list[Path]:
        """List what a new run would overwrite, but for the assets of one that died starting."""
        replaceable = {self.path}
        if self.data.is_file():
            replaceable |= {self.assets, self.data}
        return [path for path in vars(self).values() if path not in replaceable and path.exists()]

    def require_run(self) -> None:
        if not self.holds_run:
            raise InputError(f"{self.path} holds no run; `seqloom train` starts one")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The system frees the lock however this one ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise InputError(f"{self.path} is in use by another seqloom process") from error
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from error
        with lock:
            yield


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def by_step(folder: Path) -> dict[int, Path]:
    """Find the entries of a folder that are named after a step, oldest first."""
    entries = {}
    for path in folder.glob("step-*"):
        number = path.stem.removeprefix("step-")
        if number.isdecimal():
            entries[int(number)] = path
    return dict(sorted(entries.items()))
