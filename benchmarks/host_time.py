"""Time what the host does in an update on a GPU's paths, beside stock PyTorch. It needs no GPU.

The models are as deep as in `gpu.py`, and the recurrences as long. Their widths and batches are so
small that the arithmetic takes next to no time. What remains is Python, autograd and
dispatching.
"""

import os
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from gpu import PEERS, print_headings, print_row, race
from setups import Setup, full_size, write_full_size
from speed import hardware, ratio

_ATTENTION = {"model.width": 16, "model.heads": 2, "model.ffn": 16, "vocab.size": 400}
NARROW = {
    "char-lm": {"model.width": 8, "model.readout": 8, "model.embedding": 8, "batch.size": 2},
    "acoustic": {"model.width": 16, "model.projection": 8, "batch.size": 2},
    "gnmt": {"model.width": 8, "vocab.size": 400, "batch.tokens": 100},
    "transformer": _ATTENTION | {"batch.tokens": 60},
    "text-lm": _ATTENTION | {"model.context": 16, "batch.tokens": 32},
    "ctc": {"model.width": 8, "batch.tokens": 1000},
    "bert": _ATTENTION | {"data.max_length": 16, "batch.tokens": 64},
    "classify": _ATTENTION | {"batch.size": 2},
    "tag": _ATTENTION | {"batch.size": 2},
}


def main(folder: Path) -> None:
    os.environ["SEQLOOM_CACHE"] = str(folder / "cache")
    data = write_full_size(folder)
    print(hardware("cpu"))
    print_headings("Task", "Peer", "Tokens a second", "The peer's", "Ratio")
    for task, changes in NARROW.items():
        setup = Setup.of(task, full_size(task, data) | changes)
        ours, theirs = race(setup, "cpu", "float32", updates=20, rounds=5)
        speeds = (f"{median(side):,.0f}" for side in (ours, theirs))
        print_row(f"`{task}`", PEERS[task][0], *speeds, ratio(ours, theirs))


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(temporary))
