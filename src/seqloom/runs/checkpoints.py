"""Checkpoints and snapshots on disk.

A checkpoint holds all that a resume needs. A snapshot holds only the weights at a validation.
"""

import json
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch

from seqloom.errors import InputError, log
from seqloom.files import (
    FORMAT,
    NewerFormat,
    checksum_of,
    read_versioned,
    remove,
    remove_whole,
    replacing,
    replacing_folder,
    write_json,
)
from seqloom.runs.folder import (
    CHECKPOINT_FILES,
    CHECKPOINT_PARTS,
    RunFolder,
    by_step,
    remove_files,
    step_name,
)
from seqloom.runs.weights import Weights, read_weights, write_weights

_SNAPSHOT_RECORD = "seqloom"  # the one key of a snapshot's metadata, which holds JSON


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been found whole."""

    path: Path
    record: dict[str, Any]

    def tensors(self, part: str) -> Weights:
        """Read one of the checkpoint's files. A part that was empty has none."""
        if part not in self.record["checksums"]:
            return {}
        return read_weights(self.path / f"{part}.safetensors")


def save_checkpoint(path: Path, record: dict[str, Any], tensors: dict[str, Weights]) -> None:
    checksums = {}
    with replacing_folder(path, CHECKPOINT_FILES) as folder:
        for part, weights in tensors.items():
            if weights:
                write_weights(file := folder / f"{part}.safetensors", weights)
                checksums[part] = checksum_of(file)
        record = {"format": FORMAT, **record, "checksums": checksums}
        write_json(folder / "state.json", record | {"checksum": _record_checksum(record)})


def write_checkpoint(
    run: RunFolder, step: int, record: dict[str, Any], tensors: dict[str, Weights], keep: int
) -> None:
    save_checkpoint(run.checkpoints / step_name(step), record, tensors)
    for path in _outdated(by_step(run.checkpoints), step, keep):
        with suppress(PermissionError):  # Windows keeps what is being read, until the next time
            if all(entry.name in CHECKPOINT_FILES for entry in path.iterdir()):
                remove_whole(path)
            else:
                remove_files(path, CHECKPOINT_FILES)


def newest_checkpoint(run: RunFolder) -> Checkpoint | None:
    """Find the newest whole checkpoint, or None if none was ever written."""
    paths = by_step(run.checkpoints).values()
    for path in reversed(paths):
        if checkpoint := open_checkpoint(path):
            return checkpoint
    if paths:
        raise InputError(
            f"every checkpoint in {run.checkpoints} is damaged; delete them to start again"
        )
    return None


def whole_checkpoints(run: RunFolder) -> dict[int, Checkpoint]:
    """Find all the checkpoints that are not damaged, by step."""
    opened = {step: open_checkpoint(path) for step, path in by_step(run.checkpoints).items()}
    return {step: checkpoint for step, checkpoint in opened.items() if checkpoint}


def snapshots_of(run: RunFolder) -> dict[int, Path]:
    return by_step(run.snapshots, ".safetensors")


def save_snapshot(path: Path, weights: Weights, **notes: Any) -> None:
    record = {"format": FORMAT, "checksum": _snapshot_checksum(weights), **notes}
    with replacing(path) as partial:
        # The library writes through a temporary file, which a kill must leave where it is cleared.
        (folder := partial.with_suffix(".old")).mkdir(exist_ok=True)
        try:
            write_weights(folder / path.name, weights, {_SNAPSHOT_RECORD: json.dumps(record)})
            (folder / path.name).rename(partial)
        finally:
            remove(folder)


def write_snapshot(run: RunFolder, step: int, weights: Weights, keep: int) -> None:
    save_snapshot(run.snapshots / f"{step_name(step)}.safetensors", weights)
    for path in _outdated(snapshots_of(run), step, keep):
        with suppress(PermissionError):  # as for a checkpoint
            remove(path)


def read_snapshot(path: Path) -> Weights:
    return read_with_record(path, "delete it to do without it")[0]


def read_with_record(path: Path, remedy: str) -> tuple[Weights, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        weights = read_weights(path)
        record = json.loads(metadata[_SNAPSHOT_RECORD])
        if record["checksum"] != _snapshot_checksum(weights):
            raise ValueError("it is not as it was written")
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is damaged: {error}; {remedy}") from error
    return weights, record


def forget_after(run: RunFolder, step: int) -> None:
    """Remove what was written past the step that a run goes on from, and what a kill left."""
    for entries in snapshots_of(run), by_step(run.outputs, ".txt"):
        for written_at, path in entries.items():
            if written_at > step:
                remove(path)
    for folder in run.checkpoints, run.snapshots, run.outputs:
        for pattern in ".step-*.partial", ".step-*.old":
            for leftover in folder.glob(pattern):
                remove(leftover)


def open_checkpoint(path: Path) -> Checkpoint | None:
    """Open a checkpoint, or warn that it is damaged."""
    try:
        record = read_versioned(path / "state.json")
        if record.pop("checksum") != _record_checksum(record):
            raise InputError("state.json is not as it was written")
        checksums = record["checksums"]
        for part in {"model", *checksums}:
            file = path / f"{part}.safetensors"
            if part not in CHECKPOINT_PARTS or checksum_of(file) != checksums[part]:
                raise InputError(f"{file.name} is not as it was written")
    except NewerFormat:
        raise
    except (ValueError, OSError, KeyError, TypeError) as error:
        log.warning("skipping the damaged checkpoint %s: %s", path, error)
        return None
    return Checkpoint(path, record)


def _record_checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def _snapshot_checksum(weights: Weights) -> int:
    """Take the checksum of the names and the values, however a file lays them out."""
    checksum = 0
    for name in sorted(weights):
        tensor = weights[name].detach().cpu().contiguous()
        checksum = zlib.crc32(f"{name}{tuple(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


def _outdated(entries: dict[int, Path], step: int, keep: int) -> list[Path]:
    """List all but the last entries up to this step. Later ones are damaged, or a lost branch."""
    steps_to_keep = [earlier for earlier in entries if earlier <= step][-keep:]
    return [path for written_at, path in entries.items() if written_at not in steps_to_keep]
