"""The training jobs that are timed, and the peers that each is timed against."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import peers

from seqloom.tasks import find_task
from seqloom.tasks.resolve import read_recipe, resolve
from seqloom.training.engines import running
from seqloom.training.folder import RunFolder
from seqloom.training.loop import Trainer
from seqloom.training.world import World

DATA = Path(os.environ.get("SEQLOOM_DATA", "data"))


@dataclass(frozen=True)
class Job:
    recipe: str
    data: str
    overrides: dict[str, Any]
    updates: int
    """In one round."""
    peer: str


_STREAM = {"batch.window": 35}
_PROJECTED = {
    "model.classes": 0,
    "train.divisor": "tokens",
    "optimizer.name": "sgd",
    "optimizer.lr": 0.1,
}
_SMALL_PROJECTED = {
    "model.layers": 2,
    "model.width": 256,
    "model.projection": 128,
    "batch.size": 16,
    "batch.buckets": 10,
}
_SMALL_HIERARCHY = {"model.width": 128, "model.readout": 128, "batch.size": 32}
_BERT = {
    "model.layers": 4,
    "model.width": 256,
    "model.heads": 4,
    "model.ffn": 1024,
    "batch.size": 32,
    "batch.buckets": 1,
}
_BERT |= {"data.short_share": 1, "train.accumulate": 1, "optimizer.name": "adamw"}
JOBS = {
    "lstm-8x400": Job("ptb-deep-lstm", "ptb/ptb.train.txt", {}, 8, "nn.LSTM"),
    "lstm-2x200": Job("ptb-zaremba-small", "ptb/ptb.train.txt", _STREAM, 16, "nn.LSTM"),
    "lstm-2x650": Job("ptb-zaremba-medium", "ptb/ptb.train.txt", _STREAM, 4, "nn.LSTM"),
    "lstmp-2x256": Job(
        "ami-lstmp", "kaldi/fsdd/train", _PROJECTED | _SMALL_PROJECTED, 30, "nn.LSTM"
    ),
    "lstmp-3x1024": Job("ami-lstmp", "kaldi/fsdd/train", _PROJECTED, 3, "nn.LSTM"),
    "hmlstm-3x128": Job("ptb-hmlstm", "shakespeare/input.txt", _SMALL_HIERARCHY, 4, "autograd"),
    "hmlstm-3x512": Job("ptb-hmlstm", "shakespeare/input.txt", {}, 1, "autograd"),
    "bert-4x256": Job("bert-base", "wikitext2/valid.txt", _BERT, 2, "transformers"),
}


def contender(job: Job, side: str, device: str, stack: ExitStack) -> Callable[[], int]:
    """A function that makes one whole update and returns its real tokens. All sides see the
    same batches, in the same order."""
    overrides = job.overrides | {"data.train": DATA / job.data, "train.device": device}
    settings = resolve(read_recipe(job.recipe), overrides)
    task = find_task(settings.task)(settings)
    task.learn_assets()
    if settings.task == "bert":
        peers.fill_vocabulary(task, 30_522)
    splits = task.splits()
    if side != "seqloom":
        update = peers.PEERS[job.peer](task, device)

        def batches() -> Iterator[Any]:
            for rows in splits.train.plan():
                yield splits.train.collate(rows, 0), rows

        remaining = batches()
        return lambda: update(*next(remaining))

    engine = stack.enter_context(running(task.build().model, settings, World()))
    trainer = Trainer(task, splits, engine, settings, RunFolder(gettempdir()))

    def ours() -> int:
        before = trainer.state.position.tokens
        trainer.update()
        return trainer.state.position.tokens - before

    return ours
