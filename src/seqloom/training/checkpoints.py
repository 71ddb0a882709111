"""Checkpoints and snapshots on disk."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqloom.errors import InputError, log
from seqloom.files import (
    FORMAT,
    NewerFormat,
    read_versioned,
    remove,
    replacing,
    replacing_folder,
    write_json,
)
from seqloom.training.folder import RunFolder, by_step, step_name
from seqloom.training.weights import Weights, read_weights, to_bytes

_PARTS = ("model", "optimizer", "carried", "best", "accepted", "average")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been found whole."""

    path: Path
    record: dict[str, Any]

    def tensors(self, part: str) -> Weights:
        present = part in self.record["checksums"]
        return read_weights(self.path / f"{part}.safetensors") if present else {}


def write_checkpoint(
    run: RunFolder, step: int, record: dict[str, Any], tensors: dict[str, Weights], keep: int
) -> None:
    checksums = {}
    with replacing_folder(run.checkpoints / step_name(step)) as folder:
        for part, weights in tensors.items():
            if weights:
                data = to_bytes(weights)
                (folder / f"{part}.safetensors").write_bytes(data)
                checksums[part] = zlib.crc32(data)
        write_json(folder / "state.json", {"format": FORMAT, **record, "checksums": checksums})
    _prune(run.checkpoints, step, keep)


def write_snapshot(run: RunFolder, step: int, weights: Weights, keep: int) -> None:
    with replacing(run.snapshots / f"{step_name(step)}.safetensors") as partial:
        partial.write_bytes(to_bytes(weights))
    _prune(run.snapshots, step, keep)


def newest_checkpoint(run: RunFolder) -> Checkpoint | None:
    """The newest whole one, or None if none was ever written."""
    paths = by_step(run.checkpoints).values()
    for path in reversed(paths):
        if checkpoint := _open(path):
            return checkpoint
    if paths:
        raise InputError(
            f"every checkpoint in {run.checkpoints} is damaged; delete them to start again"
        )
    return None


def last_weights(run: RunFolder, count: int) -> list[Path]:
    """The newest checkpoints' weights. Where too few are kept, snapshots make up the number."""
    whole = {s: p / "model.safetensors" for s, p in by_step(run.checkpoints).items() if _open(p)}
    saved = whole if len(whole) >= count else by_step(run.snapshots) | whole
    if not 1 <= count <= len(saved):
        raise InputError(
            f"cannot average the last {count}: {run.path} has weights from {len(saved)} steps "
            "(checkpoint.keep and checkpoint.snapshots say how many stay)"
        )
    return [saved[step] for step in sorted(saved)[-count:]]


def forget_after(run: RunFolder, step: int) -> None:
    """Remove what was written past the step that a run goes on from, and what a kill left."""
    for folder in run.snapshots, run.outputs:
        for later, path in by_step(folder).items():
            if later > step:
                remove(path)
    for folder in run.checkpoints, run.snapshots, run.outputs:
        for leftover in folder.glob(".step-*"):
            remove(leftover)


def _open(path: Path) -> Checkpoint | None:
    try:
        record = read_versioned(path / "state.json")
        checksums = record["checksums"]
        for part in {"model", *checksums}:
            if part not in _PARTS or _checksum(path / f"{part}.safetensors") != checksums[part]:
                raise InputError(f"{part}.safetensors is not as it was written")
    except NewerFormat:
        raise
    except (InputError, OSError, KeyError, TypeError) as error:
        log.warning("skipping the damaged checkpoint %s: %s", path, error)
        return None
    return Checkpoint(path, record)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _prune(folder: Path, step: int, keep: int) -> None:
    """Keep the last entries up to this step. Any later ones are damaged, or from a lost branch."""
    entries = by_step(folder)
    kept = [earlier for earlier in entries if earlier <= step][-keep:]
    for path in (path for other, path in entries.items() if other not in kept):
        doomed = path.with_name(f".{path.name}.old")  # so that a kill leaves no half of it in view
        remove(doomed)
        remove(path.rename(doomed))
