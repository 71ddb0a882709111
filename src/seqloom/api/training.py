"""Training, resuming, checking and averaging the runs of recipes."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from seqloom.api.configuring import NewRun, make_builder, open_source, read_recipe
from seqloom.api.runs import (
    Overrides,
    Run,
    begin_run,
    check_data_for_resume,
    finished_run,
    saying_things_once,
    working_in,
    write_final_report,
)
from seqloom.checksums import write_listing
from seqloom.data.cache import using_cache
from seqloom.data.dataset import Splits
from seqloom.data.findings import Finding
from seqloom.errors import InputError, log
from seqloom.files import PathLike, write_text
from seqloom.outputs import writing_folder
from seqloom.parallel.world import World
from seqloom.recipes.toml import as_toml, read_toml
from seqloom.runs.checkpoints import newest_checkpoint
from seqloom.runs.data import find_overlap_with_source
from seqloom.runs.folder import RunFolder
from seqloom.runs.model_folder import check_folder, holds_model
from seqloom.settings.changes import check_for_resume
from seqloom.settings.recipe import RecipeSettings
from seqloom.settings.schema import Flat
from seqloom.tasks import find_builder
from seqloom.tasks.builder import Assets, Builder
from seqloom.tasks.store import bundle_of_run
from seqloom.terminal import command_line
from seqloom.training.averaging import mean_of_last_saved
from seqloom.training.launch import open_engine
from seqloom.training.trainer import Trainer

_TRAINING_COPIES = 4  # the weights, their gradients and two moments


def train(
    recipe: PathLike, out: PathLike, overrides: Overrides = None, *, overwrite: bool = False
) -> Run:
    """Train a built-in recipe, or one in a file, into the folder `out`.

    With `overwrite`, a run that is there is replaced. Nothing else in the folder ever is.
    """
    run = RunFolder(out)
    new = NewRun(read_recipe(recipe), overrides)
    with working_in(run) as world:
        if world.on_main(lambda: _is_restart(run, new, overwrite)):
            return _resume(run, _as_stored(new, run), world)
        size = world.on_main(lambda: new.choose_size(world.size))
        if size:
            log.info("sized for the data and the budget: %s", " ".join(_as_arguments(size)))
        builder = new.builder(size)
        assets = new.assets(builder)
        return _train(builder, assets, builder.read_splits(assets), run, world, resuming=False)


def resume(run: PathLike, overrides: Overrides = None) -> Run:
    """Go on from a run's newest whole checkpoint."""
    folder = RunFolder(run)
    folder.require_run()
    recipe = read_toml(folder.config)
    settings = make_builder(recipe, overrides).settings
    check_for_resume(make_builder(recipe).settings, settings)
    with working_in(folder) as world:
        return _resume(folder, settings, world)


def check(recipe: PathLike, overrides: Overrides = None) -> dict[str, Any]:
    """Read the data as training would. Describe each split and the model, and list the findings."""
    new = NewRun(read_recipe(recipe), overrides)
    with saying_things_once(), using_cache():
        size = new.choose_size()
        builder = new.builder(size)
        assets = new.assets(builder)
        splits = builder.read_splits(assets)
        description = {name: dataset.describe() for name, dataset in splits.named().items()}
        if size:
            description["size"] = size
        model = {"parameters": builder.count_parameters(assets)}
        return {**description, "model": model, "findings": _findings(builder, splits)}


def average(run: PathLike, last: int, out: PathLike, overrides: Overrides = None) -> None:
    """Write the mean of a run's last saved weights as a model folder."""
    folder = RunFolder(run)
    folder.require_run()
    bundle = bundle_of_run(folder, overrides, mean_of_last_saved(folder, last), folder.checkpoints)
    with writing_folder(out) as model_folder:
        bundle.shareable().save(model_folder)
        write_listing(model_folder)


def _resume(run: RunFolder, settings: RecipeSettings, world: World) -> Run:
    check_folder(run.assets)
    builder = find_builder(settings.task)(settings, run.data_format())
    assets = builder.resume_assets(run.assets)
    splits = builder.read_splits(assets)
    check_data_for_resume(run, splits)
    return _train(builder, assets, splits, run, world, resuming=True)


def _train(
    builder: Builder, assets: Assets, splits: Splits, run: RunFolder, world: World, resuming: bool
) -> Run:
    settings = builder.settings
    bundle = builder.build(assets, _TRAINING_COPIES)
    checkpoint = newest_checkpoint(run) if resuming else None
    if resuming and not checkpoint and holds_model(run.model):
        raise InputError(
            f"{run.path} has a model but no checkpoint to go on from; fine-tune it in another "
            f"folder with train.init_from={run.path}, or replace it with `train --overwrite`"
        )
    if (origin := settings.train.init_from) and not checkpoint:
        builder.inherit(bundle, open_source(origin, type(builder)))

    task = bundle.task()
    with open_engine(task, world, settings.train, settings.parallel) as engine:
        trainer = Trainer(task, splits, engine, settings, run, partial(_resume_command, run))
        if checkpoint:
            trainer.restore(checkpoint)
            if reason := trainer.why_finished():
                raise InputError(f"{run.path} is finished: {reason}")
        # Nothing can refuse the run now, so it may begin to write.
        if not resuming:
            world.on_main(lambda: begin_run(run, splits, _findings(builder, splits), assets.save))
        world.on_main(lambda: write_text(run.config, as_toml(settings)))
        trainer.fit(bundle.save)
    finished = finished_run(run, world, builder.baselines)
    if settings.train.report:
        write_final_report(run, world, splits.valid)
    return finished


def _findings(builder: Builder, splits: Splits) -> list[Finding]:
    origin = builder.settings.train.init_from
    return [*builder.findings(splits), *find_overlap_with_source(origin, splits.valid)]


def _as_arguments(settings: Flat) -> list[str]:
    return [f"{key}={value:g}" for key, value in settings.items()]


def _resume_command(run: RunFolder, changes: Flat) -> str:
    return command_line("seqloom", "resume", run.path, *_as_arguments(changes))


def _as_stored(new: NewRun, run: RunFolder) -> RecipeSettings:
    """Give a job the size that its run began with, which other devices would not choose again."""
    stored = read_toml(run.config)
    return new.builder({key: stored[key] for key in new.open_keys if key in stored}).settings


def _is_restart(run: RunFolder, new: NewRun, overwrite: bool) -> bool:
    """Tell whether `torchrun` is starting the same job again. Refuse a folder that is taken."""
    if not run.holds_run:
        run.refuse_to_overwrite()
        return False
    # A job that was told to overwrite does so at its first start, and never after a restart.
    restarts = "TORCHELASTIC_RESTART_COUNT" if overwrite else "TORCHELASTIC_MAX_RESTARTS"
    may_restart = int(os.environ.get(restarts, 0))
    if may_restart and run.config.read_bytes() == as_toml(_as_stored(new, run)).encode():
        return True
    if not overwrite:
        raise InputError(
            f"{run.path} already holds a run; use `{_resume_command(run, {})}`, another --out, "
            "or --overwrite to replace it"
        )
    origin = new.origin
    if origin and Path(origin).resolve().is_relative_to(run.path.resolve()):
        raise InputError(f"--overwrite would remove train.init_from={origin}; choose another --out")
    return False
