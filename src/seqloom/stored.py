"""The door: opening the runs and the models that any release of seqloom has stored."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from seqloom import migrations
from seqloom.data.cache import using_cache
from seqloom.data.dataset import Splits
from seqloom.errors import InputError, log
from seqloom.files import FORMAT, PathLike
from seqloom.pretrained.adapters import merged
from seqloom.runs.checkpoints import newest_checkpoint
from seqloom.runs.data import write_assets
from seqloom.runs.events import has_final_model
from seqloom.runs.folder import RunFolder
from seqloom.runs.model_folder import ModelFolder, check_folder, holds_model
from seqloom.runs.start import with_frozen
from seqloom.runs.weights import Weights
from seqloom.settings.changes import resolve_for_inference
from seqloom.settings.recipe import RecipeSettings
from seqloom.settings.schema import Flat, Overrides
from seqloom.settings.toml import read_toml
from seqloom.tasks import find_builder
from seqloom.tasks.builder import Assets, Builder, Bundle, WithoutFilling


class StoredRun:
    """A run folder that is read as if today's release had written it."""

    def __init__(self, path: PathLike) -> None:
        self.folder = RunFolder(path)
        self.folder.require_run()
        self.settings = migrations.run_settings(self.folder)
        self.is_current = migrations.version_of(self.folder) == FORMAT

    def described_data(self) -> dict[str, Any]:
        return migrations.described_data(self.folder)

    def saved(self) -> RunFolder:
        """Return where its checkpoints and snapshots can be read."""
        return migrations.with_current_checkpoints(self.folder, self.settings)

    def bring_up_to_date(self, splits: Splits, save_assets: Callable[[Path], None]) -> None:
        """Rewrite it as a run that began with today's release. The assets mark that as done."""
        migrations.upgrade_saved(self.folder, self.settings)
        claim_outputs(self.folder)
        write_assets(self.folder, splits, save_assets)

    def assets_folder(self) -> Path:
        check_folder(self.folder.assets)
        version = migrations.version_of(self.folder)
        return migrations.assets_folder(self.folder.assets, self.settings, version)

    def builder(
        self, settings: RecipeSettings, assets: Path | None = None
    ) -> tuple[Builder, Assets]:
        """Make a builder that holds out what the run did, and load the run's assets or others."""
        builder = find_builder(settings.task)(settings)
        loaded = builder.load_assets(assets or self.assets_folder())
        if not self.settings.get("data.valid"):
            builder.recall_held_out = partial(migrations.held_out, self.folder, builder, loaded)
        return builder, loaded

    def bundle(self, overrides: Overrides, weights: Weights, origin: Path) -> Bundle:
        """Build the run's model, and give it the weights from `origin`."""
        weights = with_frozen(self.folder, weights)
        return _restore(self.settings, overrides, self, self.assets_folder(), weights, origin)

    def unfinished_weights(self) -> tuple[Weights, Path] | None:
        """Read the newest checkpoint's weights, unless the run has ended since."""
        with using_cache():
            if has_final_model(self.folder) or not (checkpoint := newest_checkpoint(self.saved())):
                return None
            origin = self.folder.checkpoints / checkpoint.path.name
            log.warning("%s is not finished; using %s", self.folder.path, origin)
            return checkpoint.tensors("model"), origin


def claim_outputs(run: RunFolder) -> None:
    """Make sure that the run knows which files in `outputs/` it may replace."""
    migrations.list_outputs(run)


def read_stored_recipe(path: Path) -> Flat:
    """Read a recipe, which may be a run's `config.toml`."""
    run = RunFolder(path.parent)
    if path.name == run.config.name and run.holds_run:
        return StoredRun(run.path).settings
    return migrations.without_retired(read_toml(path))


def is_stored_model(path: Path) -> bool:
    """Tell whether the path is a model folder or a run folder."""
    run = RunFolder(path)
    return holds_model(path) or run.holds_run or holds_model(run.model)


def open_stored(path: Path, overrides: Overrides = None) -> Bundle:
    """Open a model folder, a finished run's model, or an unfinished run's newest checkpoint."""
    if holds_model(path) or not RunFolder(path).holds_run:
        return _open_folder(path if holds_model(path) else RunFolder(path).model, None, overrides)
    run = StoredRun(path)
    find_builder(run.settings["task"])  # a run that cannot be opened says so before anything else
    if unfinished := run.unfinished_weights():
        return run.bundle(overrides, *unfinished)
    if not holds_model(run.folder.model):
        raise InputError(f"{path} has no model and no checkpoint yet; `seqloom resume` trains it")
    return _open_folder(run.folder.model, run, overrides)


def stored_weights(path: Path) -> tuple[Weights, Path]:
    """Read the weights of a model folder, or the newest of a run, and say where they are from."""
    run = RunFolder(path)
    if run.holds_run and (unfinished := StoredRun(path).unfinished_weights()):
        return merged(with_frozen(run, unfinished[0])), unfinished[1]
    folder = path if holds_model(path) else run.model
    if not holds_model(folder):
        raise InputError(f"train.init_from: {path} is not a run folder or a model folder")
    model = ModelFolder.open(folder)
    return migrations.model_weights(model), model.weights_path


def _open_folder(path: Path, run: StoredRun | None, overrides: Overrides) -> Bundle:
    """A model that lies in a run takes the run's data, so that it can be evaluated on that."""
    model = ModelFolder.open(path)
    schema = find_builder(model.settings.get("task")).settings_class
    recipe = schema.without_local(migrations.model_settings(model.settings, model.version))
    assets = migrations.assets_folder(path, recipe, model.version)
    if run:
        recipe |= {key: value for key, value in run.settings.items() if key.startswith("data.")}
    weights = migrations.model_weights(model)
    bundle = _restore(recipe, overrides, run, assets, weights, model.weights_path)
    return bundle if run else replace(bundle, folder=path)


def _restore(
    recipe: Flat,
    overrides: Overrides,
    run: StoredRun | None,
    assets_folder: Path,
    weights: Weights,
    origin: Path,
) -> Bundle:
    kind = find_builder(recipe.get("task"))
    settings = resolve_for_inference(kind.settings_class, recipe, overrides)
    if run:
        builder, assets = run.builder(settings, assets_folder)
    else:
        builder = kind(settings)
        assets = builder.load_assets(assets_folder)
    with WithoutFilling():
        bundle = builder.build(assets)
    builder.restore(bundle.model, weights, origin)
    if run:
        return replace(bundle, folder=run.folder.path, described_data=run.described_data)
    return bundle
