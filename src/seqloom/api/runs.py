"""What starting and finishing a run involve, whether it is of a recipe or of the user's model."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqloom.data.dataset import Dataset, Splits
from seqloom.errors import InputError, log
from seqloom.files import read_json, replacing_folder, write_json
from seqloom.parallel.world import World, init_distributed
from seqloom.runs.events import last_figures, read_events
from seqloom.runs.folder import RunFolder

Overrides = Mapping[str, Any] | None


@dataclass(frozen=True)
class Run:
    """A finished run. It can be used as its folder's path."""

    path: Path
    valid: dict[str, Any]
    """The final model's metrics on the validation data."""
    test: dict[str, Any] | None

    def __fspath__(self) -> str:
        return str(self.path)


@contextmanager
def working_in(run: RunFolder) -> Iterator[World]:
    """Join the other ranks, and keep other processes out of the folder."""
    with init_distributed() as world, ExitStack() as stack:
        stack.enter_context(saying_things_once(silent=not world.is_main))
        world.on_main(lambda: stack.enter_context(run.locked()))
        yield world


@contextmanager
def saying_things_once(silent: bool = False) -> Iterator[None]:
    """Drop repeated notes and warnings, which every epoch and every rank would give."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if silent or message in said:
            return False
        said.add(message)
        return True

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def refuse_to_overwrite(run: RunFolder) -> None:
    """Check that a folder which holds no run has nothing where a run would write."""
    if in_the_way := run.foreign_entries():
        raise InputError(f"{in_the_way[0]} would be overwritten; choose another --out")


def write_assets(run: RunFolder, splits: Splits, save_assets: Callable[[Path], None]) -> None:
    """Store the run's assets, and with them the description and the digests of its data."""
    described = {
        name: dataset.describe() | {"sources": dataset.sources}
        for name, dataset in splits.named().items()
    }
    with replacing_folder(run.assets) as folder:
        save_assets(folder)
        write_json(folder / run.data.name, described)


def refuse_changed_data(run: RunFolder, splits: Splits) -> None:
    """Check that the training and validation data are what the run began with."""
    recorded = read_json(run.data)
    for name in "train", "valid":
        before = recorded[name]["sources"]
        now = splits.named()[name].sources
        if list(before.values()) != list(now.values()):
            changed = [source for source, digest in now.items() if digest not in before.values()]
            raise InputError(
                f"{(changed or list(before))[0]} is not what this run started with; restore it, "
                f"or fine-tune on the new data, in another folder, with train.init_from={run.path}"
            )


def write_final_report(run: RunFolder, world: World, valid: Dataset) -> None:
    if world.is_main:
        from seqloom.report import write_report  # Matplotlib is slow to import

        write_report([run.path], valid=valid)


def finished_run(run: RunFolder, world: World) -> Run:
    figures = world.on_main(lambda: last_figures(read_events(run)))
    return Run(run.path, figures["final"], figures.get("test"))
