"""Every command that applies a model, with `check` and the exports, and its method in Python.

Each is timed on one item and on a large input, of data that its model has not met. A tenth of that
input shows whether time and memory grow faster than the work. A method takes turns with its peer.
"""

import argparse
import compileall
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from timeit import repeat
from typing import Any, NamedTuple

import torch
from common.arithmetic import ProductCounter, product_rate
from common.models import lines_of, trained
from common.places import HERE, data
from common.tables import print_headings, print_row
from corpora import write_lines
from speed import ratio, take_turns
from stock import applying

import seqloom
from seqloom.kernels.cpu.products import Precision
from seqloom.kernels.devices import cpu_as_gpu
from seqloom.kernels.gpu.fusion import Fused
from seqloom.parallel.lanes import Lanes

ROUNDS = 3
TRIES = 15
MEASURED = """
import atexit, re, sys
from seqloom.cli import main
peak = lambda: re.findall(r"VmHWM:.*", open("/proc/self/status").read())[0]
atexit.register(lambda: print(peak(), file=sys.stderr))
main(sys.argv[1:])
"""


class Cost(NamedTuple):
    seconds: float
    importing: float
    mebibytes: float


def cost_of(*words: object) -> Cost:
    command = [sys.executable, "-X", "importtime", "-c", MEASURED, *map(str, words)]
    begun = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    seconds = time.perf_counter() - begun
    if done.returncode:
        sys.exit(f"seqloom {' '.join(command[5:])} failed:\n{done.stderr[-2000:]}")
    # seqloom's own modules load its kernels, which counts against it.
    imports = re.findall(r"import time: +(\d+) \| +\d+ \| +(\S+)", done.stderr)
    importing = sum(int(x) for x, name in imports if not name.startswith("seqloom")) / 1e6
    return Cost(seconds, importing, int(re.findall(r"VmHWM:\s*(\d+)", done.stderr)[0]) / 1024)


class Peer(NamedTuple):
    name: str
    ways: Callable[[Path, Path], applying.Ways]


@dataclass(frozen=True)
class Verb:
    """By default its items are lines, which the command reads from a file.

    Without a peer, it is held to the same method on PyTorch's own operators.
    """

    model: str
    command: str
    items: Callable[[], Sequence[Any]]
    large: int
    peer: Peer | None = None
    unit: str = "lines"
    words: Callable[[list[Any], Path], list[Any]] | None = None
    call: Callable[[Any, list[Any], Path], Any] | None = None
    variant: str = ""
    overrides: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return f"`{self.command}`, `{self.model}`{self.variant}"

    def some(self, count: int) -> list[Any]:
        return list(islice(cycle(self.items()), count))

    def by_command(self, count: int, folder: Path) -> Cost:
        words = (self.words or _from_file)(self.some(count), folder)
        return cost_of(self.command, trained(self.model), *words)

    def method(self, folder: Path, dtype: torch.dtype = torch.float32) -> Callable[..., Any]:
        model = seqloom.load(trained(self.model), "cpu", self.overrides)
        model._model.to(dtype)
        if call := self.call:
            return lambda items: call(model, items, folder)
        return getattr(model, self.command.replace("-", "_"))

    def ways_of_peer(self, folder: Path) -> applying.Ways:
        if self.peer:
            return self.peer.ways(trained(self.model), Path(mkdtemp(dir=folder)))
        return [cpu_as_gpu()(self.method(folder))]

    def operations(self, count: int, folder: Path) -> float:
        """Count those of the products that so many items need, from a twentieth of them."""
        method, items = self.method(folder, torch.float64), self.some(count // 20)
        with Lanes(divide=False, threads=1), ProductCounter() as counter:
            method(items)
        return counter.operations * count / len(items)


def _from_file(lines: list[str], folder: Path) -> list[Any]:
    return ["--input", write_lines(folder / "input.txt", lines)]


def _to_vectors(lines: list[str], folder: Path) -> list[Any]:
    return [*_from_file(lines, folder), "--output", folder / "vectors.npy", "--overwrite"]


def _clips() -> list[tuple[Path, str]]:
    columns = (lines_of("an4/test.tsv", column) for column in range(2))
    return [(data(f"an4/{file}"), text) for file, text in zip(*columns, strict=True)]


def _table(clips: list[tuple[Path, str]], folder: Path) -> Path:
    return write_lines(folder / "clips.tsv", [f"{file}\t{text}" for file, text in clips])


def _matrices() -> list[str]:
    archive = data("kaldi/fsdd/test/feats.ark")
    return [f"{archive}:{x.rpartition(':')[2]}" for x in lines_of("kaldi/fsdd/test/feats.scp")]


def _features(places: list[str], folder: Path) -> str:
    listed = [f"u{number:06} {place}" for number, place in enumerate(places)]
    return f"scp:{write_lines(folder / 'feats.scp', listed)}"


def _masked() -> list[str]:
    return [re.sub(r"\w+", "[MASK]", line, count=1) for line in _ENGLISH()]


def _pairs() -> list[str]:
    return list(map("\t".join, zip(_ENGLISH(), _GERMAN(), strict=True)))


def _evaluating(model: str, large: int, peer: Peer | None = None) -> Verb:
    def written(lines: list[str], folder: Path) -> Path:
        return write_lines(folder / "text.txt", lines)

    return Verb(
        *(model, "evaluate", _NEWS, large, peer),
        words=lambda *given: ["--data", written(*given)],
        call=lambda model, *given: model.evaluate(written(*given)),
    )


def _generating(model: str, large: int, peer: Peer | None = None) -> Verb:
    return Verb(
        *(model, "generate", lambda: [None], large, peer, "tokens"),
        words=lambda items, _: ["--prompt", "the", "--length", len(items)],
        call=lambda model, items, _: model.generate("the", length=len(items)),
    )


def _transcribing(peer: Peer | None, beam: int | None = None) -> Verb:
    options = ["--beam", beam] if beam else []
    return Verb(
        *("ctc", "transcribe", _clips, 130, peer, "recordings"),
        words=lambda clips, _: [*(file for file, _ in clips), *options],
        call=lambda model, clips, _: model.transcribe([file for file, _ in clips]),
        overrides={"decode.beam": beam} if beam else None,
        variant=f", beam {beam}" if beam else "",
    )


def _filling(name: str, entry: Callable[[int, str], str]) -> Verb:
    """Translate a file with an entry for each line. The peer is handed the lines alone."""

    def files(lines: list[str], folder: Path) -> tuple[Path, Path]:
        source = write_lines(folder / name, [entry(*x) for x in enumerate(lines)])
        return source, Path(mkdtemp(dir=folder), name)

    def words(*given: Any) -> list[Any]:
        source, output = files(*given)
        return ["--input", source, "--output", output]

    return Verb(
        *("transformer", "translate", _ENGLISH, 1000, _TRANSLATING, "entries", words),
        call=lambda model, *given: model.translate_file(*files(*given)),
        variant=f", `{Path(name).suffix}`",
    )


def _encoding(verb: str, **changes: Any) -> Verb:
    peer = Peer(_ONNX, partial(applying.encoding, verb))
    return Verb(verb, verb, partial(lines_of, "banking77/test.tsv"), 1500, peer, **changes)


_ENGLISH = partial(lines_of, "multi30k/test_2016_flickr.en")
_GERMAN = partial(lines_of, "multi30k/test_2016_flickr.de")
_NEWS = partial(lines_of, "ptb/ptb.test.txt")

_ONNX, _CT2 = "ONNX Runtime", "CTranslate2"
_TRANSLATING = Peer(_CT2, applying.translating)
_WORDS = Peer(_ONNX, applying.scoring_words)

VERBS = [
    Verb("transformer", "translate", _ENGLISH, 1000, _TRANSLATING),
    _filling("de.po", lambda n, x: f'msgctxt "{n}"\nmsgid {json.dumps(x)}\nmsgstr ""\n'),
    _filling("page.md", lambda _, line: f"{line}\n"),
    Verb("gnmt", "translate", _ENGLISH, 1000),
    Verb("transformer", "score", _pairs, 4000, Peer(_CT2, applying.scoring_pairs), "pairs"),
    Verb("word-lm", "score", _NEWS, 3000, _WORDS),
    Verb("char-lm", "score", _NEWS, 1000),
    Verb("text-lm", "score", _NEWS, 2000, Peer(_CT2, applying.scoring_text)),
    _evaluating("word-lm", 3000, _WORDS),
    _evaluating("char-lm", 1000),
    _evaluating("text-lm", 1500, Peer(_CT2, partial(applying.scoring_text, is_one_text=True))),
    _generating("word-lm", 3000, Peer(_ONNX, applying.generating_words)),
    _generating("char-lm", 2000),
    _generating("text-lm", 2000, Peer(_CT2, applying.generating_text)),
    Verb("char-lm", "segment", _NEWS, 1000),
    Verb(
        *("acoustic", "forward", _matrices, 3000, Peer(_ONNX, applying.scoring_frames)),
        unit="utterances",
        words=lambda *given: ["--features", _features(*given), "--output", f"ark:{os.devnull}"],
        call=lambda model, *given: list(model.log_likelihoods(_features(*given))),
    ),
    _transcribing(None),
    _transcribing(Peer(_ONNX, applying.transcribing), beam=1),
    Verb(
        *("ctc", "align", _clips, 130, None, "recordings"),
        words=lambda *given: ["--data", _table(*given)],
        call=lambda model, *given: model.align(_table(*given)),
    ),
    Verb("bert", "fill-mask", _masked, 6000, Peer("transformers", applying.filling_masks)),
    _encoding("classify"),
    _encoding("tag"),
    _encoding("embed", words=_to_vectors),
]
EXPORTS = [
    ("transformer", "ctranslate2"),
    ("word-lm", "onnx"),
    ("text-lm", "transformers"),
    ("acoustic", "onnx"),
    ("ctc", "onnx"),
    ("classify", "transformers"),
    ("classify", "onnx"),
]


def _rate(way: Callable[[list[Any]], Any], items: list[Any]) -> float:
    """Items a second. Of a single one, this is the median of several calls."""
    time.sleep(0.1)  # threads of the side before may still be spinning
    torch.set_num_threads(applying.THREADS)  # CTranslate2 sets OpenMP's for the whole process
    calls = repeat(partial(way, items), number=1, repeat=TRIES if len(items) == 1 else 1)
    return len(items) / median(calls)


def time_method(verb: Verb, folder: Path, limit: float) -> None:
    ours = verb.method(folder)
    one, tenth, many = (verb.some(count) for count in (1, verb.large // 10, verb.large))
    ways = verb.ways_of_peer(folder)
    for way in ours, *ways:
        way(tenth)  # to warm up
    rates, ratios = [], []
    for items, trial in (one, one), (many, tenth):
        best = max(ways, key=partial(_rate, items=trial))
        own, theirs = take_turns([partial(_rate, way, items) for way in (ours, best)], ROUNDS)
        rates.append(median(own))
        ratios.append(ratio(own, theirs))
    print_row(
        verb.name,
        f"{1000 / rates[0]:.1f}",
        f"{rates[1]:,.0f} {verb.unit}",
        f"{rates[1] * verb.operations(verb.large, folder) / verb.large / limit:.0%}",
        f"{10 * _rate(ours, tenth) / rates[1]:.1f}",
        verb.peer.name if verb.peer else "PyTorch's operators",
        *ratios,
    )


def time_command(verb: Verb, folder: Path) -> None:
    first = min(verb.by_command(1, folder) for _ in range(2))
    tenth, last = (verb.by_command(count, folder) for count in (verb.large // 10, verb.large))
    print_row(
        verb.name,
        f"{first.seconds:.2f}",
        f"{first.seconds - first.importing:.2f}",
        f"{last.seconds:.1f} for {verb.large:,}",
        f"{first.mebibytes:.0f}, {tenth.mebibytes:.0f}, {last.mebibytes:.0f}",
    )


def time_others(folder: Path) -> None:
    def print_cost(name: str, cost: Cost) -> None:
        beyond = cost.seconds - cost.importing
        print_row(name, f"{cost.seconds:.2f}", f"{beyond:.2f}", f"{cost.mebibytes:.0f}")

    print_headings("Command", "Seconds", "Beyond imports", "Peak MiB")
    print_cost("`--help`", cost_of("--help"))
    os.environ["SEQLOOM_CACHE"] = mkdtemp(dir=folder)  # training the models has filled the other
    corpus = f"data.train={data('multi30k/train')}", "data.source=en", "data.target=de"
    for name in "`check transformer` on Multi30k", "The same with the data in the cache":
        print_cost(name, cost_of("check", "transformer", *corpus))
    for model, runtime in EXPORTS:
        cost = cost_of("export", trained(model), "--to", runtime, "--out", folder / "exported")
        shutil.rmtree(folder / "exported")
        print_cost(f"`export --to {runtime}`, `{model}`", cost)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="NAME", help="a command or a model")
    only = set(parser.parse_args().only)
    verbs = [verb for verb in VERBS if not only or only & {verb.command, verb.model}]
    compileall.compile_dir(HERE.parent / "src", quiet=1)  # as installing does
    logging.getLogger("seqloom").setLevel(logging.ERROR)
    Fused.has_compiler = False
    limit = product_rate(Precision.FLOAT32)
    print(f"The limit is {limit / 1e9:,.0f} GFLOP/s, in float32.")
    with TemporaryDirectory() as temporary:
        os.environ["SEQLOOM_CACHE"] = str(Path(temporary, "cache"))
        print_headings(
            *("Method, model", "One item, ms", "A second, of many", "Of the limit"),
            *("Time of ten times the input", "Against", "Ratio for one", "For many"),
        )
        for verb in verbs:
            time_method(verb, Path(temporary), limit)
        print_headings(
            *("Command, model", "One item, s", "Beyond imports", "Many, s"),
            "Peak MiB of one, a tenth, and many",
        )
        for verb in verbs:
            time_command(verb, Path(temporary))
        if not only or only & {"check", "export"}:
            time_others(Path(temporary))
