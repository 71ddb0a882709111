"""Fine-tuning published encoders: what the defaults reach, and their speed beside the Trainer.

`speed` trains each side for the same seconds on Banking77, in a process of its own, and counts the
real tokens of its updates after the first few. `turns-all` and `turns-lora` repeat the closest
contests. The other jobs are named after their data.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from common.models import MINILM
from common.places import data
from encoders import ROUNDS, side
from speed import ratio

import seqloom

XLM_R = "FacebookAI/xlm-roberta-base"
RUNS = {
    "goemotions": ("classify", MINILM, 5, "goemotions/{}.jsonl.gz", "dev"),
    "stsb": ("embed", MINILM, 2, "stsb/{}.csv", "dev"),
    "banking77": ("classify", MINILM, 5, "banking77/{}.tsv", "dev"),
    "nusax": ("classify", XLM_R, 3, "nusax/{}.csv", "valid"),
    "masakhaner": ("tag", XLM_R, 10, "masakhaner/{}.conll.gz", "dev"),
    "masakhaner-30": ("tag", XLM_R, 30, "masakhaner/{}.conll.gz", "dev"),
}
SECONDS = {MINILM: 15, XLM_R: 25}
SIDES = {
    "seqloom": ("tune_with_seqloom",),
    "Trainer, with its defaults": ("tune_with_peer",),
    "Trainer, with its levers": ("tune_with_peer", "levers"),
    "Trainer, with its levers and bfloat16": ("tune_with_peer", "levers", "bf16"),
    "Trainer, with those and compiled": ("tune_with_peer", "levers", "bf16", "compile"),
    "Trainer, with its levers and LoRA": ("tune_with_peer", "levers", "lora"),
}
BEST_LEVERS = {
    "all": [("bf16", "32"), ("bf16", "48")],
    "lora": [("lora",), ("lora", "compile")],
}


def quality(job: str, folder: Path) -> None:
    task, start, minutes, pattern, valid = RUNS[job]
    splits = {"data.train": "train", "data.valid": valid, "data.test": "test"}
    given = {key: data(pattern.format(name)) for key, name in splits.items()}
    run = seqloom.train(task, folder, given | {"train.init_from": start, "train.minutes": minutes})
    for name, figures in ("start", run.start), ("validation", run.valid), ("test", run.test):
        shown = (f"{key} {x:.4f}" for key, x in (figures or {}).items() if isinstance(x, float))
        if figures:
            print(job, name, *shown, flush=True)


def timed(folder: Path, start: str, job: str, *levers: str) -> list[float]:
    """Return a side's tokens a second, and its peak memory."""
    with TemporaryDirectory(dir=folder) as out:
        table = data("banking77/train.tsv")
        return side(sys.executable, job, start, table, SECONDS[start], out, *levers)


def speed(folder: Path) -> None:
    print("| Start | Side | Tokens a second | Peak memory, GB |\n| --- | --- | ---: | ---: |")
    for start in SECONDS:
        for name, arguments in SIDES.items():
            tokens, peak = timed(folder, start, *arguments)
            print(f"| {start} | {name} | {tokens:,.0f} | {peak / 1e9:.2f} |", flush=True)


def turns(folder: Path, way: str) -> None:
    """In each round the Trainer has the better of two set-ups, for its speed and for its memory."""
    ours, theirs = [], []
    for _ in range(ROUNDS):
        ours.append(timed(folder, XLM_R, "tune_with_seqloom", way))
        both = [timed(folder, XLM_R, "tune_with_peer", "levers", *x) for x in BEST_LEVERS[way]]
        theirs.append([max(tokens for tokens, _ in both), min(peak for _, peak in both)])
        print(ours[-1], *both, file=sys.stderr)
    for name, rounds in ("seqloom", ours), ("Trainer", theirs):
        tokens, peak = map(median, zip(*rounds, strict=True))
        print(f"{name}: {tokens:,.0f} tokens a second, in {peak / 1e9:.2f} GB")
    print(f"seqloom is {ratio([x for x, _ in ours], [x for x, _ in theirs])} as fast")


if __name__ == "__main__":
    timings = {"speed": speed} | {f"turns-{x}": partial(turns, way=x) for x in BEST_LEVERS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=[*timings, *RUNS])
    job = parser.parse_args().job
    with TemporaryDirectory() as temporary:
        if job in timings:
            timings[job](Path(temporary))
        else:
            quality(job, Path(temporary))
