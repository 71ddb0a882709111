"""Speed beside the peers, which take turns with seqloom so that noise falls on all alike."""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from arithmetic import operations_per_token, product_rate
from contender import Contender
from jobs import JOBS, Training
from places import REQUIREMENTS, MissingData

from seqloom.parallel.machine import usable_threads

ROUNDS = 3
CROWDED = ("transformer", "lstm-8x400")
HEADINGS = (
    *("Job", "Against", "seqloom", "Of the product rate", "Peer", "Ratio"),
    *("Tuned peer", "Ratio", "Peak MiB, seqloom / peer"),
)


@contextmanager
def prepared(name: str, rounds: int, device: str) -> Iterator[dict[str, Any]]:
    """What every side of the job is told."""
    with TemporaryDirectory() as folder:
        JOBS[name].prepare(Path(folder), rounds)
        known = {"job": name, "folder": folder, "updates": JOBS[name].updates}
        yield known | {"threads": usable_threads(), "device": device}


def compare(name: str, device: str, products: list[float]) -> Iterator[list[str]]:
    """A row for each peer. The product rates that are measured on the way join `products`."""
    job, on_cpu = JOBS[name], device == "cpu"
    peers = {n: s for n, s in job.peers.items() if on_cpu or s.program not in REQUIREMENTS}
    with prepared(name, ROUNDS, device) as brief, ExitStack() as stack:
        ours = stack.enter_context(Contender(job.ours, brief))
        allocators = (False, True) if on_cpu else (False,)
        theirs = {
            peer: [stack.enter_context(Contender(side, brief, tuned)) for tuned in allocators]
            for peer, side in peers.items()
        }
        rates = {side: [] for sides in ([ours], *theirs.values()) for side in sides}
        for _ in range(ROUNDS):
            products.append(product_rate(device))
            for side in rates:
                rates[side].append(side.round())
        peaks = {side: f"{side.peak_mebibytes():,.0f}" for side in rates}

    speed, share = median(rates[ours]), ""
    if isinstance(job, Training):
        builder, assets, splits = job.build()
        work = operations_per_token(builder.build(assets).task(), splits.train, min(job.updates, 5))
        share = f"{speed * work / median(products[-ROUNDS:]):.0%}"
    if not theirs:
        yield [f"`{name}`", "", f"{speed:,.0f}", share, "", "", "", "", peaks[ours]]
    for peer, sides in theirs.items():
        cells = []
        for side in sides:
            cells += [f"{median(rates[side]):,.0f}", ratio(rates[ours], rates[side])]
        memory = f"{peaks[ours]} / {peaks[sides[0]]}"
        yield [f"`{name}`", peer, f"{speed:,.0f}", share, *[*cells, "", ""][:4], memory]


def crowded(name: str) -> str:
    """seqloom's speed beside a program that never yields its core, over its speed alone."""
    alone, beside = [], []
    with (
        prepared(name, 2 * ROUNDS, "cpu") as brief,
        Contender(JOBS[name].ours, brief) as ours,
    ):
        for _ in range(ROUNDS):
            alone.append(ours.round())
            with one_core_taken():
                beside.append(ours.round())
    return ratio(beside, alone)


@contextmanager
def one_core_taken() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
        try:
            yield
        finally:
            hog.kill()


def ratio(ours: list[float], theirs: list[float]) -> str:
    each = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{median(each):.2f} ({min(each):.2f}-{max(each):.2f})"


def print_table(names: list[str], device: str) -> None:
    print(f"PyTorch {torch.__version__} on {device}, {usable_threads()} threads\n")
    print("|", " | ".join(HEADINGS), "|\n| --- | --- |" + " ---: |" * (len(HEADINGS) - 2))
    products: list[float] = []
    for name in names:
        try:
            for row in compare(name, device, products):
                print("|", " | ".join(row), "|", flush=True)
        except MissingData as error:
            print(f"skipped {name}: {error}", file=sys.stderr)
    if not products:
        sys.exit("no job has its data")
    low, middle, high = (f"{f(products) / 1e9:,.0f}" for f in (min, median, max))
    print(f"\nThe product rate was {middle} GFLOP/s ({low}-{high}).\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"among {', '.join(JOBS)}")
    chosen = parser.parse_args().jobs or list(JOBS)
    if unknown := set(chosen) - set(JOBS):
        parser.error(f"no such job: {', '.join(unknown)}")
    print_table(chosen, "cpu")
    for job in CROWDED:
        if job in chosen:
            print(f"With one core taken, `{job}` keeps {crowded(job)} of its speed.", flush=True)
