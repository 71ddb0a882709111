"""Starting, resuming, checking and averaging runs."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqloom.errors import InputError, log, some
from seqloom.files import PathLike, new_folder, read_json, replacing_folder, write_json, write_text
from seqloom.settings import flatten
from seqloom.tasks import find_task
from seqloom.tasks.base import DATA_KEYS, Task
from seqloom.tasks.resolve import as_toml, read_recipe, resolve
from seqloom.tasks.settings import Settings
from seqloom.tasks.store import assemble, open_model, with_assets
from seqloom.tasks.tuning import adopt
from seqloom.training.checkpoints import last_weights, newest_checkpoint
from seqloom.training.engines import running
from seqloom.training.folder import RunFolder
from seqloom.training.job import Splits
from seqloom.training.journal import last_figures, read_events
from seqloom.training.loop import Trainer
from seqloom.training.weights import assign, mean_of, read_weights, weights_of
from seqloom.training.world import World, joined

Overrides = Mapping[str, Any] | None

_TRAINING_COPIES = 4  # the weights, their gradients and two moments
_FIXED_SECTIONS = ("model", "vocab", "batch", "features", "masking", "augment", "data")
_FIXED_KEYS = ("optimizer.name", "schedule.name", "train.seed", "train.metric", "train.init_from")
_FREE_KEYS = ("model.dropout", "batch.eval_size", *DATA_KEYS)


@dataclass(frozen=True)
class Run:
    """A finished run. It can be used as its folder's path."""

    path: Path
    valid: dict[str, Any]
    """The final model's metrics on the validation data."""
    test: dict[str, Any] | None

    def __fspath__(self) -> str:
        return str(self.path)


def train(recipe: PathLike, out: PathLike, overrides: Overrides = None) -> Run:
    """Train a built-in recipe, or one in a file, into the folder `out`."""
    run = RunFolder(out)
    task = _configured(recipe, overrides)
    with _working_in(run) as world:
        if world.on_main(lambda: _is_restart(run, task.settings)):
            return _resume(run, task.settings, world)
        return _fit(task, _prepared(task), run, world, resuming=False)


def resume(run: PathLike, overrides: Overrides = None) -> Run:
    """Go on from a run's newest whole checkpoint."""
    folder = RunFolder(run)
    folder.require_run()
    recipe = read_recipe(folder.config)
    before, settings = resolve(recipe).flat(), resolve(recipe, overrides)
    after = settings.flat()
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    if fixed := [key for key in changed if _is_fixed(key)]:
        raise InputError(f"{some(fixed)} cannot change in a resume; fine-tune with train.init_from")
    with _working_in(folder) as world:
        return _resume(folder, settings, world)


def check(recipe: PathLike, overrides: Overrides = None) -> dict[str, Any]:
    """Read the data as training would, and describe it."""
    task = _configured(recipe, overrides)
    with _saying_things_once():
        splits = {name: dataset.describe() for name, dataset in _prepared(task).named().items()}
    return {"parameters": task.size(), "splits": splits}


def average(run: PathLike, last: int, out: PathLike) -> None:
    """Write the mean of a run's last saved weights as a model folder."""
    folder = RunFolder(run)
    folder.require_run()
    mean = mean_of(map(read_weights, last_weights(folder, last)))
    task = assemble(resolve(read_recipe(folder.config)), folder.assets, mean, folder.checkpoints)
    with new_folder(out) as model:
        task.save(model)


def _is_fixed(key: str) -> bool:
    return key in _FIXED_KEYS or (key.split(".")[0] in _FIXED_SECTIONS and key not in _FREE_KEYS)


def _configured(recipe: PathLike, overrides: Overrides) -> Task:
    flat, given = read_recipe(recipe), flatten(overrides or {})
    if origin := given.get("train.init_from", flat.get("train.init_from")):
        return adopt(open_model(origin), flat, given)
    settings = resolve(flat, given)
    return find_task(settings.task)(settings)


def _prepared(task: Task) -> Splits:
    if not task.settings.train.init_from:  # or else it has that model's assets
        task.learn_assets()
    return task.splits()


def _resume(run: RunFolder, settings: Settings, world: World) -> Run:
    task = with_assets(settings, run.assets)
    splits = task.splits()
    recorded = read_json(run.data)
    for name in "train", "valid":
        then, now = recorded[name]["sources"], splits.named()[name].sources
        if list(then.values()) != list(now.values()):
            differing = (path for path, digest in now.items() if digest not in then.values())
            raise InputError(
                f"{next(differing, next(iter(then)))} is not what this run started with; "
                f"restore it, or fine-tune on the new data with train.init_from={run.path}"
            )
    return _fit(task, splits, run, world, resuming=True)


def _fit(task: Task, splits: Splits, run: RunFolder, world: World, resuming: bool) -> Run:
    settings, live = task.settings, weights_of(task.build(_TRAINING_COPIES).model)
    checkpoint = newest_checkpoint(run) if resuming else None
    if settings.train.init_from and not checkpoint:
        assign(live, weights_of(open_model(settings.train.init_from).model), "train.init_from")

    def record() -> None:
        if not resuming:
            named = splits.named().items()
            described = {name: d.describe() | {"sources": d.sources} for name, d in named}
            with replacing_folder(run.assets) as folder:
                task.save_assets(folder)
                write_json(folder / run.data.name, described)
        write_text(run.config, as_toml(settings))

    with running(task.model, settings, world) as engine:
        trainer = Trainer(task, splits, engine, settings, run)
        if checkpoint:
            trainer.restore(checkpoint)
        trainer.fit(record)
    if settings.train.report and world.is_main:
        from seqloom.report import write_report

        write_report([run.path], showing=splits.valid)
    results = world.on_main(lambda: last_figures(read_events(run)))
    return Run(run.path, results["final"], results.get("test"))


def _is_restart(run: RunFolder, settings: Settings) -> bool:
    """Whether `torchrun` is starting the same job again. Any other reuse is refused."""
    if not run.holds_run:
        if in_the_way := run.foreign_entries():
            raise InputError(f"{in_the_way[0]} would be overwritten; choose another --out")
        return False
    restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    if restarts and run.config.read_text(encoding="utf-8") == as_toml(settings):
        return True
    raise InputError(
        f"{run.path} already holds a run; use `seqloom resume {run.path}` or another --out"
    )


@contextmanager
def _working_in(run: RunFolder) -> Iterator[World]:
    with joined() as world, ExitStack() as stack, _saying_things_once(silent=not world.is_main):
        world.on_main(lambda: stack.enter_context(run.locked()))
        yield world


@contextmanager
def _saying_things_once(silent: bool = False) -> Iterator[None]:
    """Every epoch and every rank would otherwise repeat the same notes."""
    said = set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new and not silent

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
