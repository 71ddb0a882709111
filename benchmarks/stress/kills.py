"""Stop training at random moments, and check that it always ends with the same weights.

There are three accidents: SIGKILL, SIGHUP, and a disk that fills up. The disk is a small tmpfs,
which only root may mount; `unshare -rm python benchmarks/stress/kills.py` lets anyone. Each attempt
is a fork of this process, which spares it the imports.
"""

import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from itertools import cycle
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from seqloom import cli
from seqloom.runs.events import has_ended, read_events
from seqloom.runs.folder import RunFolder

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from corpora import TINY, tiny, write_all

ACCIDENTS = 100
STEPS = 30
LONGEST_WAIT = 10  # in seconds
REFUSED = 2


def kill(process: BaseProcess, run: RunFolder) -> None:
    process.kill()


def hang_up(process: BaseProcess, run: RunFolder) -> None:
    os.kill(process.pid, signal.SIGHUP)


def fill_disk(process: BaseProcess, run: RunFolder) -> None:
    """Take whatever room there is, and any that is freed, until the process has ended."""
    ballast = run.path.parent / "ballast"
    with ballast.open("wb", buffering=0) as file:
        while process.is_alive():
            with suppress(OSError):
                file.write(bytes(1 << 20))
    ballast.unlink()


# Each accident has its name, the updates between checkpoints, and the exit statuses that it may
# cause, of which a negative one is death by that signal. With a checkpoint after every update many
# accidents fall inside a save. With none, a run keeps only what the accident lets it save.
TRIALS = [
    (kill, "SIGKILL", 1, {-signal.SIGKILL}),
    (hang_up, "SIGHUP", 1000, {-signal.SIGHUP, 128 + signal.SIGHUP}),
    (fill_disk, "A full disk", 1, {REFUSED}),
]


def attempt(task: str, run: RunFolder, data: Path, checkpoint_every: int) -> None:
    if run.holds_run:
        words = ["resume", str(run.path)]
    else:
        overrides = tiny(task, data, {"train.steps": STEPS, "checkpoint.every": checkpoint_every})
        words = ["train", task, "--out", str(run.path), *(f"{k}={v}" for k, v in overrides.items())]
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        cli.main(words)


@contextmanager
def small_disk(folder: Path) -> Iterator[Path]:
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", folder], check=True)


def is_same(run: RunFolder, alone: RunFolder) -> bool:
    """Compare the final weights' bytes, and the loss of every update."""
    weights = [(x.model / "model.safetensors").read_bytes() for x in (run, alone)]
    losses = [
        [(event["step"], event["loss"]) for event in read_events(x) if event["event"] == "train"]
        for x in (run, alone)
    ]
    return weights[0] == weights[1] and losses[0] == losses[1]


def trial(
    accident: Callable[[BaseProcess, RunFolder], None],
    checkpoint_every: int,
    statuses: set[int],
    folder: Path,
) -> Counter[str]:
    """Train run after run, each to its end, until there have been enough accidents."""
    chance = random.Random(0)
    counts: Counter[str] = Counter()
    for task in cycle(TINY):
        if counts["accidents"] >= ACCIDENTS and counts["runs"] >= len(TINY):
            return counts
        alone = RunFolder(folder / task)
        run = RunFolder(folder / "disk" / f"{accident.__name__}-{counts['runs']}")
        span = min(0.05 + 0.25 * 60 * read_events(alone)[-1]["minutes"], 0.4)
        while not has_ended(run):
            process = multiprocessing.get_context("fork").Process(
                target=attempt, args=(task, run, folder, checkpoint_every)
            )
            process.start()
            time.sleep(chance.uniform(0, span))
            accident(process, run)
            process.join()
            span *= 1.05  # so that every run ends, even on a slow machine
            if process.exitcode not in {0, *statuses}:
                sys.exit(f"{task}: an attempt ended with status {process.exitcode}")
            if span > LONGEST_WAIT:
                sys.exit(f"{task}: the run does not get to its end")
            counts["accidents"] += process.exitcode != 0
            counts["in saves"] += any(run.path.rglob(".*.partial"))
        counts["runs"] += 1
        counts["resumes"] += sum(event["event"] == "resume" for event in read_events(run))
        counts["same"] += is_same(run, alone)
        shutil.rmtree(run.path)  # the disk has room for only so many
    return counts


def main(folder: Path) -> int:
    os.environ |= {"SEQLOOM_CACHE": str(folder / "cache"), "TOKENIZERS_PARALLELISM": "false"}
    torch.set_num_threads(1)  # a fork would wait for ever on its parent's threads
    write_all(folder)
    for task in TINY:
        with suppress(SystemExit):
            attempt(task, RunFolder(folder / task), folder, checkpoint_every=1)
    print("| Accident | Times | With a save unfinished | Resumes | Runs | With the same bits |")
    print(f"| --- |{' ---: |' * 5}")
    differing = 0
    with small_disk(folder / "disk"):
        for accident, name, checkpoint_every, statuses in TRIALS:
            counts = trial(accident, checkpoint_every, statuses, folder)
            figures = [counts[key] for key in ("accidents", "in saves", "resumes", "runs", "same")]
            print(f"| {name} | {' | '.join(map(str, figures))} |", flush=True)
            differing += counts["runs"] - counts["same"]
    return int(differing > 0)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary)))
