"""BERT's encoder with a layer that labels, shaped as the stock classifiers of transformers are."""

from typing import Any

import torch
from torch import Tensor, nn

from seqloom.data.arrays import Indices
from seqloom.nn.dropout import dropout
from seqloom.nn.indexing import take
from seqloom.nn.layers import OutputProjection
from seqloom.nn.linear import Linear
from seqloom.tasks.bert.encoder import BertEncoder
from seqloom.tasks.bert.labels.settings import LabelModelSettings
from seqloom.tasks.bert.sequences import SequenceBatch


class Labeller(BertEncoder):
    def __init__(self, tokens: int, labels: int, settings: LabelModelSettings, pools: bool) -> None:
        super().__init__(tokens, settings)
        self.draw_weights(settings.local_start)
        self.head = LabelHead(labels, settings, pools)

    def output_at(self, batch: SequenceBatch, places: Indices) -> Tensor:
        """Return those rows of what `forward` gives. The last block works on no others."""
        layers: list[Any] = list(self.encoder)
        x = self.embeddings(batch)
        for layer in layers[:-1]:
            x = layer(x, batch.layout)
        return layers[-1].feed_forward(take(layers[-1].attention(x, batch.layout), places))


class LabelHead(nn.Module):
    """For a whole text, it reads `[CLS]` through a pooler. For a word, it reads the first piece."""

    def __init__(self, labels: int, settings: LabelModelSettings, pools: bool) -> None:
        super().__init__()
        self.pooler = Linear(settings.width, settings.width) if pools else None
        self.output = OutputProjection(nn.Parameter(torch.empty(labels, settings.width)))
        self.rate = settings.head_rate
        self.dropout = settings.dropout
        self.reset()

    @torch.no_grad()
    def reset(self) -> None:
        """Start with no opinion, so that the first gradients cannot spoil a trained encoder."""
        self.output.weight.zero_()
        if self.pooler is not None:
            self.pooler.weight.zero_().fill_diagonal_(1)

    def forward(self, x: Tensor) -> Tensor:
        """Map the encoder's output at some places to what `output` classifies."""
        if self.pooler is not None:
            x = self.pooler(x).tanh()
        return dropout(x, self.dropout, self.training) * self.rate
