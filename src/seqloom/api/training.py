"""Training, resuming, checking and averaging the runs of recipes."""

import os
from functools import partial
from typing import Any

from seqloom.api.loading import open_model
from seqloom.api.runs import (
    Overrides,
    Run,
    finished_run,
    refuse_changed_data,
    refuse_to_overwrite,
    saying_things_once,
    working_in,
    write_assets,
    write_final_report,
)
from seqloom.data.dataset import Splits
from seqloom.data.text import suffix_of
from seqloom.errors import InputError
from seqloom.files import PathLike, new_folder, write_text
from seqloom.parallel.world import World
from seqloom.recipes.toml import as_toml, find_recipe, read_toml
from seqloom.runs.checkpoints import newest_checkpoint
from seqloom.runs.folder import RunFolder
from seqloom.runs.model_folder import refuse_links_out_of
from seqloom.runs.weights import assign, weights_of
from seqloom.settings.changes import check_for_resume, resolve_for_fine_tuning
from seqloom.settings.recipe import RecipeSettings
from seqloom.settings.resolve import resolve
from seqloom.settings.schema import Flat, normalise_keys
from seqloom.tasks import find_builder
from seqloom.tasks.builder import Assets, Builder
from seqloom.tasks.store import restore_bundle
from seqloom.training.averaging import mean_of_last_saved
from seqloom.training.launch import open_engine
from seqloom.training.trainer import Trainer

_TRAINING_COPIES = 4  # the weights, their gradients and two moments


def train(recipe: PathLike, out: PathLike, overrides: Overrides = None) -> Run:
    """Train a built-in recipe, or one in a file, into the folder `out`."""
    run = RunFolder(out)
    builder, inherited = _configure(read_recipe(recipe), overrides)
    with working_in(run) as world:
        if world.on_main(lambda: _is_restart(run, builder.settings)):
            return _resume(run, builder, world)
        assets = _starting_assets(builder, inherited)
        return _train(builder, assets, builder.read_splits(assets), run, world, resuming=False)


def resume(run: PathLike, overrides: Overrides = None) -> Run:
    """Go on from a run's newest whole checkpoint."""
    folder = RunFolder(run)
    folder.require_run()
    recipe = read_toml(folder.config)
    builder = make_builder(recipe, overrides)
    check_for_resume(make_builder(recipe).settings, builder.settings)
    with working_in(folder) as world:
        return _resume(folder, builder, world)


def check(recipe: PathLike, overrides: Overrides = None) -> dict[str, Any]:
    """Read the data as training would, and describe it."""
    builder, inherited = _configure(read_recipe(recipe), overrides)
    with saying_things_once():
        assets = _starting_assets(builder, inherited)
        datasets = builder.read_splits(assets).named()
        splits = {name: dataset.describe() for name, dataset in datasets.items()}
    return {"parameters": builder.count_parameters(assets), "splits": splits}


def average(run: PathLike, last: int, out: PathLike) -> None:
    """Write the mean of a run's last saved weights as a model folder."""
    folder = RunFolder(run)
    folder.require_run()
    mean = mean_of_last_saved(folder, last)
    bundle = restore_bundle(read_toml(folder.config), None, folder.assets, mean, folder.checkpoints)
    with new_folder(out) as model_folder:
        bundle.save(model_folder)


def read_recipe(recipe: PathLike) -> Flat:
    """Read a built-in recipe by name, a TOML file, or the `.cfg` file of MXNet's speech example."""
    path = find_recipe(recipe)
    if suffix_of(path) in (".cfg", ".ini"):
        from seqloom.tasks.speech.acoustic.cfg import read_cfg

        return read_cfg(path)
    return read_toml(path)


def make_builder(recipe: Flat, overrides: Overrides = None) -> Builder:
    """Resolve the settings, and return the builder of the recipe's task."""
    kind = find_builder(recipe.get("task"))
    return kind(resolve(kind.settings_class, recipe, overrides))


def _configure(recipe: Flat, overrides: Overrides) -> tuple[Builder, Assets | None]:
    """Return a new run's builder and, if it fine-tunes a model, the assets of that model."""
    origin = (recipe | normalise_keys(overrides)).get("train.init_from")
    if not origin:
        return make_builder(recipe, overrides), None
    source = open_model(origin)
    if not isinstance(source.builder, find_builder(recipe["task"])):
        raise InputError(
            f"train.init_from is a {source.settings.task} model, "
            f"but the recipe is for {recipe['task']}"
        )
    settings = resolve_for_fine_tuning(source.settings, recipe, overrides)
    return type(source.builder)(settings), source.assets


def _starting_assets(builder: Builder, inherited: Assets | None) -> Assets:
    return builder.learn_assets() if inherited is None else builder.adapt_assets(inherited)


def _resume(run: RunFolder, builder: Builder, world: World) -> Run:
    refuse_links_out_of(run.assets)
    assets = builder.load_assets(run.assets)
    splits = builder.read_splits(assets)
    refuse_changed_data(run, splits)
    return _train(builder, assets, splits, run, world, resuming=True)


def _train(
    builder: Builder, assets: Assets, splits: Splits, run: RunFolder, world: World, resuming: bool
) -> Run:
    settings = builder.settings
    bundle = builder.build(assets, _TRAINING_COPIES)
    checkpoint = newest_checkpoint(run) if resuming else None
    if (origin := settings.train.init_from) and not checkpoint:
        assign(weights_of(bundle.model), weights_of(open_model(origin).model), "train.init_from")

    task = bundle.task()
    with open_engine(task, world, settings.train, settings.parallel) as engine:
        trainer = Trainer(task, splits, engine, settings, run, partial(_resume_command, run))
        if checkpoint:
            trainer.restore(checkpoint)
            if reason := trainer.why_finished():
                raise InputError(f"{run.path} is finished: {reason}")
        # Nothing can refuse the run now, so it may begin to write.
        if not resuming:
            world.on_main(lambda: write_assets(run, splits, assets.save))
        world.on_main(lambda: write_text(run.config, as_toml(settings)))
        trainer.fit(bundle.save)
    if settings.train.report:
        write_final_report(run, world, splits.valid)
    return finished_run(run, world)


def _resume_command(run: RunFolder, changes: Flat) -> str:
    arguments = [f"{key}={value:g}" for key, value in changes.items()]
    return " ".join(["seqloom resume", str(run.path), *arguments])


def _is_restart(run: RunFolder, settings: RecipeSettings) -> bool:
    """Tell whether `torchrun` is starting the same job again. Any other reuse is refused."""
    if not run.holds_run:
        refuse_to_overwrite(run)
        return False
    may_restart = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0
    if may_restart and run.config.read_text(encoding="utf-8") == as_toml(settings):
        return True
    raise InputError(
        f"{run.path} already holds a run; use `seqloom resume {run.path}` or another --out"
    )
