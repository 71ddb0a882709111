"""Training the user's own model."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from seqloom.api.runs import (
    Run,
    begin_run,
    finished_run,
    has_same_data,
    working_in,
    write_final_report,
)
from seqloom.data.dataset import Splits
from seqloom.data.findings import find_overlap
from seqloom.errors import InputError, first_few
from seqloom.files import PathLike, write_text
from seqloom.parallel.world import World
from seqloom.runs.checkpoints import newest_checkpoint
from seqloom.runs.folder import RunFolder, by_step
from seqloom.runs.model_folder import check_folder, holds_model, write_model
from seqloom.runs.weights import assign, copy_of, weights_of
from seqloom.settings.changes import changed_keys, check_for_resume
from seqloom.settings.resolve import resolve
from seqloom.settings.schema import Flat, Overrides, normalise_keys
from seqloom.settings.toml import as_toml, read_toml
from seqloom.settings.trainer import ParallelSettings
from seqloom.stored import StoredRun, stored_weights
from seqloom.tasks import FIT
from seqloom.tasks.custom.collate import first_length, pad_collate
from seqloom.tasks.custom.corpus import (
    Collate,
    Examples,
    LengthOf,
    preserving_generators,
    read_splits,
)
from seqloom.tasks.custom.model import FitAssets, borrowed, check_model, fewest_rows
from seqloom.tasks.custom.settings import FitSettings
from seqloom.tasks.custom.start import gentle_defaults, seems_trained
from seqloom.tasks.custom.task import FunctionTask, UserLoss
from seqloom.training.launch import open_engine
from seqloom.training.trainer import Trainer


def fit(
    model: nn.Module,
    loss: UserLoss,
    train: Examples,
    valid: Examples | None = None,
    *,
    out: PathLike,
    collate: Collate | None = None,
    lengths: LengthOf | None = None,
    overrides: Overrides = None,
) -> Run:
    """Train your own model into the folder `out`, and leave the final weights in it.

    The same call again goes on from the last checkpoint, or returns the finished run.

    Args:
        model: Any module.
        loss: `loss(model, batch)` returns a dict of sums over the batch, never means. The
            objective is its `loss` over its `tokens`, and any other key is reported over `tokens`.
        train: Anything with `len` and indexing.
        valid: The same. Without it, a part of `train` is held out.
        out: The run folder.
        collate: Makes a batch of a list of examples. The default stacks numbers and pads tensors
            with zeros, inside tuples and dicts too.
        lengths: Gives an example's length. The default is the length of its first tensor.
        overrides: Settings of `train`, `batch`, `optimizer`, `schedule` and `checkpoint`.
    """
    check_model(model)
    run = RunFolder(out)
    with working_in(run) as world, preserving_generators():
        earlier = StoredRun(out) if world.on_main(lambda: _holds_earlier_work(run)) else None
        assets = FitAssets.load(run.assets) if earlier else FitAssets.of(model)
        settings = resolve(FitSettings, assets.recipe, overrides)
        stored = resolve(FitSettings, earlier.settings) if earlier else None
        if stored:
            check_for_resume(stored, settings)
            assets.refuse_other_model(model, run.path)
        splits = read_splits(
            train,
            valid,
            collate or pad_collate,
            lengths or first_length,
            settings,
            fewest_rows(model),
        )
        if earlier:  # its sources are digests of the examples, so any change is refused
            has_same_data(earlier, splits)

        task = FunctionTask(model, loss, settings.train)
        with borrowed(model, settings.train.precision):
            has_trained = _train(
                task, splits, assets, normalise_keys(overrides), stored, run, world
            )
        if has_trained and settings.train.report:
            write_final_report(run, world, splits.valid)
        return finished_run(run, world)


def _train(
    task: FunctionTask,
    splits: Splits,
    assets: FitAssets,
    given: Flat,
    stored: FitSettings | None,
    run: RunFolder,
    world: World,
) -> bool:
    """Train, and return True; or load a finished run's weights. A new run has nothing `stored`."""
    settings = resolve(FitSettings, assets.recipe, given)
    with open_engine(task, world, settings.train, ParallelSettings()) as engine:
        task.try_out(engine, splits.train)
        if stored is None:
            task.require_goal()
            if origin := settings.train.init_from:
                assign(weights_of(task.model), *stored_weights(Path(origin)))
            is_trained = partial(seems_trained, task.model, task.loss_on(engine, splits.valid))
            if "optimizer.lr" not in given and (origin or world.on_main(is_trained)):
                assets = replace(assets, recipe=assets.recipe | gentle_defaults(task.model, given))
                settings = resolve(FitSettings, assets.recipe, given)
        trainer = Trainer(task, splits, engine, settings, run, _repeated_call)
        if stored is None:
            world.on_main(lambda: begin_run(run, splits, list(find_overlap(splits)), assets.save))
        elif _restore(trainer, changed_keys(stored, settings)):
            assign(weights_of(task.model), *stored_weights(run.model))
            return False
        world.on_main(lambda: write_text(run.config, as_toml(settings)))
        trainer.fit(
            lambda folder, chosen: write_model(folder, chosen, weights_of(task.model), settings),
            keep_first_update=True,
        )
    return True


def _holds_earlier_work(run: RunFolder) -> bool:
    """Tell whether there is a run to go on with. One that never saved an update starts afresh."""
    if not run.holds_run:
        run.refuse_to_overwrite()
        return False
    if (task := read_toml(run.config)["task"]) != FIT:
        raise InputError(f"{run.path} already holds a run of {task}; give fit another folder")
    check_folder(run.assets)
    return bool(by_step(run.checkpoints)) or holds_model(run.model)


def _restore(trainer: Trainer, changed: list[str]) -> bool:
    """Go on from the last checkpoint, and tell whether the run is finished.

    A finished run is never passed off as the result of other settings than it had. After a
    refusal the model has the weights that the caller gave it.
    """
    run = trainer.run
    model = trainer.task.model
    callers_weights = copy_of(weights_of(model))
    try:
        reason = "its checkpoints have been deleted"
        if checkpoint := newest_checkpoint(run):
            trainer.restore(checkpoint)
            reason = trainer.why_finished()
        if reason and changed:
            raise InputError(
                f"{run.path} is finished, so {first_few(changed)} can no longer change: {reason}, "
                "or give fit another folder"
            )
    except InputError:
        assign(weights_of(model), callers_weights)
        raise
    return bool(reason)


def _repeated_call(changes: Flat) -> str:
    call = "the same call of seqloom.fit"
    return f"{call}, with {changes} among its overrides" if changes else call
