"""BERT's encoder in use, mostly on Banking77. The peers run in an environment of their own.

`embed` runs beside sentence-transformers. `classify` and `trainer`, which is that of transformers,
have the same minutes. All start from all-MiniLM-L6-v2. `pretraining` shows what `bert` is worth
where labels are few. `tag` finds the entities of WNUT 17, and has seqeval score them too.
"""

import argparse
import json
import os
import subprocess
import sys
from itertools import groupby, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from common.jobs import ALLOCATOR
from common.places import HERE, data, python_for
from sides.encoders import read
from speed import ratio

import seqloom

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SPLITS = {"data.train": "train", "data.valid": "dev", "data.test": "test"}
MINUTES = 5
ROUNDS = 3
PEER_BATCHES = 32, 128
PEER_RATES = 1e-4, 2e-4, 4e-4
FEW_EXAMPLES = 10
FEW_EXAMPLES_EPOCHS = 40


def side(python: str, *arguments: object, module: str = "encoders") -> Any:
    """Run a job of `sides/` in a process of its own, and return what it printed last."""
    command = [python, "-m", f"sides.{module}", *map(str, arguments)]
    environment = os.environ | ALLOCATOR  # seqloom tunes glibc's allocator itself
    done = subprocess.run(
        command, cwd=HERE, env=environment, capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(done.stderr[-4000:])
    return json.loads(done.stdout.splitlines()[-1])


def embed(folder: Path) -> None:
    """Take turns on the test texts. In each round the peer has the better of its batch sizes."""
    common = MODEL, data("banking77/test.tsv")
    peer = python_for("sentence-transformers")
    ours, theirs = [], []
    for _ in range(ROUNDS):
        ours.append(side(sys.executable, "embed_with_seqloom", *common, folder / "ours.npy"))
        theirs.append(side(peer, "embed_with_peer", *common, folder / "theirs.npy", *PEER_BATCHES))
    cosines = (np.load(folder / "ours.npy") * np.load(folder / "theirs.npy")).sum(1)
    print(f"texts a second: seqloom {median(ours):.0f}, sentence-transformers {median(theirs):.0f}")
    print(f"seqloom is {ratio(ours, theirs)} as fast, and the least cosine is {cosines.min():.7f}")


def classify(folder: Path) -> None:
    for name, start in ("seqloom", MODEL), ("seqloom, from nothing", None):
        train_classifier(folder / name, {"train.minutes": MINUTES, "train.init_from": start})


def trainer(folder: Path) -> None:
    peer = python_for("sentence-transformers")
    for lr in PEER_RATES:
        accuracies = side(peer, "train_with_peer", MODEL, data("banking77"), MINUTES, lr, folder)
        print_accuracies(f"Trainer at {lr:g}", *accuracies)


def pretraining(folder: Path) -> None:
    """Pre-train on all the training texts, and then learn from the first few of each label."""
    texts, labels = read(data("banking77/train.tsv"))
    (folder / "texts.txt").write_text("\n".join(texts), "utf-8")
    by_label = groupby(zip(texts, labels, strict=True), key=lambda row: row[1])
    few = ["\t".join(row) for _, rows in by_label for row in islice(rows, FEW_EXAMPLES)]
    (folder / "few.tsv").write_text("\n".join(["text\tlabel", *few]), "utf-8")
    given = {"data.train": folder / "texts.txt", "data.next_sentence": False, "train.minutes": 10}
    bert = seqloom.train("bert", folder / "bert", given)
    given = {"data.train": folder / "few.tsv", "train.epochs": FEW_EXAMPLES_EPOCHS}
    for name, start in ("after bert", bert.path), ("alone", None):
        train_classifier(folder / name, given | {"train.init_from": start})


def tag(folder: Path) -> None:
    given = {key: data(f"wnut17/{name}.conll") for key, name in SPLITS.items()}
    run = seqloom.train("tag", folder, given | {"train.init_from": MODEL, "train.minutes": 3})
    files = given["data.test"], run.path / "outputs/test.txt"
    theirs = side(python_for("sentence-transformers"), "score_with_seqeval", *files)
    print(f"entity F1 {run.valid['f1']:.4f} on dev, and {run.test['f1']:.10f} on test")
    print(f"seqeval has {theirs:.10f} on test")


def train_classifier(out: Path, changes: dict[str, Any]) -> None:
    given = {key: data(f"banking77/{name}.tsv") for key, name in SPLITS.items()}
    run = seqloom.train("classify", out, given | changes)
    print_accuracies(out.name, run.valid["accuracy"], run.test["accuracy"])


def print_accuracies(name: str, dev: float, test: float) -> None:
    print(f"{name}: accuracy {dev:.1%} on dev, and {test:.2%} on test", flush=True)


JOBS = {job.__name__: job for job in (embed, classify, trainer, pretraining, tag)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    job = JOBS[parser.parse_args().job]
    with TemporaryDirectory() as temporary:
        job(Path(temporary))
