"""Kill training at 100 random moments, and check that it always ends with the same weights.

A checkpoint follows every update, so many kills fall inside a save. Each attempt is a fork of
this process, which spares it the imports.
"""

import multiprocessing
import os
import random
import sys
import time
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import seqloom
from seqloom.runs.events import read_events
from seqloom.runs.folder import RunFolder

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from corpora import TINY, tiny, write_all

KILLS = 100


def attempt(task: str, run: RunFolder, overrides: dict) -> None:
    sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    if run.holds_run:
        seqloom.resume(run.path)
    else:
        seqloom.train(task, run.path, overrides)


def main(folder: Path) -> int:
    os.environ |= {"SEQLOOM_CACHE": str(folder / "cache"), "TOKENIZERS_PARALLELISM": "false"}
    data, chance, wanted = write_all(folder), random.Random(0), {}
    fork = multiprocessing.get_context("fork")
    kills = in_saves = runs = same = 0
    for task in cycle(TINY):
        if kills >= KILLS:
            break
        overrides = tiny(task, data, {"train.steps": 30, "checkpoint.every": 1})
        if task not in wanted:
            attempt(task, alone := RunFolder(folder / task), overrides)
            sys.stderr = sys.__stderr__
            wanted[task] = (alone.model / "model.safetensors").read_bytes(), read_events(alone)
        model, events = wanted[task]
        run, span = RunFolder(folder / f"run{runs}"), 0.05 + 0.25 * 60 * events[-1]["minutes"]
        while not any(event["event"] == "end" for event in read_events(run)):
            process = fork.Process(target=attempt, args=(task, run, overrides))
            process.start()
            time.sleep(chance.uniform(0, min(span, 0.4)))
            if kills < KILLS:
                process.kill()
            process.join()
            if process.exitcode > 0:
                print(f"{task}: an attempt failed")
                return 1
            kills += process.exitcode < 0
            in_saves += any(run.path.rglob(".*.partial"))
        steps = [event["step"] for event in read_events(run) if event["event"] == "train"]
        runs += 1
        found = (run.model / "model.safetensors").read_bytes()
        same += found == model and steps == list(range(1, 31))
    print(
        f"{kills} kills, {in_saves} of them with a save unfinished; "
        f"{same} of {runs} runs ended with the same bits"
    )
    return int(same != runs)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary)))
