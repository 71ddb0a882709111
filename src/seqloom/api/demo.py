"""A first run that needs no data: a language model of Python's own reference text."""

import re
from itertools import chain, count
from pathlib import Path
from pydoc_data.topics import topics

from seqloom.api.runs import Run
from seqloom.api.training import train
from seqloom.data.cache import cached, using_cache
from seqloom.files import PathLike


def demo_text() -> dict[str, list[str]]:
    """Deal the paragraphs to the splits, each once, as a repeat in the test set would flatter."""
    blocks = (block for topic in topics.values() for block in re.split(r"\n\s*\n", topic))
    worded = (" ".join(re.findall(r"\w+|[.,:;()]", block)) for block in blocks)
    paragraphs = [text for text in dict.fromkeys(worded) if re.search("[a-z]", text)]
    held_out = {0: "valid", 1: "test"}
    splits: dict[str, list[str]] = {"train": [], "valid": [], "test": []}
    for index, paragraph in enumerate(paragraphs):
        splits[held_out.get(index // 5 % 20, "train")].append(paragraph)
    return splits


@using_cache()
def demo(out: PathLike | None) -> Run:
    """Train into `out`, or into the first of runs/demo, runs/demo-2 and so on that is free."""
    splits = demo_text()

    def write(folder: Path) -> None:
        for name, lines in splits.items():
            (folder / f"{name}.txt").write_bytes(("\n".join(lines) + "\n").encode())

    folder = cached(["demo", splits], write)
    if out is None:
        names = chain(["demo"], (f"demo-{number}" for number in count(2)))
        out = next(Path("runs", name) for name in names if not Path("runs", name).exists())
    data = {f"data.{name}": folder / f"{name}.txt" for name in splits}
    small = {"model.width": 128, "model.dropout": 0.3, "vocab.size": 2000, "batch.size": 16}
    return train("word-lm", out, data | small | {"train.epochs": 10, "train.log_every": 10})
