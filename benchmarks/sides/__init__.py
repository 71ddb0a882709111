"""A program for each side of a comparison: `python -m sides.NAME BRIEF`.

Peers run in environments of their own, so this file imports nothing beyond Python's library.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def brief() -> Any:
    """The job's name, its folder, the updates in a round, and the side's own options."""
    return SimpleNamespace(**json.loads(sys.argv[1]))


def prepared(name: str) -> Any:
    return json.loads(Path(brief().folder, f"{name}.json").read_text())


def take_turns(step: Callable[[], int], wait: Callable[[], None] = lambda: None) -> None:
    """Do a round for each line of standard input, and answer with what its steps counted.

    `wait` returns when work that runs in the background is done.
    """
    for _ in sys.stdin:
        count = sum(step() for _ in range(brief().updates))
        wait()
        print(count, flush=True)
