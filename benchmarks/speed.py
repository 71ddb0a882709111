"""Speed beside the peers, which take turns with seqloom so that noise falls on all alike."""

import argparse
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from arithmetic import operations_per_token, product_rates
from commits import RELEASE
from contender import Contender
from jobs import JOBS, Peer, Training
from llvmlite.binding import get_host_cpu_name
from places import MissingData

from seqloom.nn.products import fastest_precision, instruction_set
from seqloom.parallel.machine import usable_threads

ROUNDS = 5
CROWDED = ("transformer", "lstm-8x400")
OURS = ("seqloom", "")
HEADINGS = {
    "Job": "---",
    "seqloom": "---:",
    "Of the limit": "---:",
    "Against": "---",
    "Its best levers": "---",
    "Peer": "---:",
    "Ratio": "---:",
    "With no levers": "---:",
    "Peak MiB, seqloom / peer": "---:",
}

Limits = dict[str, dict[str, float]]
"""The best product rate so far, by precision and library."""


@contextmanager
def prepared(name: str, rounds: int) -> Iterator[dict[str, Any]]:
    """What every side of the job is told."""
    with TemporaryDirectory() as folder:
        JOBS[name].prepare(Path(folder), rounds)
        known = {"job": name, "folder": folder, "updates": JOBS[name].updates}
        yield known | {"threads": usable_threads(), "device": "cpu"}


def take_turns(sides: list[Callable[[], float]], rounds: int = ROUNDS) -> list[list[float]]:
    """Return each side's figures. Every other round goes in the opposite order."""
    figures: list[list[float]] = [[] for _ in sides]
    for number in range(rounds):
        for side, own in list(zip(sides, figures, strict=True))[:: -1 if number % 2 else 1]:
            own.append(side())
    return figures


def compare(name: str, limits: Limits, release_only: bool) -> Iterator[list[str]]:
    """A row for each peer, run in its best way. The product rates of the time join `limits`."""
    job = JOBS[name]
    peers = [Peer(RELEASE, {"none": job.released}), *([] if release_only else job.peers)]
    sides = {OURS: job.ours}
    sides |= {(peer.name, levers): side for peer in peers for levers, side in peer.ways.items()}
    with prepared(name, ROUNDS) as brief, ExitStack() as stack:
        running = [stack.enter_context(Contender(side, brief)) for side in sides.values()]
        rates = dict(zip(sides, take_turns([side.round for side in running]), strict=True))
        peaks = dict(zip(sides, (f"{side.peak_mebibytes():,.0f}" for side in running), strict=True))
    is_int8 = not isinstance(job, Training) and job.precision == "int8"
    for precision, by_library in product_rates(is_int8).items():
        for library, rate in by_library.items():
            limits[precision][library] = max(rate, limits[precision].get(library, 0))

    speed, share = median(rates[OURS]), ""
    if isinstance(job, Training):
        builder, assets, splits = job.build()
        work = operations_per_token(builder.build(assets).task(), splits.train, min(job.updates, 5))
        precision = fastest_precision().name.lower()
        share = f"{speed * work / max(limits[precision].values()):.0%}"
    own = [f"`{name}`", f"{speed:,.0f}", share]
    for peer in peers:
        levers = max(peer.ways, key=lambda levers: median(rates[peer.name, levers]))
        best = rates[peer.name, levers]
        as_it_comes = ratio(rates[OURS], rates[peer.name, "none"]) if len(peer.ways) > 1 else ""
        theirs = [peer.name, levers if as_it_comes else "", f"{median(best):,.0f}"]
        memory = f"{peaks[OURS]} / {peaks[peer.name, levers]}"
        yield [*own, *theirs, ratio(rates[OURS], best), as_it_comes, memory]
        own = ["", "", ""]


def crowded(name: str) -> str:
    """Time seqloom beside a program that never yields its core, and the release too."""

    def beside_it(side: Contender) -> float:
        with one_core_taken():
            return side.round()

    with (
        prepared(name, 2 * ROUNDS) as brief,
        Contender(JOBS[name].ours, brief) as ours,
        Contender(JOBS[name].released, brief) as released,
    ):
        sides = [ours.round, partial(beside_it, ours), partial(beside_it, released)]
        alone, beside, before = take_turns(sides)
    return (
        f"With one core taken, `{name}` keeps {ratio(beside, alone)} of its speed, "
        f"which is {ratio(beside, before)} of {RELEASE}'s then."
    )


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


def hardware(device: str = "cpu") -> str:
    if device != "cpu":
        return torch.cuda.get_device_name()
    name = torch.cpu.get_capabilities()["cpu_name"]
    return f"{name} ({get_host_cpu_name()}, {instruction_set()}), {usable_threads()} threads"


def print_table(names: list[str], release_only: bool = False) -> None:
    print(f"PyTorch {torch.__version__} on {hardware()}\n")
    print("|", " | ".join(HEADINGS), "|\n|", " | ".join(HEADINGS.values()), "|")
    limits: Limits = defaultdict(dict)
    for name in names:
        try:
            for row in compare(name, limits, release_only):
                print("|", " | ".join(row), "|", flush=True)
        except MissingData as error:
            print(f"skipped {name}: {error}", file=sys.stderr)
    if not limits:
        sys.exit("no job has its data")
    print("\nThe best product rates, in billions of operations a second:")
    for precision, by_library in limits.items():
        print(f"{precision}:", ", ".join(f"{n} {x / 1e9:,.0f}" for n, x in by_library.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"among {', '.join(JOBS)}")
    parser.add_argument("--release-only", action="store_true", help="leave out the other toolkits")
    given = parser.parse_args()
    chosen = given.jobs or list(JOBS)
    if unknown := set(chosen) - set(JOBS):
        parser.error(f"no such job: {', '.join(unknown)}")
    print_table(chosen, given.release_only)
    for job in CROWDED:
        if job in chosen:
            print(crowded(job), flush=True)
