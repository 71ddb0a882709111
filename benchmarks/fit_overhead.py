"""What `seqloom.fit` adds to a hand-written loop, on a small GRU tagger.

Both train on the same batches with the same optimiser, schedule and clipping, and validate after
each epoch. They share this process, and so its allocator, and take turns. `fit` is timed from the
call to its return, so it also pays for reading and digesting the examples, for its log, snapshots
and checkpoints, and for scoring the final model.
"""

import time
from contextlib import redirect_stderr
from io import StringIO
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from speed import ratio
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

import seqloom
from seqloom.data.sequences import chunks

EPOCHS = 5
BATCH = 32
WORDS = 5000
TAGS = 17
LR = 0.003
OVERRIDES = {
    "train.epochs": EPOCHS,
    "batch.size": BATCH,
    "train.report": False,
    "optimizer.name": "adamw",
    "optimizer.lr": LR,
    "schedule.name": "constant",
}

Example = tuple[Tensor, Tensor]


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(WORDS, 64)
        self.gru = nn.GRU(64, 128, batch_first=True)
        self.output = nn.Linear(128, TAGS)

    def forward(self, words: Tensor) -> Tensor:
        return self.output(self.gru(self.embedding(words))[0])


def loss(model: nn.Module, batch: Any) -> dict[str, Tensor]:
    words, tags = batch
    real = words > 0
    logits = model(words)[real]
    return {
        "loss": F.cross_entropy(logits, tags[real], reduction="sum"),
        "tokens": real.sum(),
        "correct": (logits.argmax(1) == tags[real]).sum(),
    }


def draw_sentences(count: int) -> list[Example]:
    """Draw sentences of 5 to 30 random words, each of which has one tag."""
    drawn = [torch.randint(1, WORDS, (length,)) for length in torch.randint(5, 31, (count,))]
    return [(words, words % TAGS) for words in drawn]


def with_fit(train: list[Example], valid: list[Example], device: str, **options: Any) -> float:
    """Train, and return the final validation loss."""
    overrides = OVERRIDES | {"train.device": device}
    with TemporaryDirectory() as out, redirect_stderr(StringIO()):
        run = seqloom.fit(Tagger(), loss, train, valid, out=out, overrides=overrides, **options)
    return run.valid["loss"]


def batches_of_fit(train: list[Example], valid: list[Example]) -> list[list[Example]]:
    """Record the examples of each training batch of `fit`."""
    batches = []
    is_training = {id(example) for example in train}

    def recording(examples: list[Example]) -> list[Tensor]:
        if id(examples[0]) in is_training:
            batches.append(examples)
        return collate(examples)

    with_fit(train, valid, "cpu", collate=recording)
    return batches[-EPOCHS * (len(train) // BATCH) :]  # before those, `fit` tries out the loss


def collate(examples: list[Example], device: str = "cpu") -> list[Tensor]:
    parts = zip(*examples, strict=True)
    return [pad_sequence(list(part), batch_first=True).to(device) for part in parts]


def by_hand(batches: list[list[Example]], valid: list[Example], device: str) -> float:
    """Train, and return the final validation loss."""
    model = Tagger().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0, fused=True)
    by_length = sorted(valid, key=lambda example: len(example[0]))
    for step, examples in enumerate(batches, 1):
        sums = loss(model, collate(examples, device))
        optimizer.zero_grad()
        (sums["loss"] / sums["tokens"]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % (len(batches) // EPOCHS) == 0:
            with torch.no_grad():
                scored = [loss(model, collate(x, device)) for x in chunks(by_length, BATCH)]
    return float(sum(x["loss"] for x in scored) / sum(x["tokens"] for x in scored))


def compare(device: str, sentences: int, rounds: int) -> None:
    torch.manual_seed(0)
    train = draw_sentences(sentences)
    valid = draw_sentences(sentences // 20)
    batches = batches_of_fit(train, valid)
    sides = {
        "fit": lambda: with_fit(train, valid, device),
        "by hand": lambda: by_hand(batches, valid, device),
    }
    losses = {name: side() for name, side in sides.items()}  # this also warms both up
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds):
        for name in sorted(sides, reverse=number % 2 == 1):
            started = time.perf_counter()
            sides[name]()
            seconds[name].append(time.perf_counter() - started)
    for name in sides:
        taken = median(seconds[name])
        print(f"{name}: {taken:.2f} s for {len(batches):,} updates, final loss {losses[name]:.5f}")
    print(f"fit takes {ratio(seconds['fit'], seconds['by hand'])} of the time of the loop.")


if __name__ == "__main__":
    compare("cpu", sentences=6400, rounds=8)
