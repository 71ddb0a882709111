"""Opening the models that seqloom has stored."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from seqloom.errors import InputError, log
from seqloom.recipes.toml import read_toml
from seqloom.runs.checkpoints import checkpoint_past_model
from seqloom.runs.folder import RunFolder
from seqloom.runs.model_folder import ModelFolder, check_folder, holds_model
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
    """Open a model folder, a finished run's model, or an unfinished run's newest checkpoint."""
    run = RunFolder(path)
    if holds_model(path) or not run.holds_run:
        return _open_folder(path if holds_model(path) else run.model, None, overrides)
    recipe = read_toml(run.config)
    find_builder(recipe.get("task"))  # a run that cannot be opened says so before anything else
    if checkpoint := checkpoint_past_model(run):
        log.warning("%s is not finished; using %s", path, checkpoint.path)
        return bundle_of_run(run, overrides, checkpoint.tensors("model"), checkpoint.path)
    if not holds_model(run.model):
        raise InputError(f"{path} has no model and no checkpoint yet; `seqloom resume` trains it")
    return _open_folder(run.model, run, overrides)


def bundle_of_run(run: RunFolder, overrides: Overrides, weights: Weights, origin: Path) -> Bundle:
    """Build the run's model, and give it the weights from `origin`."""
    check_folder(run.assets)
    return _restore(read_toml(run.config), overrides, run, run.assets, weights, origin)


def _open_folder(path: Path, run: RunFolder | None, overrides: Overrides) -> Bundle:
    """A model that lies in a run takes the run's data, so that it can be evaluated on that."""
    folder = ModelFolder.open(path)
    schema = find_builder(folder.settings.get("task")).settings_class
    recipe = schema.without_local(folder.settings)
    if run:
        recipe |= {key: x for key, x in read_toml(run.config).items() if key.startswith("data.")}
    return _restore(recipe, overrides, run, path, folder.weights(), folder.weights_path)


def _restore(
    recipe: Flat,
    overrides: Overrides,
    run: RunFolder | None,
    assets_folder: Path,
    weights: Weights,
    origin: Path,
) -> Bundle:
    kind = find_builder(recipe.get("task"))
    settings = resolve_for_inference(kind.settings_class, recipe, overrides)
    builder = kind(settings, run.data_format()) if run else kind(settings)
    bundle = builder.build(builder.load_assets(assets_folder))
    assign(weights_of(bundle.model), weights, origin)
    return replace(bundle, run=run, folder=run.path if run else assets_folder)
