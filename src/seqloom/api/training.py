"""Training, resuming, checking and averaging the runs of recipes."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from seqloom.api.configuring import NewRun, make_builder, open_source, read_recipe
from seqloom.api.runs import (
    Run,
    begin_run,
    finished_run,
    has_same_data,
    working_in,
    write_final_report,
)
from seqloom.api.starting import FineTuning
from seqloom.data.cache import using_cache
from seqloom.data.dataset import Splits
from seqloom.data.findings import Finding
from seqloom.errors import InputError, log, saying_things_once
from seqloom.files import PathLike, write_listing, write_text
from seqloom.formats.outputs import writing_folder
from seqloom.parallel.machine import return_freed_memory
from seqloom.parallel.world import World
from seqloom.runs.checkpoints import newest_checkpoint
from seqloom.runs.data import find_overlap_with_source
from seqloom.runs.events import last_figures, read_events
from seqloom.runs.folder import RunFolder, by_step
from seqloom.runs.model_folder import holds_model
from seqloom.runs.start import Start
from seqloom.settings.changes import check_for_resume
from seqloom.settings.recipe import RecipeSettings
from seqloom.settings.schema import Flat, Overrides, normalise_keys
from seqloom.settings.toml import as_toml, read_toml
from seqloom.stored import StoredRun
from seqloom.tasks.builder import Assets, Builder, Bundle
from seqloom.tasks.sizing import SIZE
from seqloom.terminal import command_line
from seqloom.training.averaging import mean_of_last_saved
from seqloom.training.launch import open_engine
from seqloom.training.trainer import Trainer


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
            return _resume(StoredRun(out), _as_stored(new, run), world)
        size = world.on_main(lambda: new.choose_size(world.size))
        if size:
            log.info("sized for the data and the budget: %s", " ".join(_as_arguments(size)))
        builder = new.builder(size)
        assets = new.assets(builder)
        splits = builder.read_splits(assets)
        _train(builder, assets, splits, run, world, new.take_source)
        return _finished(builder, splits, run, world)


def resume(run: PathLike, overrides: Overrides = None) -> Run:
    """Go on from a run's newest whole checkpoint."""
    stored = StoredRun(run)
    if SIZE in normalise_keys(overrides):
        raise InputError(f"{SIZE} cannot change in a resume; start a run in another folder")
    settings = make_builder(stored.settings, overrides).settings
    check_for_resume(make_builder(stored.settings).settings, settings)
    with working_in(stored.folder) as world:
        return _resume(stored, settings, world)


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
    stored = StoredRun(run)
    with using_cache():
        weights = mean_of_last_saved(stored.saved(), last)
    bundle = stored.bundle(overrides, weights, stored.folder.checkpoints)
    # What the run chose for its final weights suits their neighbours better than nothing does.
    end = last_figures(read_events(stored.folder)).get("end", {})
    free = bundle.settings.by_key().keys() - {*bundle.settings.idle(), *normalise_keys(overrides)}
    chosen = {key: x for key, x in end.items() if key in free and end.get("kept") != "start"}
    with writing_folder(out) as model_folder:
        bundle.shareable().save(model_folder, chosen)
        write_listing(model_folder)


def _resume(stored: StoredRun, settings: RecipeSettings, world: World) -> Run:
    builder, assets = stored.builder(settings)
    assets = builder.resume_assets(assets)

    def find_start() -> Bundle | Start | None:
        """An older run has no start of its own, and its checkpoints have all the weights."""
        if start := Start.find(stored.folder):
            return start
        origin = settings.train.init_from
        if (
            origin
            and not by_step(stored.folder.checkpoints)
            and not holds_model(stored.folder.model)
        ):
            return open_source(origin, type(builder))
        return None

    splits = builder.read_splits(assets)
    _train(builder, assets, splits, stored.folder, world, find_start, stored)
    return _finished(builder, splits, stored.folder, world)


def _finished(builder: Builder, splits: Splits, run: RunFolder, world: World) -> Run:
    return_freed_memory()  # training is over, and the report opens the model again
    finished = finished_run(run, world, builder.baselines)
    if builder.settings.train.report:
        write_final_report(run, world, splits.valid)
    return finished


def _train(
    builder: Builder,
    assets: Assets,
    splits: Splits,
    run: RunFolder,
    world: World,
    find_start: Callable[[], Bundle | Start | None],
    stored: StoredRun | None = None,
) -> None:
    """Begin a run in the folder, or go on with the one that is `stored` there."""
    settings = builder.settings
    is_unchanged = not stored or has_same_data(stored, splits)
    bundle = builder.build(assets, builder.training_copies)
    checkpoint = newest_checkpoint(stored.saved()) if stored else None
    if stored and not checkpoint and holds_model(run.model):
        raise InputError(
            f"{run.path} has a model but no checkpoint to go on from; fine-tune it in another "
            f"folder with train.init_from={run.path}, or replace it with `train --overwrite`"
        )
    tuning = FineTuning(bundle, start) if (start := find_start()) else None
    del start

    task = bundle.task()
    frozen = tuning.frozen if tuning else ()
    with open_engine(task, world, settings.train, settings.parallel, frozen) as engine:
        trainer = Trainer(task, splits, engine, settings, run, partial(_resume_command, run))
        if checkpoint:
            trainer.restore(checkpoint, is_unchanged)
            if reason := trainer.why_finished():
                raise InputError(f"{run.path} is finished: {reason}")
        # What the start has learned by heart would put it beyond beating.
        if (
            tuning
            and not stored
            and not any(find_overlap_with_source(settings.train.init_from, splits.valid))
        ):
            tuning.score(trainer)
        # Nothing can refuse the run now, so it may begin to write.
        save_assets = partial(builder.save_for_run, assets)
        if not stored:
            world.on_main(lambda: begin_run(run, splits, _findings(builder, splits), save_assets))
        if tuning:
            world.on_main(lambda: tuning.save(run))
            tuning.leave_frozen_on_disk(run)
        world.on_main(lambda: write_text(run.config, as_toml(settings)))
        if stored and not (stored.is_current and is_unchanged):
            world.on_main(lambda: stored.bring_up_to_date(splits, save_assets))
        trainer.fit(bundle.save, to_beat=tuning.to_beat(task) if tuning else None)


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
