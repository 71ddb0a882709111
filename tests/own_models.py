"""Stock PyTorch models with their losses and examples, for the tests of `fit`.

Run as a program, it makes the calls of `fit_named` that its argument lists as JSON.
"""

import json
import os
import random
import signal
import sys
from itertools import count
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import seqloom

QUICK = {"train.steps": 12, "batch.size": 8, "train.log_every": 1, "train.threads": 1}
QUICK |= {"train.device": "cpu", "train.report": False}


def sequences(count=41, seed=0):
    """Words from 1 to 11, each tagged with its remainder on dividing by 3."""
    chance = random.Random(seed)
    lines = [chance.choices(range(1, 12), k=chance.randint(1, 9)) for _ in range(count)]
    return [(torch.tensor(words), torch.tensor(words) % 3) for words in lines]


class Tagger(nn.Module):
    """It has weights that are frozen, unused and tied, and a buffer that is not finite."""

    def __init__(self, dropout=0.0, batch_norm=False, seed=0, width=8):
        super().__init__()
        torch.manual_seed(seed)
        self.lookup = nn.Embedding(12, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.norm = nn.BatchNorm1d(width) if batch_norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.unused = nn.Linear(width, width)
        self.output = nn.Linear(width, 12)
        self.output.weight = self.lookup.weight
        self.register_buffer("banned", torch.tensor([0.0] * 11 + [-torch.inf]))
        self.register_buffer("is_tag", torch.arange(12) < 3)

    def forward(self, words):
        x, _ = self.gru(self.frozen(self.lookup(words)))
        first = self.norm(x[:, 0])  # one row for each example, so a batch of one would be refused
        return self.output(self.dropout(x + first[:, None])) + self.banned


def tagging_loss(model, batch):
    words, tags = batch
    real = words > 0
    logits = model(words)[real]
    return {
        "loss": F.cross_entropy(logits, tags[real], reduction="sum"),
        "tokens": real.sum(),
        "correct": (logits.argmax(1) == tags[real]).sum(),
    }


def dying(loss, updates, how):
    """The loss, until it is called for one more training batch than that."""
    calls = count()

    def doomed(model, batch):
        if model.training and next(calls) == updates:
            how()
        return loss(model, batch)

    return doomed


def fit_named(out, overrides, options, killed_after=None):
    loss = tagging_loss
    if killed_after:
        loss = dying(loss, killed_after, lambda: os.kill(os.getpid(), signal.SIGKILL))
    model = Tagger(**options)
    seqloom.fit(model, loss, sequences(), sequences(7, 1), out=out, overrides=QUICK | overrides)
    return model


if __name__ == "__main__":
    for out, *arguments in json.loads(sys.argv[1]):
        weights = fit_named(out, *arguments).state_dict()
        torch.save(weights, Path(out, f"rank-{os.environ.get('RANK', 0)}.pt"))
    threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    assert not any("gloo" in name for name in threads), "they could abort the process as it exits"
