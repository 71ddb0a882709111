"""Opening saved models."""

import re
from pathlib import Path
from typing import Any

from seqloom.errors import InputError, log
from seqloom.files import PathLike, read_versioned
from seqloom.settings import Flat
from seqloom.tasks import find_task
from seqloom.tasks.base import PRIVATE_KEYS, Task
from seqloom.tasks.resolve import read_recipe, resolve
from seqloom.tasks.settings import Settings
from seqloom.training.checkpoints import newest_checkpoint
from seqloom.training.folder import RunFolder
from seqloom.training.machine import find_device
from seqloom.training.weights import Weights, assign, read_weights, weights_of


def load(model: PathLike, device: str = "auto", overrides: Flat | None = None) -> Any:
    """Open a run folder, a model folder, or a Hugging Face BERT by name or folder.

    `overrides` changes settings, such as `decode.beam` or `data.encoding`.
    """
    task = open_model(model, overrides)
    task.model.to(find_device(device, "device")).eval()
    return task


def open_model(model: PathLike, overrides: Flat | None = None) -> Task:
    path, run = Path(model), RunFolder(model)
    if (path / "model.json").is_file():
        return _from_folder(path, {}, overrides)
    if run.holds_run:
        recipe = read_recipe(run.config)
        if run.model.is_dir():
            return _from_folder(run.model, recipe, overrides)
        if not (checkpoint := newest_checkpoint(run)):
            raise InputError(
                f"{path} has no model and no checkpoint yet; `seqloom resume` trains it"
            )
        log.warning("%s is not finished; using %s", path, checkpoint.path)
        weights = checkpoint.tensors("model")
        return assemble(resolve(recipe, overrides), run.assets, weights, checkpoint.path)
    if (run.model / "model.json").is_file():
        return _from_folder(run.model, {}, overrides)
    if (path / "config.json").is_file() or is_hub_name(str(model)):
        from seqloom.tasks.bert.hub import open_pretrained

        return open_pretrained(str(model), overrides)
    raise InputError(f"{path} is not a run folder or a model folder")


def is_hub_name(name: str) -> bool:
    """`owner/name`, where no such file or folder is in sight."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()


def assemble(settings: Settings, assets: Path, weights: Weights, origin: object) -> Task:
    task = with_assets(settings, assets).build()
    assign(weights_of(task.model), weights, origin)
    return task


def with_assets(settings: Settings, folder: Path) -> Task:
    task = find_task(settings.task)(settings)
    _stay_inside(folder)
    task.load_assets(folder)
    return task


def _from_folder(folder: Path, run_recipe: Flat, overrides: Flat | None) -> Task:
    _stay_inside(folder)
    stored = read_versioned(folder / "model.json").get("settings")
    if not isinstance(stored, dict):
        raise InputError(f"{folder / 'model.json'} is damaged: it has no settings")
    recipe = {key: value for key, value in stored.items() if key not in PRIVATE_KEYS}
    recipe |= {key: value for key, value in run_recipe.items() if key.startswith("data.")}
    path = folder / "model.safetensors"
    return assemble(resolve(recipe, overrides), folder, read_weights(path), path)


def _stay_inside(folder: Path) -> None:
    for path in folder.iterdir() if folder.is_dir() else ():
        if path.is_symlink() and not path.resolve().is_relative_to(folder.resolve()):
            raise InputError(
                f"{path} is a link that leaves the model folder; put the file itself there"
            )
