"""A first run that needs no data: a language model of Python's own reference text."""

import re
from pathlib import Path
from pydoc_data.topics import topics

from seqloom.api.runs import Run, train
from seqloom.data.cache import cached
from seqloom.files import PathLike


def demo_text() -> dict[str, list[str]]:
    """Paragraphs for each split. Topics share many, and a repeat in the test set would flatter."""
    blocks = (block for topic in topics.values() for block in re.split(r"\n\s*\n", topic))
    worded = (" ".join(re.findall(r"\w+|[.,:;()]", block)) for block in blocks)
    paragraphs = [text for text in dict.fromkeys(worded) if re.search("[a-z]", text)]
    held_out = {0: "valid", 1: "test"}
    splits: dict[str, list[str]] = {"train": [], "valid": [], "test": []}
    for index, paragraph in enumerate(paragraphs):
        splits[held_out.get(index // 5 % 20, "train")].append(paragraph)
    return splits


def demo(out: PathLike | None) -> Run:
    splits = demo_text()

    def write(folder: Path) -> None:
        for name, lines in splits.items():
            (folder / f"{name}.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")

    folder = cached(["demo", splits], write)
    if out is None:
        names = (Path("runs", "demo" + (f"-{n}" if n > 1 else "")) for n in range(1, 10**6))
        out = next(name for name in names if not name.exists())
    data = {f"data.{name}": folder / f"{name}.txt" for name in splits}
    small = {"model.width": 128, "model.dropout": 0.3, "vocab.size": 2000, "batch.size": 16}
    return train("word-lm", out, data | small | {"train.epochs": 10, "train.log_every": 10})
