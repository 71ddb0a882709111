"""What the findings add to the time of preparing a million pairs for the `transformer` recipe.

Each pair is two of Multi30k's, drawn at random and joined, so that nearly all are different.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from places import data, multi30k

from seqloom.api.configuring import make_builder, read_recipe
from seqloom.data.cache import using_cache
from seqloom.data.text import read_lines
from seqloom.tasks.translation.parallel_text import ParallelText

PAIRS = 1_000_000


def write_pairs(stem: Path) -> None:
    for language in "en", "de":
        lines = list(read_lines(data(f"multi30k/train.{language}")))
        drawn = np.random.default_rng(0).integers(len(lines), size=(PAIRS, 2)).tolist()
        with stem.with_suffix(f".{language}").open("w", encoding="utf-8") as file:
            file.writelines(f"{lines[first]} {lines[second]}\n" for first, second in drawn)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    begun = time.perf_counter()
    return work(), time.perf_counter() - begun


def measure(stem: Path) -> None:
    files = {"data.train": stem, "data.valid": data("multi30k/val")}
    builder = make_builder(read_recipe("transformer"), multi30k() | files)
    text = ParallelText([str(stem)], builder.settings.data, is_format_1=False)
    # Holding out and messages need this index too, but all of it is charged to the findings.
    _, indexing = timed(lambda: text.index)
    splits, preparing = timed(lambda: builder.read_splits(builder.learn_assets()))
    findings, finding = timed(lambda: builder.findings(splits))
    print("| Part | Seconds | Of the preparing |\n| --- | ---: | ---: |")
    for name, seconds in (
        ("Preparing: learning the vocabulary and the aligner, and encoding", preparing),
        ("Taking a digest of each pair, by which copies are known", indexing),
        ("Looking for the findings", finding),
    ):
        print(f"| {name} | {seconds:.1f} | {seconds / preparing:.1%} |")
    print("\nFindings:", ", ".join(x["kind"] for x in findings) or "none")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        os.environ["SEQLOOM_CACHE"] = str(Path(temporary, "cache"))
        write_pairs(stem := Path(temporary, "pairs"))
        with using_cache():
            measure(stem)
