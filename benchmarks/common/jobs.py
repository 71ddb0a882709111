"""What is timed, and against whom."""

import json
import shutil
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Self

import seqloom
from common.models import lines_of, long_texts, trained
from common.places import KEPT, data
from common.setups import Setup
from seqloom.api.loading import export_model
from seqloom.kernels.cpu.products import Precision, fastest_precision
from seqloom.parallel.machine import usable_threads
from seqloom.runs.folder import RunFolder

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


def _on_pytorch(name: str, side: Side, compiles: bool = False) -> Peer:
    """PyTorch has two ways to bfloat16, which are tried where the CPU has it."""
    ways, likely_best = _with_allocator(side), "allocator"
    if fastest_precision() == Precision.BFLOAT16:
        for way in "autocast", "oneDNN":
            ways[f"allocator, {way}"] = ways["allocator"].plus({"bfloat16": way})
        likely_best = "allocator, autocast"
    if compiles:
        ways[f"{likely_best}, compile"] = ways[likely_best].plus({"compiles": True})
    return Peer(name, ways)


def _stock(name: str, model: str, overrides: dict[str, Any] | None = None) -> Peer:
    """A model of `stock/`. The overrides leave out of its batches what would only slow it."""
    side = Side("pytorch", {"model": model, "overrides": overrides or {}})
    return _on_pytorch(name, side, compiles=model == "gpt")


def _ctranslate2(precision: str) -> Peer:
    """It runs as one worker with all the threads, or a worker for each. On AMD, MKL is a choice."""
    plain = Side("ctranslate2", {"kind": precision, "workers": 1}, {"CT2_PACKED_GEMM": "1"})
    parallel = plain.plus({"workers": usable_threads()})
    ways = {"none": plain, "workers": parallel, "workers, MKL": parallel.plus({}, CT2_USE_MKL="1")}
    for levers in "workers", "workers, MKL":
        ways[f"{levers}, allocator"] = ways[levers].plus({}, **ALLOCATOR)
    return Peer(f"CTranslate2 {precision}", ways)


@dataclass(frozen=True)
class Training:
    """A round is some whole updates, and counts their real tokens."""

    recipe: str
    corpus: str
    updates: int
    peers: list[Peer]
    overrides: dict[str, Any] = field(default_factory=dict)
    ours = Side("training")

    def setup(self, changes: dict[str, Any] | None = None) -> Setup:
        given = {"data.train": data(self.corpus)} | self.overrides | (changes or {})
        return Setup.read(self.recipe, given)

    def prepare(self, folder: Path, rounds: int) -> None:
        """Write the settings, and the run's batches as symbols, for peers in other environments."""
        if not {peer.ways["none"].program for peer in self.peers} & {"eole", "mxnet"}:
            return
        setup = self.setup()
        (folder / "settings.json").write_text(json.dumps(setup.builder.settings.flat()))
        batches, train = [], setup.splits.train
        for rows in islice(train.plan(), (rounds + 1) * self.updates):
            examples = (train.collate(row[None], 0) for row in rows)
            batches.append(
                [{"source": vars(e).get("source", []), "target": e.targets} for e in examples]
            )
        record = {"symbols": setup.assets.symbols, "batches": batches}
        (folder / "batches.json").write_text(json.dumps(record, default=lambda ids: ids.tolist()))


@dataclass(frozen=True)
class Decoding:
    """A round translates Multi30k's test 2016 with beam 5, and counts the sentences."""

    precision: str
    updates = 1

    @property
    def ours(self) -> Side:
        return Side("decoding", {"precision": self.precision})

    @property
    def peers(self) -> list[Peer]:
        return [_ctranslate2(self.precision)]

    def prepare(self, folder: Path, rounds: int) -> None:
        run = RunFolder(trained("transformer"))
        (folder / "model").symlink_to(run.model)
        (folder / "source").symlink_to(data("multi30k/test_2016_flickr.en"))
        export_model(run.path, "ctranslate2", folder / "exported")
        # This fills Numba's cache, since compiling would count towards the peak of memory.
        model = seqloom.load(run.model, "cpu", {"decode.precision": self.precision})
        model.translate(["A dog runs."])


@dataclass(frozen=True)
class Encoding:
    """A round has MiniLM answer some texts, which it counts. They come at once, or one by one."""

    verb: str
    texts: str
    precision: str
    updates = 1

    @property
    def ours(self) -> Side:
        return Side("encoding", {"verb": self.verb, "precision": self.precision})

    @property
    def peers(self) -> list[Peer]:
        """Its session has all the threads, or is run by a worker on each."""
        options = {"graph": "traced", "workers": 1, "positions": 2048}
        plain = Side("onnx_runtime", self.ours.options | options)
        ways = {"none": plain}
        if self.texts == "one":
            ways["one thread"] = plain.plus({"threads": 1})
        for positions in (128, 512) if self.texts != "one" else ():
            options = {"workers": usable_threads(), "positions": positions}
            ways[f"workers, {positions:,} positions"] = plain.plus(options)
        ways |= {f"{name}, fused": way.plus({"graph": "fused"}) for name, way in ways.items()}
        return [Peer(f"ONNX Runtime {self.precision}", ways)]

    def prepare(self, folder: Path, rounds: int) -> None:
        run, exported = trained(self.verb), KEPT / "onnx" / self.verb
        if not (exported / "fused-int8.onnx").is_file():
            from stock.onnx_graphs import write_graphs  # the other sides import this file too

            shutil.rmtree(exported, ignore_errors=True)
            write_graphs(run, self.verb, exported)
        (folder / "model").symlink_to(RunFolder(run).model)
        (folder / "exported").symlink_to(exported)
        short = lines_of("banking77/test.tsv")
        calls = {"short": [short[::2]], "long": [long_texts(80)], "one": [[x] for x in short[::10]]}
        (folder / "calls.json").write_text(json.dumps(calls[self.texts]))


_PTB, _PLAYS, _PAIRS = "ptb/ptb.train.txt", "shakespeare/input.txt", "multi30k/train"
_FRAMES = "kaldi/fsdd/train"
_GERMAN = {"data.source": "en", "data.target": "de"}
_FROM_WHISPER = {"train.init_from": "openai/whisper-tiny"}
_SORTED = {"batch.mixed": False}
_UNGUIDED = _SORTED | {"train.guided_alignment": 0}
# It pads each recording to a whole window, so a few make a large batch, and all updates are alike.
# Ours are not: a round must be long enough to have its share of joined recordings.
_FEW_CLIPS = {"augment.joined": 0, "augment.windows": 0, "batch.size": 4}
_WHISPER = _on_pytorch(
    "transformers", Side("pytorch", {"model": "whisper", "overrides": _FEW_CLIPS, "updates": 1})
)
_LSTM = _stock("nn.LSTM", "lstm")
_BERT = _stock("transformers", "bert", _SORTED)

RECIPES: dict[str, Training] = {
    "word-lm": Training("word-lm", _PTB, 10, []),  # PyTorch has no sampled softmax
    "word-lm-whole-softmax": Training("word-lm", _PTB, 4, [_LSTM], {"train.sampled_words": 0}),
    "char-lm": Training("char-lm", _PLAYS, 16, [_stock("nn.LSTM", "characters")]),
    "text-lm": Training("text-lm", _PLAYS, 3, [_stock("A plain GPT", "gpt")]),
    "transformer": Training(
        "transformer", _PAIRS, 4, [_stock("nn.Transformer", "transformer", _UNGUIDED)], _GERMAN
    ),
    "gnmt": Training("gnmt", _PAIRS, 5, [_stock("nn.LSTM", "gnmt", _UNGUIDED)], _GERMAN),
    "acoustic": Training("acoustic", _FRAMES, 10, [_LSTM]),
    "ctc": Training("ctc", "an4/train.tsv", 6, [_stock("nn.Conv1d", "ctc")]),
    "whisper": Training("whisper", "dutch/train.tsv", 12, [_WHISPER], _FROM_WHISPER),
    "bert": Training("bert", "wikitext2/valid.txt", 5, [_BERT]),
    "classify": Training("classify", "banking77/train.tsv", 30, [_BERT]),
    "tag": Training("tag", "wolof/train.conllu.gz", 15, [_BERT]),
    "embed": Training("embed", "stsb/train.csv", 10, [_BERT]),
}
"""Each task's own recipe, at its standard size."""

DECODING = {"beam-5": Decoding("float32"), "beam-5-int8": Decoding("int8")}
_TEXTS = "short", "long", "one"
ENCODING = {f"embed-{texts}": Encoding("embed", texts, "float32") for texts in _TEXTS} | {
    f"{verb}-{texts}-int8": Encoding(verb, texts, "int8")
    for verb in ("embed", "classify", "tag")
    for texts in _TEXTS
}

_AS_EOLE = _GERMAN | _UNGUIDED
_AS_EOLE |= {"data.protect": "none", "vocab.size": 8000, "vocab.bytes": False, "model.width": 256}
_AS_EOLE |= {"optimizer.name": "adam", "optimizer.lr": 0.0005, "train.clip_norm": 0}
_TRANSFORMER = _AS_EOLE | {"model.ffn": 1024, "train.subword_dropout": 0}
_TRANSFORMER |= {"model.attention_dropout": True, "model.positions": "paper"}
_GNMT = _AS_EOLE | {"model.shortcut": False}
_PROJECTED = {"model.classes": 0, "train.divisor": "tokens"}
_PROJECTED |= {"optimizer.name": "sgd", "optimizer.lr": 0.1}
_EOLE = _on_pytorch("Eole", Side("eole"))
_MXNET = [
    Peer(f"MXNet, {name}", _with_allocator(Side("mxnet", {"fused": name == "fused"})))
    for name in ("unrolled", "fused")
]

LARGER: dict[str, Training] = {
    "transformer-256": Training("transformer", _PAIRS, 5, [_EOLE], _TRANSFORMER),
    "gnmt-256": Training("gnmt", _PAIRS, 6, [_EOLE], _GNMT),
    "lstm-8x400": Training("ptb-deep-lstm", _PTB, 8, [*_MXNET, _LSTM]),
    "lstm-2x200": Training("ptb-zaremba-small", _PTB, 16, [_LSTM], {"batch.window": 35}),
    "lstm-2x650": Training("ptb-zaremba-medium", _PTB, 5, [_LSTM]),
    "lstmp-3x1024": Training("ami-lstmp", _FRAMES, 3, [_LSTM], _PROJECTED),
    "hmlstm-3x512": Training("ptb-hmlstm", _PLAYS, 1, [_stock("autograd", "hmlstm")]),
}
"""Published set-ups, and shapes that Eole has too. These run only when they are named."""

JOBS: dict[str, Training | Decoding | Encoding] = RECIPES | DECODING | ENCODING | LARGER
