"""How long seqloom takes to start: for `--help`, and until the first update of a run."""

import compileall
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
from commits import RELEASE, WORKING_TREE, checkout, importing_from, recipe_of
from places import multi30k
from speed import ratio, take_turns

SEQLOOM = [sys.executable, "-m", "seqloom"]
ROUNDS = 10


def first_update(
    recipe: str, settings: dict[str, object], folder: Path, tree: Path = WORKING_TREE
) -> tuple[float, float]:
    """Return the seconds until the first update is done, and the peak of the MiB that are not
    mapped from files. The cache of prepared data is kept in `folder`."""
    environment = os.environ | importing_from(tree) | {"SEQLOOM_CACHE": str(folder / "cache")}
    peak = 0
    with TemporaryDirectory() as run:
        given = (f"{key}={value}" for key, value in settings.items())
        command = [*SEQLOOM, "train", recipe, *given, "--out", run]
        metrics = Path(run, "metrics.jsonl")
        begun = time.perf_counter()
        with psutil.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
            while not (metrics.exists() and metrics.stat().st_size):
                if process.poll() is not None:
                    raise RuntimeError(f"this failed: {' '.join(command)}")
                memory = process.memory_info()
                peak = max(peak, memory.rss - memory.shared)
                time.sleep(0.02)
            seconds = time.perf_counter() - begun
            process.kill()
    return seconds, peak / 2**20


def help_seconds(tree: Path) -> float:
    environment = os.environ | importing_from(tree)
    begun = time.perf_counter()
    subprocess.run([*SEQLOOM, "--help"], env=environment, check=True, capture_output=True)
    return time.perf_counter() - begun


def first_update_seconds(cache: str | None, tree: Path, recipe: str | None = None) -> float:
    """By default the recipe is the released one, so that both trees have the same work."""
    recipe = recipe or str(recipe_of(RELEASE, "transformer"))
    with TemporaryDirectory() as empty:
        return first_update(recipe, multi30k(), Path(cache or empty), tree)[0]


if __name__ == "__main__":
    print(f"| What | seqloom | {RELEASE} | Its time over ours |\n| --- |{' ---: |' * 3}")
    trees = WORKING_TREE, checkout(RELEASE)
    for tree in trees:
        compileall.compile_dir(tree / "src", quiet=1)  # as installing does
    with TemporaryDirectory() as kept:
        measures = {
            "`seqloom --help`": help_seconds,
            "From the command to the end of the first update": partial(first_update_seconds, None),
            "The same with the data in the cache": partial(first_update_seconds, kept),
        }
        for label, measure in measures.items():
            sides = [partial(measure, tree) for tree in trees]
            take_turns(sides, 1)  # this compiles the kernels, and fills the cache
            ours, theirs = take_turns(sides, ROUNDS)
            seconds = f"{median(ours):.2f} s | {median(theirs):.2f} s"
            print(f"| {label} | {seconds} | {ratio(theirs, ours)} |", flush=True)
        sides = [
            partial(first_update_seconds, x, WORKING_TREE, "transformer") for x in (None, kept)
        ]
        first, again = map(median, take_turns(sides))
        print(
            f"\nToday's recipe takes {first:.2f} s, and {again:.2f} s with the data in the cache."
        )
