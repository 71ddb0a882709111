"""seqloom's side of every row of `make bench`, in the working tree and in another commit.

The two take turns, and each goes first in half of the rounds. A ratio above 1 means that the
working tree is the faster.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from commits import WORKING_TREE, checkout, importing_from
from contender import Contender
from jobs import JOBS
from places import DATA, multi30k
from speed import CROWDED, ROUNDS, one_core_taken, ratio
from start_up import first_update, help_seconds

from seqloom.parallel.machine import usable_threads

STARTS = 2  # one start cannot have all the rounds, as a small corpus has too few batches
_PREPARE = "import sys, pathlib, jobs; jobs.JOBS[sys.argv[1]].prepare(pathlib.Path(sys.argv[2]), 0)"


def take_turns(sides: list[Callable[[], float]], figures: list[list[float]]) -> None:
    """Add some rounds to each side's figures."""
    for _ in range(ROUNDS):
        for side in (0, 1) if len(figures[0]) % 2 else (1, 0):
            figures[side].append(sides[side]())


def print_rates(name: str, base: Path, crowded: bool) -> None:
    """The base prepares the job, so that both decode with a model that both can open."""
    job = JOBS[name]
    before, after = [], []
    with TemporaryDirectory() as folder:
        environment = os.environ | importing_from(base) | {"SEQLOOM_DATA": str(DATA)}
        command = [sys.executable, "-c", _PREPARE, name, folder]
        subprocess.run(command, cwd=base / "benchmarks", env=environment, check=True)
        brief = {"job": name, "folder": folder, "updates": job.updates}
        brief |= {"threads": usable_threads(), "device": "cpu"}
        for _ in range(STARTS):
            with (
                Contender(job.ours, brief, tree=base) as old,
                Contender(job.ours, brief) as new,
                one_core_taken() if crowded else nullcontext(),
            ):
                take_turns([old.round, new.round], [before, after])
                memory = f"{old.peak_mebibytes():,.0f} / {new.peak_mebibytes():,.0f}"
    label = f"`{name}`, one core taken" if crowded else f"`{name}`"
    rates = f"{median(before):,.0f} | {median(after):,.0f}"
    print(f"| {label} | {rates} | {ratio(after, before)} | {memory} |", flush=True)


def print_seconds(label: str, base: Path, measure: Callable[[Path], float]) -> None:
    for tree in base, WORKING_TREE:
        measure(tree)  # this fills the caches
    before, after = [], []
    for _ in range(STARTS):
        take_turns([lambda: measure(base), lambda: measure(WORKING_TREE)], [before, after])
    seconds = f"{median(before):.2f} s | {median(after):.2f} s"
    print(f"| {label} | {seconds} | {ratio(before, after)} | |", flush=True)


def first_update_seconds(tree: Path, cache: str | None = None) -> float:
    with TemporaryDirectory() as empty:
        return first_update("transformer", multi30k(), Path(cache or empty), tree)[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="a commit")
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="of speed.py, or start-up")
    given = parser.parse_args()
    chosen = given.jobs or [*JOBS, "start-up"]
    if unknown := set(chosen) - {*JOBS, "start-up"}:
        parser.error(f"no such job: {', '.join(unknown)}")
    base_tree = checkout(given.base)
    print(f"| Job | {given.base} | Working tree | Ratio | Peak MiB |\n| --- |{' ---: |' * 4}")
    for job_name in filter(JOBS.__contains__, chosen):
        print_rates(job_name, base_tree, crowded=False)
        if job_name in CROWDED:
            print_rates(job_name, base_tree, crowded=True)
    if "start-up" in chosen:
        print_seconds("`--help`", base_tree, help_seconds)
        print_seconds("First update", base_tree, first_update_seconds)
        with TemporaryDirectory() as kept:
            print_seconds("The same, cached", base_tree, lambda x: first_update_seconds(x, kept))
