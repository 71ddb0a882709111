"""BERT (Devlin et al., 2019), with its two pre-training heads."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.nn.dropout import dropout
from seqloom.nn.layers import Embedding, OutputProjection, initialise, normal_matrix
from seqloom.nn.linear import Linear
from seqloom.nn.positions import sinusoids
from seqloom.nn.stages import Stage, Stages
from seqloom.nn.transformer_blocks import BlockShape, EncoderLayer
from seqloom.tasks.bert.corpus import SequenceBatch
from seqloom.tasks.bert.settings import BertModelSettings

_STD = 0.02


class Bert(nn.Module):
    """Embeddings and a stack of post-norm encoder layers. The heads read what those give."""

    def __init__(self, tokens: int, settings: BertModelSettings, next_sentence: bool) -> None:
        super().__init__()
        self.shape = shape = BlockShape.of(
            settings,
            pre_norm=False,
            attention_bias=True,
            activation=F.gelu,
            epsilon=settings.epsilon,
        )
        # The order in which the weights are drawn is part of what a seed means.
        self.embeddings = Embeddings(tokens, settings.positions, shape)
        masked_lm = MaskedLMHead(self.embeddings.words.weight, shape)
        next_sentence_head = NextSentenceHead(shape)
        self.encoder = nn.ModuleList(EncoderLayer(shape) for _ in range(settings.layers))
        self.masked_lm = masked_lm
        self.next_sentence = next_sentence_head
        self.next_sentence.requires_grad_(next_sentence)  # an export needs it even if untrained
        initialise(self, "normal", _STD)
        self.embeddings.start_positions_as_waves()

    def forward(self, batch: SequenceBatch) -> Tensor:
        """Return the last layer's output, as (positions, width)."""
        x = self.embeddings(batch)
        for layer in self.encoder:
            x = layer(x, batch.layout)
        return x

    def stages(self) -> Stages:
        def encode(layer: nn.Module, batch: SequenceBatch, x: Tensor) -> Tensor:
            return layer(x, batch.layout)

        return Stages(
            first=Stage([self.embeddings], self.embeddings),
            layers=[Stage([layer], partial(encode, layer)) for layer in self.encoder],
            last=Stage([self.masked_lm, self.next_sentence], lambda _, x: x),
            width=self.shape.width,
        )


class Embeddings(nn.Module):
    """The normalised sum of a token's vector, its segment's and its position's."""

    def __init__(self, tokens: int, positions: int, shape: BlockShape) -> None:
        super().__init__()
        self.words = Embedding(normal_matrix(tokens, shape.width, _STD), shape.dropout)
        self.segments = Embedding(normal_matrix(2, shape.width, _STD), shape.dropout)
        self.positions = Embedding(normal_matrix(positions, shape.width, _STD))
        self.norm = shape.norm()
        self.dropout = shape.dropout

    def forward(self, batch: SequenceBatch) -> Tensor:
        words = self.words(batch.ids)  # (positions, width)
        segments = self.segments(batch.segments)
        x = words + segments + self.positions(batch.layout.times)
        return self.norm(dropout(x, self.dropout, self.training))

    def start_positions_as_waves(self) -> None:
        """Make neighbours start out alike, which lets attention find them much sooner."""
        weight = self.positions.weight
        if not weight.is_meta:
            waves = torch.from_numpy(sinusoids(np.arange(len(weight)), weight.shape[1]))
            weight.data.copy_((waves - waves.mean(0)) * 3 * _STD)


class MaskedLMHead(nn.Module):
    """Predicts tokens, with the word embeddings as its output layer."""

    def __init__(self, words: nn.Parameter, shape: BlockShape) -> None:
        super().__init__()
        self.transform = Linear(shape.width, shape.width)
        self.norm = shape.norm()
        self.output = OutputProjection(words)

    def forward(self, x: Tensor) -> Tensor:
        """Map the encoder's output at some positions to what `output` predicts them from."""
        return self.norm(F.gelu(self.transform(x)))


class NextSentenceHead(nn.Module):
    """Tells whether a sequence's second part follows its first."""

    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        self.pooler = Linear(shape.width, shape.width)
        self.output = OutputProjection(normal_matrix(2, shape.width, _STD))

    def forward(self, x: Tensor) -> Tensor:
        """Map the encoder's output at each `[CLS]` to what `output` classifies."""
        return self.pooler(x).tanh()
