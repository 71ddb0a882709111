"""Opening the models that seqloom has stored."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seqloom.errors import InputError, log
from seqloom.recipes.toml import read_toml
from seqloom.runs.checkpoints import newest_checkpoint
from seqloom.runs.folder import RunFolder
from seqloom.runs.model_folder import ModelFolder, holds_model, refuse_links_out_of
from seqloom.runs.weights import Weights, assign, weights_of
from seqloom.settings.changes import resolve_for_inference
from seqloom.settings.schema import Flat
from seqloom.tasks import find_builder
from seqloom.tasks.builder import Bundle

Overrides = Mapping[str, Any] | None


def is_stored_model(path: Path) -> bool:
    """Tell whether the path is a model folder or a run folder."""
    run = RunFolder(path)
    return holds_model(path) or run.holds_run or holds_model(run.model)


def open_stored(path: Path, overrides: Overrides = None) -> Bundle:
    """Open a model folder, or a run's final model or, failing that, its newest checkpoint."""
    if holds_model(path):
        return _open_folder(path, {}, overrides)
    run = RunFolder(path)
    recipe = read_toml(run.config) if run.holds_run else {}
    if run.model.is_dir():
        return _open_folder(run.model, recipe, overrides)
    find_builder(recipe.get("task"))  # a run that cannot be opened says so before anything else
    if not (checkpoint := newest_checkpoint(run)):
        raise InputError(f"{path} has no model and no checkpoint yet; `seqloom resume` trains it")
    log.warning("%s is not finished; using %s", path, checkpoint.path)
    return restore_bundle(
        recipe, overrides, run.assets, checkpoint.tensors("model"), checkpoint.path
    )


def restore_bundle(
    recipe: Flat, overrides: Overrides, assets_folder: Path, weights: Weights, origin: Path
) -> Bundle:
    """Build the model that stored settings describe, and give it the weights from `origin`."""
    kind = find_builder(recipe.get("task"))
    builder = kind(resolve_for_inference(kind.settings_class, recipe, overrides))
    refuse_links_out_of(assets_folder)
    bundle = builder.build(builder.load_assets(assets_folder))
    assign(weights_of(bundle.model), weights, origin)
    return bundle


def _open_folder(path: Path, run_recipe: Flat, overrides: Overrides) -> Bundle:
    """A model that lies in a run takes the run's data, so that it can be evaluated on that."""
    folder = ModelFolder.open(path)
    schema = find_builder(folder.settings.get("task")).settings_class
    recipe = schema.without_local(folder.settings)
    recipe |= {key: value for key, value in run_recipe.items() if key.startswith("data.")}
    return restore_bundle(recipe, overrides, path, folder.weights(), folder.weights_path)
