"""The files of an older run or model, as today's code would have written them."""

import shutil
from contextlib import suppress
from pathlib import Path

import safetensors

from seqloom.data.cache import cached
from seqloom.files import checksum_of, digest, read_json, write_json, write_text
from seqloom.migrations.settings import version_of
from seqloom.migrations.weights import rename_weights, upgrade_optimizer_state, upgrade_record
from seqloom.runs.checkpoints import open_checkpoint, save_checkpoint, save_snapshot, snapshots_of
from seqloom.runs.folder import CHECKPOINT_PARTS, FINAL_OUTPUTS, RunFolder, by_step
from seqloom.runs.model_folder import ModelFolder
from seqloom.runs.weights import Weights, read_weights
from seqloom.settings.schema import Flat

_RULES = {"transformer": "spans.json", "gnmt": "spans.json", "ctc": "normalisation.json"}
"""The files beside this one that have the rules which formats 1 and 2 kept in their code."""
_ASSETS = ("vocab.json", "sentencepiece.model", "features.json", "language-model.arpa")
_UNMEASURED = {"scripts": [], "rewritten": [], "sentences": 1, "characters": 400}


def assets_folder(folder: Path, settings: Flat, version: int) -> Path:
    """Return a folder with the assets of a run or a model, and with its rules for text."""
    rules = _RULES.get(settings["task"])
    if version >= 3 or not rules:
        return folder
    files = [folder / name for name in _ASSETS if (folder / name).is_file()]
    habits = folder / "habits.json"
    statistics = read_json(habits) if habits.exists() else _UNMEASURED

    def build(copy: Path) -> None:
        for file in *files, Path(__file__).with_name(rules):
            shutil.copyfile(file, copy / file.name)
        write_json(copy / "statistics.json", statistics)

    return cached(["upgraded", rules, statistics, {x.name: digest(x) for x in files}], build)


def model_weights(model: ModelFolder) -> Weights:
    weights = read_weights(model.weights_path)
    return rename_weights(weights) if model.version == 1 else weights


def with_current_checkpoints(run: RunFolder, settings: Flat) -> RunFolder:
    """Return a folder that has the run's checkpoints and snapshots in today's form."""
    version = version_of(run)
    if version > 2 or (version == 2 and settings.get("data.field") != ""):
        return run

    def build(folder: Path) -> None:
        for saved in run.checkpoints, run.snapshots:
            if saved.is_dir():
                shutil.copytree(saved, folder / saved.name, symlinks=True)
        upgrade_saved(RunFolder(folder), settings)

    files = sorted([*run.checkpoints.glob("step-*/*"), *run.snapshots.glob("step-*")])
    key = [(str(file.absolute()), digest(file)) for file in files if file.is_file()]
    return RunFolder(cached(["checkpoints", key, settings], build))


def upgrade_saved(run: RunFolder, settings: Flat) -> None:
    """Rewrite what format 1 saved. What is damaged stays as it is, to be named where it is read."""
    for path in by_step(run.checkpoints).values():
        upgraded = None
        with suppress(KeyError, TypeError, ValueError, FileNotFoundError):
            upgraded = _upgraded_checkpoint(path, settings)
        if upgraded:
            save_checkpoint(path, *upgraded)
    for path in snapshots_of(run).values():
        with suppress(OSError, safetensors.SafetensorError):
            with safetensors.safe_open(path, "pt") as file:
                is_outdated = "format" in (file.metadata() or {})  # it had only PyTorch's mark
            if is_outdated:
                save_snapshot(path, rename_weights(read_weights(path)))


def list_outputs(run: RunFolder) -> None:
    """Format 1 kept no list of the final outputs that it wrote."""
    if version_of(run) == 1 and run.outputs.is_dir() and not run.written_outputs.exists():
        write_text(run.written_outputs, "\n".join(FINAL_OUTPUTS))


def _upgraded_checkpoint(path: Path, settings: Flat) -> tuple[Flat, dict[str, Weights]] | None:
    """Return its record and its tensors, unless it is up to date or damaged."""
    record = read_json(path / "state.json")
    if record["format"] > 1:  # format 2 went on with the run, and recorded a field that it ignored
        field = settings.get("data.field")
        if record["settings"].get("data.field") == field or not (whole := open_checkpoint(path)):
            return None
        whole.record["settings"]["data.field"] = field
        return whole.record, {part: whole.tensors(part) for part in whole.record["checksums"]}
    checksums = record["checksums"]
    files = {part: path / f"{part}.safetensors" for part in {"model", *checksums}}
    if not all(x in CHECKPOINT_PARTS and checksum_of(files[x]) == checksums[x] for x in files):
        return None
    record = upgrade_record(record) | {"settings": settings}
    state = read_weights(files.pop("optimizer")) if "optimizer" in files else {}
    tensors = {part: rename_weights(read_weights(file)) for part, file in files.items()}
    tensors["optimizer"] = upgrade_optimizer_state(state, record["optimizer"]["updates"])
    return record, tensors
