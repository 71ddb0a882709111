"""What is timed, and against whom."""

import json
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from places import KEPT, data, multi30k

import seqloom
from seqloom.api.exporting import export_model
from seqloom.api.training import make_builder, read_recipe
from seqloom.data.dataset import Splits
from seqloom.runs.folder import RunFolder
from seqloom.tasks.bert.assets import BertAssets
from seqloom.tasks.bert.wordpiece import WordPieces
from seqloom.tasks.builder import Builder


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

    def build(self, device: str = "cpu") -> tuple[Builder, Any, Splits]:
        """Return the job's builder, its assets and its data."""
        given = self.overrides | {"data.train": data(self.corpus), "train.device": device}
        builder = make_builder(read_recipe(self.recipe), given)
        assets = builder.learn_assets()
        if isinstance(assets, BertAssets):  # the text gives too few pieces, so unused ones fill up
            backend = assets.tokenizer.backend
            spare = builder.settings.vocab.size - len(assets.tokenizer)
            backend.add_tokens([f"[unused{number}]" for number in range(spare)])
            assets = builder.assets_with(WordPieces(backend, "the benchmark's pieces"))
        return builder, assets, builder.read_splits(assets)

    def prepare(self, folder: Path, rounds: int) -> None:
        """Write the settings, and the run's batches as symbols, for peers in other environments."""
        if not {side.program for side in self.peers.values()} & {"eole", "mxnet"}:
            return
        builder, tokenizer, splits = self.build()
        (folder / "settings.json").write_text(json.dumps(builder.settings.flat()))
        batches = []
        for rows in islice(splits.train.plan(), (rounds + 1) * self.updates):
            examples = (splits.train.collate(row[None], 0) for row in rows)
            batches.append(
                [{"source": vars(e).get("source", []), "target": e.targets} for e in examples]
            )
        record = {"symbols": tokenizer.symbols, "batches": batches}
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
