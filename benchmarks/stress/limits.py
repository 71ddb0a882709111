"""Each command's peak memory under a cap: on a usual input, ten times that, and an extreme one.

The models are narrow and barely trained, but their vocabularies are large, so that anything which
grows with the input's size times the vocabulary shows. The extreme input is one line of ten million
characters, or for `train` a batch size of a million on 26 examples.
"""

import os
import random
import resource
import string
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import soundfile

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from corpora import (
    RATE,
    TINY,
    tiny,
    tones,
    utterances,
    write_all,
    write_kaldi_folder,
    write_labels,
    write_lines,
)

CAP_BYTES = 2 << 30
USUAL_LINES = 1000
LONGEST_LINE = 10**7 - 100
REFUSED = 2
SIZES = "usual", "tenfold", "extreme"

COMMANDS = {
    "score word-lm": "score word-lm --input {}.txt",
    "score char-lm": "score char-lm --input {}.txt",
    "score text-lm": "score text-lm --json --input {}.txt",
    "score transformer": "score transformer --input {}.pairs",
    "segment": "segment char-lm --input {}.txt",
    "translate transformer": "translate transformer --input {}.txt",
    "translate gnmt": "translate gnmt --input {}.txt",
    "fill-mask": "fill-mask bert --input {}.masked",
    "classify": "classify classify --input {}.txt",
    "tag": "tag tag --input {}.txt",
    "embed": "embed bert --input {}.txt --output vectors.npy",
    "evaluate word-lm": "evaluate word-lm --data {}.txt",
    "evaluate text-lm": "evaluate text-lm --data {}.txt",
    "evaluate transformer": "evaluate transformer --data {}",
    "evaluate bert": "evaluate bert --data {}.txt",
    "evaluate acoustic": "evaluate acoustic --data {}-kaldi",
    "evaluate ctc": "evaluate ctc --data {}.tsv",
    "forward": "forward acoustic --features scp:{}-kaldi/feats.scp --output ark:out.ark",
}
"""Each model is in a folder of its task's name, and `{}` stands for the input's size."""


def write_inputs() -> None:
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=6)) for _ in range(30_000)]
    # The short lines have the second label that `classify` and `tag` need.
    lines = [
        " ".join(chance.choices(words, k=12) if n % 50 else ["fox", *chance.choices(words, k=2)])
        for n in range(10 * USUAL_LINES)
    ]
    long_line = " ".join(chance.choices(words, k=LONGEST_LINE // 7))
    for size, text in zip(SIZES, (lines[:USUAL_LINES], lines, [long_line]), strict=True):
        for suffix in "txt", "en", "xx":
            write_lines(Path(f"{size}.{suffix}"), text)
        write_labels(Path(), size, text)
        write_lines(Path(f"{size}.masked"), (f"[MASK] {line}" for line in text))
        halves = (f"{line[: len(line) // 2]}\t{line[len(line) // 2 :]}" for line in text)
        write_lines(Path(f"{size}.pairs"), halves)
    soundfile.write("speech.wav", tones("abc" * 10), RATE)
    for size, count in ("usual", USUAL_LINES), ("tenfold", 10 * USUAL_LINES):
        write_kaldi_folder(Path(f"{size}-kaldi"), *utterances(count, seed=0))
        for number in range(count // 10):
            Path(f"{size}-{number}.wav").hardlink_to("speech.wav")
        write_lines(Path(f"{size}.tsv"), (f"{size}-{n}.wav\tabc" for n in range(count // 10)))


def settings(task: str, size: str, **changes: object) -> list[str]:
    given = {"data.train": TINY[task][0].format(size), "train.steps": 2, **changes}
    if task in ("word-lm", "text-lm", "transformer", "gnmt", "bert", "classify", "tag"):
        given["vocab.size"] = 30_000 if task == "word-lm" else 8000
    return [f"{key}={value}" for key, value in tiny(task, ".", given).items()]


def peak(*words: str) -> str:
    """Run a command under the cap. It may refuse its input, but not for lack of memory."""

    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))

    command = [sys.executable, "-m", "seqloom", *words]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, preexec_fn=cap, text=True, **streams) as process:
        errors = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, REFUSED) or "out of memory" in errors:
        print(" ".join(words[:8]), errors[-2000:], file=sys.stderr)
        return "**failed**"
    return f"{usage.ru_maxrss / 1024:,.0f}" + (", refused" if process.returncode else "")


def print_row(name: str, peaks: list[str]) -> None:
    print(f"| `{name}` | {' | '.join([*peaks, ''][:3])} |", flush=True)


def main() -> None:
    write_all(Path())
    write_inputs()
    print(f"| Peak MiB | Usual | Ten times | Extreme |\n| --- |{' ---: |' * 3}")
    for task in TINY:
        runs = [settings(task, size) for size in SIZES[:2]]
        runs.insert(0, settings(task, "train", **{"batch.size": 10**6}))
        extreme, *others = (peak("train", task, *x, "--out", task, "--overwrite") for x in runs)
        print_row(f"train {task}", [*others, extreme])
    for name, command in COMMANDS.items():
        is_speech = command.split()[1] in ("acoustic", "ctc")
        sizes = SIZES[:2] if is_speech else SIZES
        print_row(name, [peak(*command.format(size).split()) for size in sizes])
    recordings = [[str(path) for path in Path().glob(f"{size}-*.wav")] for size in SIZES[:2]]
    print_row("transcribe", [peak("transcribe", "ctc", *files) for files in recordings])
    print_row("generate", [peak("generate", "word-lm", "--length", x) for x in ("1000", "10000")])
    checks = [
        ["check", "word-lm", f"data.train={size}.txt", "data.valid=usual.txt"] for size in SIZES
    ]
    print_row("check word-lm", [peak(*words) for words in checks])


if __name__ == "__main__":
    with TemporaryDirectory() as folder, chdir(folder):
        os.environ["SEQLOOM_CACHE"] = f"{folder}/cache"
        main()
