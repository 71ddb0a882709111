"""The models that are applied in benchmarks. Each is trained once, briefly, and kept."""

from pathlib import Path
from typing import Any

import seqloom
from common.places import KEPT, data
from seqloom.runs.folder import RunFolder

MINILM = "sentence-transformers/all-MiniLM-L6-v2"

_GERMAN = {"data.source": "en", "data.target": "de"}
_STANDARD = {"model.size": "standard"}
_TUNED = {"train.init_from": MINILM, "data.max_length": 256}
_RUNS: dict[str, tuple[str, str, int, dict[str, Any]]] = {
    # The translators train for long enough that their sentences end as real ones do.
    "transformer": ("transformer", "multi30k/train", 400, _GERMAN | _STANDARD),
    "gnmt": ("gnmt", "multi30k/train", 300, _GERMAN),
    "word-lm": ("word-lm", "ptb/ptb.train.txt", 50, _STANDARD),
    "char-lm": ("char-lm", "shakespeare/input.txt", 20, {"model.cell": "hmlstm"}),
    "text-lm": ("text-lm", "shakespeare/input.txt", 20, _STANDARD),
    "acoustic": ("acoustic", "kaldi/fsdd/train", 20, {}),
    "ctc": ("ctc", "an4/train.tsv", 800, _STANDARD),
    "bert": ("bert", "wikitext2/valid.txt", 20, _STANDARD),
    "classify": ("classify", "banking77/train.tsv", 300, _TUNED),
    "tag": ("tag", "wnut17/train.conll", 150, _TUNED),
    "embed": ("embed", "stsb/train.csv", 1, _TUNED),
}


def trained(name: str) -> Path:
    """Return the folder of its run."""
    recipe, corpus, steps, overrides = _RUNS[name]
    run = RunFolder(KEPT / "runs" / name)
    if not run.holds_run:
        given = {"data.train": data(corpus), "train.steps": steps, "train.report": False}
        seqloom.train(recipe, run.path, given | overrides)
    elif not run.model.is_dir():
        seqloom.resume(run.path)
    return run.path


def lines_of(name: str, column: int = 0) -> list[str]:
    """Read a text file, or a column of a table below its header."""
    lines = data(name).read_text("utf-8").splitlines()
    return [x.split("\t")[column] for x in lines[1:]] if name.endswith(".tsv") else lines


def long_texts(count: int, words: int = 170) -> list[str]:
    text = data("wikitext2/test.txt").read_text("utf-8").replace("<unk>", "").split()
    return [" ".join(text[first : first + words]) for first in range(0, count * words, words)]
