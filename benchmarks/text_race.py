"""How soon `text-lm` and a plain GPT loop model the State of the Union speeches equally well.

The loop is in nanoGPT's style: stock PyTorch, random windows, AdamW and a cosine schedule. It is
compiled, and in bfloat16 where the CPU has that. It gets seqloom's vocabulary, with the text
already encoded, and is scored on the same windows.
"""

import argparse
import math
import os
import sys
import time
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from common.jobs import ALLOCATOR
from common.places import data
from stock import places
from stock.attention import GPT
from torch.nn import functional as F

import seqloom
from seqloom.api.configuring import make_builder, read_recipe
from seqloom.kernels.cpu.products import Precision, fastest_precision
from seqloom.kernels.devices import pad
from seqloom.training.task import bits

FILES = {"train": "sotu/train.txt.gz", "valid": "sotu/valid.txt", "test": "sotu/test.txt"}
WARM_UP, LAST_RATE = 0.03, 0.1


@dataclass(frozen=True)
class Plain:
    """The plain loop's settings: the best on the validation file of nine that were tried."""

    layers: int = 4
    width: int = 128
    context: int = 256
    windows: int = 8
    lr: float = 0.004
    dropout: float = 0.0

    @property
    def heads(self) -> int:
        return self.width // 32

    @property
    def ffn(self) -> int:
        return 4 * self.width


def files(*splits: str) -> dict[str, str]:
    return {f"data.{split}": str(data(FILES[split])) for split in ("train", *splits)}


def rate(progress: float) -> float:
    cosine = (1 + math.cos(math.pi * progress)) / 2
    return min(progress / WARM_UP, 1) * (LAST_RATE + (1 - LAST_RATE) * cosine)


def train(model: GPT, ids: torch.Tensor, plain: Plain, minutes: float) -> int:
    """Fit the schedule to the minutes, which do not count compiling. Return the tokens read."""
    weights = list(model.parameters())
    groups = [
        {"params": [x for x in weights if x.dim() == 2], "weight_decay": 0.1},
        {"params": [x for x in weights if x.dim() < 2], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    windows = ids.unfold(0, plain.context + 1, 1)

    @torch.compile
    def loss(batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=fastest_precision() == Precision.BFLOAT16):
            return F.cross_entropy(model(batch[:, :-1]), batch[:, 1:].flatten())

    def backward() -> None:
        optimizer.zero_grad()
        loss(windows[torch.randint(len(windows), (plain.windows,))]).backward()

    backward()
    begun, updates = time.monotonic(), 0
    while (progress := (time.monotonic() - begun) / 60 / minutes) < 1:
        for group in optimizer.param_groups:
            group["lr"] = plain.lr * rate(progress)
        backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        updates += 1
    return updates * plain.windows * plain.context


@torch.no_grad()
def bits_per_byte(model: GPT, text: Any) -> float:
    nats = size = 0.0
    for rows in text.plan():
        batch = text.collate(rows, 0)
        scored = torch.from_numpy(places(batch.layout)[batch.scored])
        logits = model(pad(torch.from_numpy(batch.inputs), batch.layout), scored)
        nats += float(F.cross_entropy(logits, torch.from_numpy(batch.targets), reduction="sum"))
        size += batch.counts["bytes"]
    return bits(nats / size)


def plain_loop(plain: Plain, minutes: float, scored: list[str]) -> dict[str, float]:
    overrides = files(*scored) | {"model.context": plain.context}
    builder = make_builder(read_recipe("text-lm"), overrides)
    tokenizer = builder.learn_assets()
    splits = builder.read_splits(tokenizer)
    torch.manual_seed(0)
    model = GPT(len(tokenizer), plain)
    tokens = train(model, torch.tensor(splits.train.text.lines.values).long(), plain, minutes)
    print(f"{asdict(plain)}: {tokens / minutes / 60:,.0f} tokens a second", file=sys.stderr)
    return {split: bits_per_byte(model.eval(), getattr(splits, split)) for split in scored}


def text_lm(minutes: float, scored: list[str]) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        run = seqloom.train("text-lm", Path(folder), files(*scored) | {"train.minutes": minutes})
    return {split: getattr(run, split)["bits_per_byte"] for split in scored}


def print_result(side: str, minutes: float, scores: dict[str, float]) -> None:
    found = ", ".join(f"{score:.4f} on {split}" for split, score in scores.items())
    print(f"{side} after {minutes:g} minutes: bits a byte of {found}", flush=True)


if __name__ == "__main__":
    if not ALLOCATOR.items() <= os.environ.items():  # seqloom tunes glibc's allocator itself
        os.execve(sys.executable, sys.orig_argv, os.environ | ALLOCATOR)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ours", type=float, default=10, help="seqloom's minutes; 0 skips it")
    parser.add_argument("--plain", type=float, default=30, help="the plain loop's; 0 skips it")
    parser.add_argument("--tuning", action="store_true", help="do not score the test file")
    for field in fields(Plain):
        parser.add_argument(f"--{field.name}", type=field.type, default=field.default)
    given = parser.parse_args()
    scored = ["valid"] if given.tuning else ["valid", "test"]
    if given.ours:
        print_result("text-lm", given.ours, text_lm(given.ours, scored))
    if given.plain:
        plain = Plain(*(getattr(given, field.name) for field in fields(Plain)))
        print_result("The plain loop", given.plain, plain_loop(plain, given.plain, scored))
