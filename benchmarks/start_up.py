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
from common.places import HERE, multi30k
from speed import take_turns

SEQLOOM = [sys.executable, "-m", "seqloom"]


def first_update(recipe: str, settings: dict[str, object], folder: Path) -> tuple[float, float]:
    """Return the seconds until the first update is done, and the peak of the MiB that are not
    mapped from files. The cache of prepared data is kept in `folder`."""
    environment = os.environ | {"SEQLOOM_CACHE": str(folder / "cache")}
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


def help_seconds() -> float:
    begun = time.perf_counter()
    subprocess.run([*SEQLOOM, "--help"], check=True, capture_output=True)
    return time.perf_counter() - begun


def first_update_seconds(cache: str | None = None) -> float:
    with TemporaryDirectory() as empty:
        return first_update("transformer", multi30k(), Path(cache or empty))[0]


if __name__ == "__main__":
    compileall.compile_dir(HERE.parent / "src", quiet=1)  # as installing does
    with TemporaryDirectory() as kept:
        measures = {
            "`seqloom --help`": help_seconds,
            "From the command to the end of the first update": first_update_seconds,
            "The same with the data in the cache": partial(first_update_seconds, kept),
        }
        first_update_seconds(kept)  # this compiles the kernels, and fills the cache
        times = take_turns(list(measures.values()))
    print("\n| What | Seconds |\n| --- | ---: |")
    for label, seconds in zip(measures, times, strict=True):
        print(f"| {label} | {median(seconds):.2f} |")
