"""How training scales, on the Penn Treebank.

`ranks` uses two cores in three ways: one process of two threads, two ranks, and two stages.
`corpora` takes the time to the first update, and the memory, as the text is repeated to 1, 10 and
100 million tokens.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from common.places import SEQLOOM, data

from seqloom.runs.events import read_events
from seqloom.runs.folder import RunFolder

TORCHRUN = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
WAYS = {
    "One process, two threads": ([], ["train.threads=2"]),
    "Two ranks": (TORCHRUN, ["train.threads=1"]),
    "Two stages": (TORCHRUN, ["train.threads=1", "parallel.stages=2"]),
}
WARM_UP, STEPS = 5, 25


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


def throughput(launcher: list[str], settings: list[str], folder: Path) -> float:
    (folder / "valid").write_text("the\n")
    files = f"data.train={data('ptb/ptb.train.txt')}", f"data.valid={folder / 'valid'}"
    quick = f"train.steps={STEPS}", "train.log_every=1", "train.report=false"
    command = ["-m", "seqloom", "train", "ptb-deep-lstm", f"--out={folder / 'run'}"]
    command += [*files, *quick, *settings]
    subprocess.run([sys.executable, *launcher, *command], check=True, capture_output=True)
    events = [
        event for event in read_events(RunFolder(folder / "run")) if event["event"] == "train"
    ]
    tokens, seconds = (events[-1][key] - events[WARM_UP - 1][key] for key in ("tokens", "seconds"))
    return tokens / seconds


def print_ranks() -> None:
    print("| Way | Real tokens a second |\n| --- | ---: |")
    for name, way in WAYS.items():
        with TemporaryDirectory() as temporary:
            print(f"| {name} | {throughput(*way, Path(temporary)):,.0f} |", flush=True)


def print_corpora() -> None:
    text = data("ptb/ptb.train.txt").read_bytes()
    tokens = len(text.split()) + text.count(b"\n")
    print("| Tokens | First run | Cached |\n| ---: | --- | --- |")
    for wanted in 10**6, 10**7, 10**8:
        with TemporaryDirectory() as temporary:
            copies, folder = round(wanted / tokens), Path(temporary)
            with (folder / "text").open("wb") as file:
                file.writelines([text] * copies)
            files = {"data.train": folder / "text", "data.valid": data("ptb/ptb.valid.txt")}
            settings = files | {"model.size": "standard"}  # so that only the corpus grows
            runs = (first_update("word-lm", settings, folder) for _ in range(2))
            cells = (f"{seconds:.1f} s, {peak:,.0f} MiB" for seconds, peak in runs)
            print(f"| {copies * tokens:,} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    tables = {"ranks": print_ranks, "corpora": print_corpora}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    tables[parser.parse_args().table]()
