"""What is timed, and against whom."""

import json
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from places import KEPT, data, multi30k

import seqloom
from seqloom.export import export_model
from seqloom.tasks import find_task
from seqloom.tasks.bert.wordpiece import WordPieces
from seqloom.tasks.resolve import read_recipe, resolve
from seqloom.training.folder import RunFolder


@dataclass(frozen=True)
class Side:
    """A program under `sides/`, and what it is told beyond the job."""

    program: str
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Training:
    """A round is some whole updates, and counts their real tokens."""

    recipe: str
    corpus: str
    overrides: dict[str, Any]
    updates: int
    peers: dict[str, Side]
    ours = Side("training")

    def task(self, device: str = "cpu") -> Any:
        given = self.overrides | {"data.train": data(self.corpus), "train.device": device}
        settings = resolve(read_recipe(self.recipe), given)
        task = find_task(settings.task)(settings)
        task.learn_assets()
        if settings.task == "bert":  # the text gives too few pieces, so unused ones fill up
            tokenizer, spare = task.vocabulary.tokenizer, settings.vocab.size - len(task.vocabulary)
            tokenizer.add_tokens([f"[unused{n}]" for n in range(spare)])
            task.vocabulary = WordPieces(tokenizer, "the benchmark's vocabulary")
        return task

    def prepare(self, folder: Path, rounds: int) -> None:
        """For peers in other environments: the settings, and the run's batches as symbols."""
        task = self.task()
        (folder / "settings.json").write_text(json.dumps(task.settings.flat()))
        if not {side.program for side in self.peers.values()} & {"eole", "mxnet"}:
            return
        dataset, batches = task.splits().train, []
        for rows in islice(dataset.plan(), (rounds + 1) * self.updates):
            examples = (dataset.collate(row[None], 0) for row in rows)
            batches.append(
                [{"source": vars(e).get("source", []), "target": e.targets} for e in examples]
            )
        record = {"symbols": task.vocabulary.symbols, "batches": batches}
        (folder / "batches.json").write_text(json.dumps(record, default=lambda ids: ids.tolist()))


@dataclass(frozen=True)
class Decoding:
    """A round translates Multi30k's test 2016 with beam 5, and counts the sentences."""

    overrides: dict[str, Any]
    peers: dict[str, Side]
    ours = Side("decoding")
    updates = 1

    def prepare(self, folder: Path, rounds: int) -> None:
        """The model is trained once, for long enough that its sentences end as real ones do."""
        run = RunFolder(KEPT / "transformer")
        if not run.holds_run:
            brief = {"train.steps": 250, "model.dropout": 0, "train.report": False}
            seqloom.train("transformer", run.path, multi30k() | self.overrides | brief)
        elif not run.model.is_dir():
            seqloom.resume(run.path)
        (folder / "model").symlink_to(run.model)
        (folder / "source").symlink_to(data("multi30k/test_2016_flickr.en"))
        export_model(run.path, "ctranslate2", folder / "exported")


_BASE = {"model.width": 256, "model.ffn": 1024, "vocab.size": 8000}
_PAIRS = {
    "data.source": "en",
    "data.target": "de",
    "model.dropout": 0.1,
    "optimizer.name": "adam",
    "optimizer.lr": 0.0005,
    "train.clip_norm": 0,
}
_TRANSFORMER = _PAIRS | _BASE | {"model.attention_dropout": True, "model.positions": "paper"}
_GNMT = _PAIRS | {"model.width": 256, "vocab.size": 8000}
_STREAM = {"batch.window": 35}
_PROJECTED = {
    "model.classes": 0,
    "train.divisor": "tokens",
    "optimizer.name": "sgd",
    "optimizer.lr": 0.1,
}
_SMALL_PROJECTED = _PROJECTED | {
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
    "data.short_share": 1,
    "train.accumulate": 1,
    "optimizer.name": "adamw",
}

_EOLE = {"Eole": Side("eole")}
_STOCK = {"nn.LSTM": Side("pytorch", {"model": "lstm"})}
_AUTOGRAD = {"autograd": Side("pytorch", {"model": "hmlstm"})}
_TRANSFORMERS = {"transformers": Side("pytorch", {"model": "bert"})}
_MXNET = {
    "MXNet, unrolled": Side("mxnet", {"fused": False}),
    "MXNet, fused": Side("mxnet", {"fused": True}),
}
_CTRANSLATE2 = {
    f"CTranslate2 {kind}, {workers} x {2 // workers}": Side(
        "ctranslate2", {"kind": kind, "workers": workers}
    )
    for kind in ("float32", "int8")
    for workers in (1, 2)
}

_PTB, _FSDD, _PLAYS = "ptb/ptb.train.txt", "kaldi/fsdd/train", "shakespeare/input.txt"
JOBS: dict[str, Training | Decoding] = {
    "transformer": Training("transformer", "multi30k/train", _TRANSFORMER, 5, _EOLE),
    "gnmt": Training("gnmt", "multi30k/train", _GNMT, 6, _EOLE),
    "beam-5": Decoding(_BASE, _CTRANSLATE2),
    "lstm-8x400": Training("ptb-deep-lstm", _PTB, {}, 8, _MXNET | _STOCK),
    "lstm-2x200": Training("ptb-zaremba-small", _PTB, _STREAM, 16, _STOCK),
    "lstm-2x650": Training("ptb-zaremba-medium", _PTB, _STREAM, 5, _STOCK),
    "lstmp-2x256": Training("ami-lstmp", _FSDD, _SMALL_PROJECTED, 30, _STOCK),
    "lstmp-3x1024": Training("ami-lstmp", _FSDD, _PROJECTED, 3, _STOCK),
    "hmlstm-3x128": Training("ptb-hmlstm", _PLAYS, _SMALL_HIERARCHY, 4, _AUTOGRAD),
    "hmlstm-3x512": Training("ptb-hmlstm", _PLAYS, {}, 1, _AUTOGRAD),
    "bert-4x256": Training("bert-base", "wikitext2/valid.txt", _BERT, 2, _TRANSFORMERS),
}
