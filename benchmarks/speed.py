"""Training speed beside the peers: `python benchmarks/speed.py [JOB ...]`.

Each side has a process of its own, and they take turns for three rounds, so that a change in the
machine's speed falls on all alike. seqloom tunes glibc's allocator, so the peer also runs that way.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
import warnings
from contextlib import ExitStack
from statistics import median

import torch
from jobs import JOBS, contender

ROUNDS = 3
SIDES = {
    "seqloom": {},
    "peer": {},
    "tuned": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)},
}


def serve(name: str, side: str, device: str) -> None:
    """Warm up, then time a round for each line of standard input."""
    warnings.simplefilter("ignore")
    with ExitStack() as stack:
        update, updates = contender(JOBS[name], side, device, stack), 1
        while True:
            begun, tokens = time.perf_counter(), sum(update() for _ in range(updates))
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            if device != "cpu":
                torch.cuda.synchronize()
                peak = torch.cuda.max_memory_allocated()
            print(json.dumps([tokens / (time.perf_counter() - begun), peak / 2**20]), flush=True)
            if not sys.stdin.readline():
                return
            updates = JOBS[name].updates


def compare(name: str, device: str) -> str:
    rates, peaks, processes = {side: [] for side in SIDES}, {}, {}
    with ExitStack() as stack:
        for side, variables in SIDES.items():
            command = [sys.executable, __file__, name, "--side", side, "--device", device]
            pipes = {
                "stdin": subprocess.PIPE,
                "stdout": subprocess.PIPE,
                "text": True,
                "bufsize": 1,
            }
            processes[side] = stack.enter_context(
                subprocess.Popen(command, env=os.environ | variables, **pipes)
            )
        for process in processes.values():
            process.stdout.readline()
        for _ in range(ROUNDS):
            for side, process in processes.items():
                process.stdin.write("\n")
                rate, peaks[side] = json.loads(process.stdout.readline())
                rates[side].append(rate)

    def against(side: str) -> str:
        ratios = [ours / theirs for ours, theirs in zip(rates["seqloom"], rates[side], strict=True)]
        return (
            f"{median(rates[side]):,.0f} | {median(ratios):.2f} "
            f"({min(ratios):.2f}-{max(ratios):.2f})"
        )

    memory = f"{peaks['seqloom']:,.0f} / {peaks['peer']:,.0f}"
    speed = f"{median(rates['seqloom']):,.0f}"
    return " | ".join(
        ["", name, JOBS[name].peer, speed, against("peer"), against("tuned"), memory, ""]
    ).strip()


def table(names: list[str], device: str) -> None:
    print("| Job | Peer | seqloom | Peer | Ratio | Tuned peer | Ratio | Peak MiB, seqloom / peer |")
    print("| --- | --- |" + " ---: |" * 6)
    for name in names:
        print(compare(name, device), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        serve(options.jobs[0], options.side, options.device)
    else:
        table(options.jobs or list(JOBS), options.device)
