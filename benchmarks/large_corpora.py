"""Time to the first update, and memory, for corpora of 1, 10 and 100 million tokens.

The text is the Penn Treebank's, repeated. Memory is the peak of what is not mapped from files.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

DATA = Path(os.environ.get("SEQLOOM_DATA", "data"))


def first_update(folder: Path, run: str) -> str:
    data = f"data.train={folder / 'text'}", f"data.valid={DATA / 'ptb/ptb.valid.txt'}"
    command = [sys.executable, "-m", "seqloom", "train", "word-lm", *data, "--out", folder / run]
    metrics, peak, begun = folder / run / "metrics.jsonl", 0, time.perf_counter()
    with psutil.Popen(
        command,
        env=os.environ | {"SEQLOOM_CACHE": str(folder / "cache")},
        stderr=subprocess.DEVNULL,
    ) as process:
        while not (metrics.exists() and metrics.stat().st_size):
            if process.poll() is not None:
                sys.exit(f"training failed: {command}")
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.02)
        process.kill()
    return f"{time.perf_counter() - begun:.1f} s, {peak / 2**20:,.0f} MiB"


if __name__ == "__main__":
    text = (DATA / "ptb/ptb.train.txt").read_bytes()
    tokens = len(text.split()) + text.count(b"\n")
    print("| Tokens | First run | Cached |\n| ---: | --- | --- |")
    for wanted in 10**6, 10**7, 10**8:
        with TemporaryDirectory() as temporary:
            copies, folder = round(wanted / tokens), Path(temporary)
            with (folder / "text").open("wb") as file:
                file.writelines([text] * copies)
            print(
                f"| {copies * tokens:,} | {first_update(folder, 'first')} "
                f"| {first_update(folder, 'again')} |",
                flush=True,
            )
