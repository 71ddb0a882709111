"""Every command that applies a model, with `check` and the exports, beside its method in Python.

Each is timed on one item and on a large input, of data that its model has not met. A tenth of that
input shows whether time and memory grow faster than the work.
"""

import argparse
import compileall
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
from tempfile import TemporaryDirectory
from timeit import repeat
from typing import Any, NamedTuple

from common.models import lines_of, trained
from common.places import HERE, data

import seqloom

TRIES = 3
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


def write_lines(path: Path, lines: Sequence[str]) -> Path:
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


@dataclass(frozen=True)
class Verb:
    """By default its items are lines, which the command reads from a file."""

    model: str
    command: str
    items: Callable[[], Sequence[Any]]
    large: int
    unit: str = "lines"
    words: Callable[[list[Any], Path], list[Any]] | None = None
    call: Callable[[Any, list[Any], Path], Any] | None = None

    def some(self, count: int) -> list[Any]:
        return list(islice(cycle(self.items()), count))

    def by_command(self, count: int, folder: Path) -> Cost:
        words = (self.words or _from_file)(self.some(count), folder)
        return cost_of(self.command, trained(self.model), *words)

    def in_python(self, model: Any, count: int, folder: Path) -> float:
        items = self.some(count)
        if self.call:
            call = partial(self.call, model, items, folder)
        else:
            call = partial(getattr(model, self.command.replace("-", "_")), items)
        return min(repeat(call, number=1, repeat=TRIES * 2 if count == 1 else 1))


def _from_file(lines: list[str], folder: Path) -> list[Any]:
    return ["--input", write_lines(folder / "input.txt", lines)]


def _to_vectors(lines: list[str], folder: Path) -> list[Any]:
    return [*_from_file(lines, folder), "--output", folder / "vectors.npy", "--overwrite"]


def _clips() -> list[tuple[Path, str]]:
    columns = (lines_of("an4/test.tsv", column) for column in range(2))
    return [(data(f"an4/{file}"), text) for file, text in zip(*columns, strict=True)]


def _table(clips: list[tuple[Path, str]], folder: Path) -> Path:
    return write_lines(folder / "clips.tsv", [f"{file}\t{text}" for file, text in clips])


def _features(rows: list[str], folder: Path) -> str:
    """Each gets a key of its own."""
    archive = data("kaldi/fsdd/test/feats.ark")
    listed = (f"u{number:06} {archive}:{x.rpartition(':')[2]}" for number, x in enumerate(rows))
    return f"scp:{write_lines(folder / 'feats.scp', list(listed))}"


def _masked() -> list[str]:
    return [re.sub(r"\w+", "[MASK]", line, count=1) for line in _ENGLISH()]


def _pairs() -> list[str]:
    return list(map("\t".join, zip(_ENGLISH(), _GERMAN(), strict=True)))


def _scoring(model: str, large: int) -> Verb:
    return Verb(model, "score", _NEWS, large)


def _evaluating(model: str, large: int) -> Verb:
    def written(lines: list[str], folder: Path) -> Path:
        return write_lines(folder / "text.txt", lines)

    return Verb(
        model,
        "evaluate",
        _NEWS,
        large,
        words=lambda *given: ["--data", written(*given)],
        call=lambda model, *given: model.evaluate(written(*given)),
    )


def _generating(model: str, large: int) -> Verb:
    return Verb(
        model,
        "generate",
        lambda: [None],
        large,
        "tokens",
        lambda items, _: ["--prompt", "the", "--length", len(items)],
        lambda model, items, _: model.generate("the", length=len(items)),
    )


_ENGLISH = partial(lines_of, "multi30k/test_2016_flickr.en")
_GERMAN = partial(lines_of, "multi30k/test_2016_flickr.de")
_NEWS = partial(lines_of, "ptb/ptb.test.txt")
_QUESTIONS = partial(lines_of, "banking77/test.tsv")

VERBS = [
    Verb("transformer", "translate", _ENGLISH, 2000),
    Verb("gnmt", "translate", _ENGLISH, 1000),
    Verb(
        "transformer",
        "score",
        _pairs,
        10_000,
        "pairs",
        call=lambda model, pairs, _: model.score([tuple(x.split("\t")) for x in pairs]),
    ),
    *(_scoring(*x) for x in [("word-lm", 7000), ("char-lm", 2000), ("text-lm", 4000)]),
    *(_evaluating(*x) for x in [("word-lm", 7000), ("char-lm", 2000), ("text-lm", 4000)]),
    *(_generating(*x) for x in [("word-lm", 4000), ("char-lm", 4000), ("text-lm", 4000)]),
    Verb("char-lm", "segment", _NEWS, 2000),
    Verb(
        "acoustic",
        "forward",
        partial(lines_of, "kaldi/fsdd/test/feats.scp"),
        5000,
        "utterances",
        lambda *given: ["--features", _features(*given), "--output", f"ark:{os.devnull}"],
        lambda model, *given: list(model.log_likelihoods(_features(*given))),
    ),
    Verb(
        "ctc",
        "transcribe",
        _clips,
        130,
        "recordings",
        lambda clips, _: [file for file, _ in clips],
        lambda model, clips, _: model.transcribe([file for file, _ in clips]),
    ),
    Verb(
        "ctc",
        "align",
        _clips,
        130,
        "recordings",
        lambda *given: ["--data", _table(*given)],
        lambda model, *given: model.align(_table(*given)),
    ),
    Verb("bert", "fill-mask", _masked, 10_000),
    Verb("classify", "classify", _QUESTIONS, 3000),
    Verb("tag", "tag", _QUESTIONS, 3000),
    Verb("embed", "embed", _QUESTIONS, 3000, words=_to_vectors),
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


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_headings(*names: str) -> None:
    print()
    print_row(*names)
    print_row("---", *["---:"] * (len(names) - 1))


def time_verb(verb: Verb, folder: Path) -> None:
    model = seqloom.load(trained(verb.model), "cpu")
    counts = 1, verb.large // 10, verb.large
    one, tenth, whole = (verb.in_python(model, count, folder) for count in counts)
    first = min(verb.by_command(1, folder) for _ in range(2))
    last = verb.by_command(verb.large, folder)
    print_row(
        f"`{verb.command}`, `{verb.model}`",
        f"{one * 1000:.1f}",
        f"{verb.large / whole:,.0f} {verb.unit}",
        f"{whole / tenth:.1f}",
        f"{first.seconds:.2f}",
        f"{first.seconds - first.importing:.2f}",
        f"{last.seconds:.1f} for {verb.large:,}",
        f"{first.mebibytes:.0f}, {last.mebibytes:.0f}",
    )


def time_others(folder: Path) -> None:
    def print_cost(name: str, cost: Cost) -> None:
        beyond = cost.seconds - cost.importing
        print_row(name, f"{cost.seconds:.2f}", f"{beyond:.2f}", f"{cost.mebibytes:.0f}")

    print_headings("Command", "Seconds", "Beyond imports", "Peak MiB")
    print_cost("`--help`", cost_of("--help"))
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
    compileall.compile_dir(HERE.parent / "src", quiet=1)  # as installing does
    logging.getLogger("seqloom").setLevel(logging.ERROR)
    with TemporaryDirectory() as temporary:
        os.environ["SEQLOOM_CACHE"] = str(Path(temporary, "cache"))
        print_headings(
            *("Command, model", "Python: one item, ms", "A second, of many"),
            *("Time of ten times the input", "Command: one item, s", "Beyond imports"),
            *("Many, s", "Peak MiB of one, and of many"),
        )
        for verb in VERBS:
            if not only or only & {verb.command, verb.model}:
                time_verb(verb, Path(temporary))
        if not only or only & {"check", "export"}:
            time_others(Path(temporary))
