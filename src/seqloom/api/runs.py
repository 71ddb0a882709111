"""What starting and finishing a run involve, whether it is of a recipe or of the user's model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqloom.data.cache import using_cache
from seqloom.data.dataset import Dataset, Splits
from seqloom.data.findings import Finding, warn_of
from seqloom.errors import saying_things_once
from seqloom.parallel.world import World, init_distributed
from seqloom.runs.data import compare_data, write_assets, write_findings
from seqloom.runs.events import last_figures, read_events
from seqloom.runs.folder import RunFolder
from seqloom.runs.outcome import Baseline, outcome_of
from seqloom.stored import StoredRun, claim_outputs


@dataclass(frozen=True)
class Run:
    """A finished run. It can be used as its folder's path."""

    path: Path
    valid: dict[str, Any]
    """The final model's metrics on the validation data."""
    test: dict[str, Any] | None
    findings: list[Finding]
    """Warnings about the run, each with a `kind` and a `message`."""
    summary: str = ""
    """How the run went, and what is most likely to help, with a sentence on each line."""
    start: dict[str, Any] | None = None
    """The metrics of `train.init_from` on the validation data, if it could do the task."""

    def __fspath__(self) -> str:
        return str(self.path)


@contextmanager
def working_in(run: RunFolder) -> Iterator[World]:
    """Join the other ranks, and keep other processes out of the folder and off the cached data."""
    with init_distributed() as world, using_cache(), ExitStack() as stack:
        stack.enter_context(saying_things_once(silent=not world.is_main))
        world.on_main(lambda: stack.enter_context(run.locked()))
        yield world


def begin_run(
    run: RunFolder, splits: Splits, findings: list[Finding], save_assets: Callable[[Path], None]
) -> None:
    """Write what a new run keeps of its data, in place of any run that is there."""
    if run.holds_run:
        claim_outputs(run)
        run.remove_run()
    run.start.unlink(missing_ok=True)  # also that of a run which died as it started
    write_assets(run, splits, save_assets)
    write_findings(run, findings)
    warn_of(findings)


def has_same_data(run: StoredRun, splits: Splits) -> bool:
    """Refuse other files than the run began with, and tell whether they give the same examples."""
    remedy = f"fine-tune on the new data, in another folder, with train.init_from={run.folder.path}"
    recorded = run.described_data()
    is_same_training = compare_data(recorded["train"], splits.train, remedy)
    return compare_data(recorded["valid"], splits.valid, remedy) and is_same_training


def write_final_report(run: RunFolder, world: World, valid: Dataset) -> None:
    if world.is_main:
        from seqloom.report import write_report  # Matplotlib is slow to import

        write_report([run.path], valid=valid)


def finished_run(run: RunFolder, world: World, baselines: Sequence[Baseline] = ()) -> Run:
    """Describe the run. With its task's baselines it is judged too, and those findings are kept."""

    def describe() -> tuple[Any, ...]:
        figures = last_figures(read_events(run))
        outcome = outcome_of(run, baselines)
        if baselines:
            write_findings(run, outcome.findings)
        summary = "\n".join(outcome.sentences)
        return (
            figures["final"],
            figures.get("test"),
            outcome.findings,
            summary,
            figures.get("start"),
        )

    return Run(run.path, *world.on_main(describe))
