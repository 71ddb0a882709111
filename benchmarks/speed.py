"""Speed beside the peers, which take turns with seqloom so that noise falls on all alike."""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch
from common.arithmetic import operations_per_token, product_rate
from common.jobs import DECODING, ENCODING, JOBS, RECIPES, Side, Training
from common.places import DATA, HERE, MissingData, python_for
from common.tables import print_row
from llvmlite.binding import get_host_cpu_name

from seqloom.kernels.cpu.products import fastest_precision, instruction_set
from seqloom.parallel.machine import usable_threads

ROUNDS = 5
CROWDED = "transformer"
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


class Contender:
    """Runs a side's program, a round at a time."""

    def __init__(self, side: Side, brief: dict[str, Any]) -> None:
        told = json.dumps(brief | side.options)
        program = "-m", f"sides.{side.program}"
        self._command = [python_for(side.program), "-W", "ignore", *program, told]
        own = {"SEQLOOM_DATA": str(DATA), "OMP_NUM_THREADS": str(brief["threads"])}
        self._environment = os.environ | own | side.environment

    def __enter__(self) -> Self:
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._process = subprocess.Popen(self._command, cwd=HERE, env=self._environment, **pipes)
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def round(self) -> float:
        """Tokens or sentences a second."""
        time.sleep(0.3)  # threads of the side before may still be spinning
        begun = time.perf_counter()
        self._process.stdin.write(b"\n")
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"this stopped: {' '.join(self._command)}")
        return int(answer.split()[0]) / (time.perf_counter() - begun)

    def peak_mebibytes(self) -> float:
        """Read the peak of the process. `getrusage` would count the parent's too."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) / 1024


@contextmanager
def prepared(name: str, rounds: int) -> Iterator[dict[str, Any]]:
    """What every side of the job is told."""
    with TemporaryDirectory() as folder:
        JOBS[name].prepare(Path(folder), rounds)
        known = {"job": name, "folder": folder, "updates": JOBS[name].updates}
        yield known | {"threads": usable_threads()}


def take_turns(sides: list[Callable[[], float]], rounds: int = ROUNDS) -> list[list[float]]:
    """Return each side's figures. Every other round goes in the opposite order."""
    figures: list[list[float]] = [[] for _ in sides]
    for number in range(rounds):
        for side, own in list(zip(sides, figures, strict=True))[:: -1 if number % 2 else 1]:
            own.append(side())
    return figures


def compare(name: str, rounds: int, limit: float) -> Iterator[list[str]]:
    """A row for each peer, run in its best way. The limit is in operations a second."""
    job = JOBS[name]
    sides = {OURS: job.ours}
    sides |= {(peer.name, levers): side for peer in job.peers for levers, side in peer.ways.items()}
    with prepared(name, rounds) as brief, ExitStack() as stack:
        running = [stack.enter_context(Contender(side, brief)) for side in sides.values()]
        turns = [side.round for side in running]
        take_turns(turns, 1)  # to warm up
        rates = dict(zip(sides, take_turns(turns, rounds), strict=True))
        peaks = dict(zip(sides, (f"{side.peak_mebibytes():,.0f}" for side in running), strict=True))

    speed, share = median(rates[OURS]), ""
    if isinstance(job, Training):
        setup = job.setup()
        task = setup.builder.build(setup.assets).task()
        operations = operations_per_token(task, setup.splits.train, max(job.updates, 5))
        share = f"{speed * operations / limit:.0%}"
    own = [f"`{name}`", f"{speed:,.0f}", share]
    if not job.peers:
        yield [*own, "", "", "", "", "", peaks[OURS]]
    for peer in job.peers:
        levers = max(peer.ways, key=lambda levers: median(rates[peer.name, levers]))
        best, plain = rates[peer.name, levers], rates[peer.name, "none"]
        ratios = ratio(rates[OURS], best), ratio(rates[OURS], plain)
        memory = f"{peaks[OURS]} / {peaks[peer.name, levers]}"
        yield [*own, peer.name, levers, f"{median(best):,.0f}", *ratios, memory]
        own = ["", "", ""]


def crowded(name: str, rounds: int) -> str:
    """Time seqloom alone, and beside a program that never yields its core."""
    with prepared(name, 2 * rounds) as brief, Contender(JOBS[name].ours, brief) as ours:

        def beside_it() -> float:
            with one_core_taken():
                return ours.round()

        ours.round()
        alone, beside = take_turns([ours.round, beside_it], rounds)
    return f"With one core taken, `{name}` keeps {ratio(beside, alone)} of its speed."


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


def print_table(names: list[str], rounds: int) -> None:
    precision = fastest_precision()
    limit = product_rate(precision)
    print(f"Measured with PyTorch {torch.__version__} on {hardware()}.")
    print(f"The limit is {limit / 1e9:,.0f} GFLOP/s, in {precision.name.lower()}.\n")
    print_row(*HEADINGS)
    print_row(*HEADINGS.values())
    timed = []
    for name in names:
        try:
            for row in compare(name, rounds, limit):
                print_row(*row)
            timed.append(name)
        except MissingData as error:
            print(f"skipped {name}: {error}", file=sys.stderr)
    if not timed:
        sys.exit("no job has its data")
    if CROWDED in timed:
        print(f"\n{crowded(CROWDED, rounds)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"among {', '.join(JOBS)}")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="the turns that each side has")
    given = parser.parse_args()
    if unknown := set(given.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(unknown)}")
    print_table(given.jobs or [*RECIPES, *DECODING, *ENCODING], given.rounds)
