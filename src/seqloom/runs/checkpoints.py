"""Checkpoints and snapshots on disk.

A checkpoint holds all that a resume needs. A snapshot holds only the weights at a validation.
"""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors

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
from seqloom.runs import format_1
from seqloom.runs.folder import RunFolder, by_step, step_name
from seqloom.runs.weights import Weights, read_weights, to_bytes

_PARTS = ("model", "optimizer", "carried", "best", "accepted", "average")
_SNAPSHOT_VERSION = "format_version"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been found whole. Whatever its format, it answers in today's."""

    path: Path
    record: dict[str, Any]

    def tensors(self, part: str) -> Weights:
        """Read one of the checkpoint's files. A part that was empty has none."""
        if part not in self.record["checksums"]:
            return {}
        path = self.path / f"{part}.safetensors"
        if part == "optimizer" and self.record["format"] == 1:
            updates = self.record["optimizer"]["updates"]
            return format_1.upgrade_optimizer_state(read_weights(path), updates)
        return read_weights(path, self.record["format"])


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


def newest_checkpoint(run: RunFolder) -> Checkpoint | None:
    """Find the newest whole checkpoint, or None if none was ever written."""
    paths = by_step(run.checkpoints).values()
    for path in reversed(paths):
        if checkpoint := _open(path):
            return checkpoint
    if paths:
        raise InputError(
            f"every checkpoint in {run.checkpoints} is damaged; delete them to start again"
        )
    return None


def whole_checkpoints(run: RunFolder) -> dict[int, Checkpoint]:
    """Find all the checkpoints that are not damaged, by step."""
    opened = {step: _open(path) for step, path in by_step(run.checkpoints).items()}
    return {step: checkpoint for step, checkpoint in opened.items() if checkpoint}


def write_snapshot(run: RunFolder, step: int, weights: Weights, keep: int) -> None:
    with replacing(run.snapshots / f"{step_name(step)}.safetensors") as partial:
        partial.write_bytes(to_bytes(weights, {_SNAPSHOT_VERSION: str(FORMAT)}))
    _prune(run.snapshots, step, keep)


def read_snapshot(path: Path) -> Weights:
    """Read a snapshot of any format. A run that was resumed by a later release has several."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            version = int((file.metadata() or {}).get(_SNAPSHOT_VERSION, 1))
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    return read_weights(path, version)


def forget_after(run: RunFolder, step: int) -> None:
    """Remove what was written past the step that a run goes on from, and what a kill left."""
    for folder in run.snapshots, run.outputs:
        for written_at, path in by_step(folder).items():
            if written_at > step:
                remove(path)
    for folder in run.checkpoints, run.snapshots, run.outputs:
        for leftover in folder.glob(".step-*"):
            remove(leftover)


def _open(path: Path) -> Checkpoint | None:
    try:
        record = read_versioned(path / "state.json")
        if record["format"] == 1:
            record = format_1.upgrade_record(record)
        checksums = record["checksums"]
        for part in {"model", *checksums}:
            if part not in _PARTS or _checksum(path / f"{part}.safetensors") != checksums[part]:
                raise InputError(f"{part}.safetensors is not as it was written")
    except NewerFormat:
        raise
    except (ValueError, OSError, KeyError, TypeError) as error:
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
    steps_to_keep = [earlier for earlier in entries if earlier <= step][-keep:]
    for written_at, path in entries.items():
        if written_at not in steps_to_keep:
            hidden = path.with_name(f".{path.name}.old")  # so a kill leaves no half of it in view
            remove(hidden)
            remove(path.rename(hidden))
