"""Two cores used three ways: one process of two threads, two ranks, and two stages."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from places import data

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


if __name__ == "__main__":
    print("| Way | Real tokens a second |\n| --- | ---: |")
    for name, way in WAYS.items():
        with TemporaryDirectory() as temporary:
            print(f"| {name} | {throughput(*way, Path(temporary)):,.0f} |", flush=True)
