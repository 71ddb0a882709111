"""What is timed, and against whom."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Self

from commits import RELEASE, checkout, importing_from, recipe_of
from places import KEPT, data, multi30k

from seqloom import load
from seqloom.api.configuring import make_builder, read_recipe
from seqloom.api.exporting import export_model
from seqloom.data.dataset import Splits
from seqloom.nn.products import Precision, fastest_precision
from seqloom.parallel.machine import usable_threads
from seqloom.runs.folder import RunFolder
from seqloom.tasks.bert.assets import BertAssets
from seqloom.tasks.bert.wordpiece import WordPieces
from seqloom.tasks.builder import Builder

ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}
"""What seqloom does to glibc's allocator, as any program can be given it."""


@dataclass(frozen=True)
class Side:
    """A program under `sides/`, and what it is told beyond the job."""

    program: str
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)

    def plus(self, options: dict[str, Any], **environment: str) -> Self:
        return type(self)(self.program, self.options | options, self.environment | environment)


@dataclass(frozen=True)
class Peer:
    name: str
    ways: dict[str, Side]
    """The ways in which its users could run it, by the levers that are on. The first has none."""


def _with_allocator(side: Side) -> dict[str, Side]:
    return {"none": side, "allocator": side.plus({}, **ALLOCATOR)}


def _on_pytorch(name: str, side: Side) -> list[Peer]:
    """PyTorch has two ways to bfloat16, which are tried where the CPU has it."""
    ways = _with_allocator(side)
    if fastest_precision() == Precision.BFLOAT16:
        for way in "autocast", "oneDNN":
            ways[f"allocator, {way}"] = ways["allocator"].plus({"bfloat16": way})
    return [Peer(name, ways)]


@dataclass(frozen=True)
class Training:
    """A round is some whole updates, and counts their real tokens."""

    recipe: str
    corpus: str
    overrides: dict[str, Any]
    updates: int
    peers: list[Peer]
    ours = Side("training")

    @property
    def released(self) -> Side:
        return Side("release", {"training": [self.recipe, self.corpus, self.overrides]})

    def build(self) -> tuple[Builder, Any, Splits]:
        """Return the job's builder, its assets and its data."""
        given = self.overrides | {"data.train": data(self.corpus), "train.device": "cpu"}
        given["train.precision"] = "auto"
        builder = make_builder(read_recipe(recipe_of(RELEASE, self.recipe)), given)
        assets = builder.learn_assets()
        if isinstance(assets, BertAssets):  # the text gives too few pieces, so unused ones fill up
            backend = assets.tokenizer.backend
            spare = builder.settings.vocab.size - len(assets.tokenizer)
            backend.add_tokens([f"[unused{number}]" for number in range(spare)])
            assets = builder.assets_with(WordPieces(backend, "the benchmark's pieces"))
        return builder, assets, builder.read_splits(assets)

    def prepare(self, folder: Path, rounds: int) -> None:
        """Write the settings, and the run's batches as symbols, for peers in other environments."""
        if not {peer.ways["none"].program for peer in self.peers} & {"eole", "mxnet"}:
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
    precision: str
    peers: list[Peer]
    updates = 1
    released = Side("release", {"training": None})

    @property
    def ours(self) -> Side:
        return Side("decoding", {"precision": self.precision})

    def prepare(self, folder: Path, rounds: int) -> None:
        """The model is trained once, for long enough that its sentences end as real ones do.

        The release trains it, so that both can open it.
        """
        run = RunFolder(KEPT / "released-transformer")
        if not run.model.is_dir():
            brief = {"train.steps": 250, "model.dropout": 0, "train.report": False}
            given = [f"{k}={v}" for k, v in (multi30k() | self.overrides | brief).items()]
            command = ["train", "transformer", f"--out={run.path}", *given]
            command = ["resume", run.path] if run.holds_run else command
            environment = os.environ | importing_from(checkout(RELEASE))
            subprocess.run([sys.executable, "-m", "seqloom", *command], env=environment, check=True)
        (folder / "model").symlink_to(run.model)
        (folder / "source").symlink_to(data("multi30k/test_2016_flickr.en"))
        export_model(run.path, "ctranslate2", folder / "exported")
        # This fills Numba's cache, since compiling would count towards the peak of memory.
        load(run.model, "cpu", {"decode.precision": self.precision}).translate(["A dog runs."])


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

_RELEASED_TRANSFORMER = {
    "data.source": "en",
    "data.target": "de",
    "vocab.size": 4000,
    "model.layers": 3,
    "model.width": 128,
    "model.ffn": 512,
    "batch.tokens": 2048,
}
_RELEASED_WORDS = {"model.layers": 1, "model.width": 256, "model.embedding": 160, "batch.size": 64}

_EOLE = _on_pytorch("Eole", Side("eole"))
_STOCK = _on_pytorch("nn.LSTM", Side("pytorch", {"model": "lstm"}))
_AUTOGRAD = _on_pytorch("autograd", Side("pytorch", {"model": "hmlstm"}))
_TRANSFORMERS = _on_pytorch("transformers", Side("pytorch", {"model": "bert"}))
_MXNET = [
    Peer(f"MXNet, {name}", _with_allocator(Side("mxnet", {"fused": name == "fused"})))
    for name in ("unrolled", "fused")
]


def _ctranslate2(precision: str) -> list[Peer]:
    """It runs as one worker with all the threads, or a worker for each. On AMD, MKL is a choice."""
    plain = Side("ctranslate2", {"kind": precision, "workers": 1}, {"CT2_PACKED_GEMM": "1"})
    parallel = plain.plus({"workers": usable_threads()})
    ways = {"none": plain, "workers": parallel, "workers, MKL": parallel.plus({}, CT2_USE_MKL="1")}
    for levers in "workers", "workers, MKL":
        ways[f"{levers}, allocator"] = ways[levers].plus({}, **ALLOCATOR)
    return [Peer(f"CTranslate2 {precision}", ways)]


_PTB, _FSDD, _PLAYS = "ptb/ptb.train.txt", "kaldi/fsdd/train", "shakespeare/input.txt"
JOBS: dict[str, Training | Decoding] = {
    "transformer-recipe": Training("transformer", "multi30k/train", _RELEASED_TRANSFORMER, 12, []),
    "word-lm-recipe": Training("word-lm", _PTB, _RELEASED_WORDS, 12, []),
    "transformer": Training("transformer", "multi30k/train", _TRANSFORMER, 5, _EOLE),
    "gnmt": Training("gnmt", "multi30k/train", _GNMT, 6, _EOLE),
    "beam-5": Decoding(_BASE, "float32", _ctranslate2("float32")),
    "beam-5-int8": Decoding(_BASE, "int8", _ctranslate2("int8")),
    "lstm-8x400": Training("ptb-deep-lstm", _PTB, {}, 8, _MXNET + _STOCK),
    "lstm-2x200": Training("ptb-zaremba-small", _PTB, _STREAM, 16, _STOCK),
    "lstm-2x650": Training("ptb-zaremba-medium", _PTB, _STREAM, 5, _STOCK),
    "lstmp-2x256": Training("ami-lstmp", _FSDD, _SMALL_PROJECTED, 20, _STOCK),
    "lstmp-3x1024": Training("ami-lstmp", _FSDD, _PROJECTED, 3, _STOCK),
    "hmlstm-3x128": Training("ptb-hmlstm", _PLAYS, _SMALL_HIERARCHY, 4, _AUTOGRAD),
    "hmlstm-3x512": Training("ptb-hmlstm", _PLAYS, {}, 1, _AUTOGRAD),
    "bert-4x256": Training("bert-base", "wikitext2/valid.txt", _BERT, 2, _TRANSFORMERS),
}
