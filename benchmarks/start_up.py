"""How long seqloom takes to start: for `--help`, and until the first update of a run."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
from commits import WORKING_TREE, importing_from
from places import multi30k

SEQLOOM = [sys.executable, "-m", "seqloom"]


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


def help_seconds(tree: Path = WORKING_TREE) -> float:
    environment = os.environ | importing_from(tree)
    begun = time.perf_counter()
    subprocess.run([*SEQLOOM, "--help"], env=environment, check=True, capture_output=True)
    return time.perf_counter() - begun


if __name__ == "__main__":
    print(f"`seqloom --help` takes {median(help_seconds() for _ in range(5)):.2f} s.")
    with TemporaryDirectory() as kept:
        first, *later = (first_update("transformer", multi30k(), Path(kept))[0] for _ in range(4))
    print(f"The first update on Multi30k ends after {first:.1f} s; cached, {median(later):.1f} s.")
