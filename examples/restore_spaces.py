"""Train a model of your own with `seqloom.fit`: a GRU that puts the spaces back into text.

    python examples/restore_spaces.py runs/spaces [KEY=VALUE ...]

It learns from Python's own reference text, so it needs no data. Stop it with Ctrl-C and run it
again, and it goes on where it was.
"""

import logging
import re
import sys
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import seqloom

PADDING = 0


class Tagger(nn.Module):
    """Says of each letter whether a word starts there."""

    def __init__(self, width=64):
        super().__init__()
        self.embedding = nn.Embedding(27, width, padding_idx=PADDING)
        self.gru = nn.GRU(width, width, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(0.1)
        self.output = nn.Linear(2 * width, 2)

    def forward(self, letters):
        """Map (lines, letters) to (lines, letters, 2). Packing keeps the padding out of it."""
        lengths = (letters != PADDING).sum(1).cpu()
        x = pack_padded_sequence(self.embedding(letters), lengths, True, enforce_sorted=False)
        x, _ = pad_packed_sequence(self.gru(x)[0], batch_first=True)
        return self.output(self.dropout(x))


def loss(model, batch):
    """Return sums over the batch, never means."""
    letters, starts = batch
    real = letters != PADDING
    logits = model(letters)[real]
    return {
        "loss": F.cross_entropy(logits, starts[real], reduction="sum"),
        "tokens": real.sum(),
        "accuracy": (logits.argmax(1) == starts[real]).sum(),
    }


def encode(letters):
    return torch.tensor([ord(letter) - ord("a") + 1 for letter in letters])


def example(words):
    starts = [int(place == 0) for word in words for place in range(len(word))]
    return encode("".join(words)), torch.tensor(starts)


def restore_spaces(model, letters):
    starts = model(encode(letters)[None])[0].argmax(1)
    return "".join(
        f" {x}" if start else x for x, start in zip(letters, starts, strict=True)
    ).strip()


def main(out, *settings):
    logging.basicConfig(level=logging.INFO, format="%(message)s")  # to see seqloom's notes
    lines = "\n".join(topics.values()).lower().splitlines()
    distinct = dict.fromkeys(tuple(re.findall("[a-z]+", line)) for line in lines)
    examples = [example(words) for words in distinct if words]

    torch.manual_seed(0)
    model = Tagger()
    overrides = {"train.epochs": 4} | dict(setting.split("=", 1) for setting in settings)
    run = seqloom.fit(model, loss, examples, out=out, overrides=overrides)

    print(f"{run.valid['accuracy']:.1%} of the held-out letters are tagged rightly.")
    print(restore_spaces(model, "thefunctionreturnsthevalueofitsfirstargument"))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
