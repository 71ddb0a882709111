"""BERT's encoder (Devlin et al., 2019), which every task of this family puts its heads on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.dataset import Batch
from seqloom.data.layout import Ids, Indices, RowMajor
from seqloom.kernels.cpu.dropout import dropout
from seqloom.kernels.cpu.kernel import compiles
from seqloom.kernels.cpu.products import frozen_precision, made_once
from seqloom.kernels.cpu.simd import VECTOR_WIDTH
from seqloom.kernels.cpu.stacks.encoder_stack import CompiledEncoder
from seqloom.kernels.devices import take
from seqloom.nn.layers import Embedding, initialise, normal_matrix
from seqloom.nn.positions import sinusoids
from seqloom.nn.stages import Stage, Stages
from seqloom.nn.transformer_blocks import BlockShape, EncoderLayer, through_layers
from seqloom.pretrained.adapters import rank_of
from seqloom.tasks.encoder.settings import BertModelSettings
from seqloom.tasks.encoder.wordpiece import WordPieces

ID, SEGMENT = range(2)
"""The columns of a marked sequence."""

STD = 0.02
_LOCAL_GAIN = 8


@dataclass(frozen=True)
class SequenceBatch(Batch):
    layout: RowMajor
    ids: Ids
    segments: Ids

    @classmethod
    def of(cls, sequences: Sequence[Ids]) -> Self:
        """Make a batch, which counts nothing, of what `marked` has made."""
        table = np.concatenate(sequences, dtype=np.int64)
        layout = RowMajor(list(map(len, sequences)))
        return cls({}, len(table), layout, table[:, ID], table[:, SEGMENT])


def marked(parts: Sequence[list[int]], tokenizer: WordPieces) -> Ids:
    """Put the markers round the ids of a text or a pair. The result is (length, 2)."""
    first, *second = parts
    rows = [(token, 0) for token in (tokenizer.start_id, *first)]
    for ids in second:
        rows += [(token, 0) for token in tokenizer.between] + [(token, 1) for token in ids]
    return np.array([*rows, (tokenizer.end_id, len(second))], np.int64)


def shortened(parts: list[list[int]], longest: int, tokenizer: WordPieces) -> list[list[int]]:
    """Cut a text or a pair so that it fits with its markers. The longer part loses first."""
    room = longest - 2 - len(tokenizer.between) * (len(parts) - 1)
    if len(parts) == 1:
        return [parts[0][:room]]
    first, second = parts
    kept = min(len(first), len(second), room // 2)  # of the shorter part
    if len(first) > len(second):
        return [first[: room - kept], second[:kept]]
    return [first[:kept], second[: room - kept]]


class BertEncoder(nn.Module):
    """Embeddings and a stack of post-norm encoder layers. A subclass adds the heads."""

    parts = ("embeddings", "encoder")
    """The modules that are no head's."""
    words = "embeddings.words"

    def __init__(self, tokens: int, settings: BertModelSettings) -> None:
        super().__init__()
        self.shape = shape = BlockShape.of(
            settings,
            pre_norm=False,
            attention_bias=True,
            activation=F.gelu,
            epsilon=settings.epsilon,
        )
        self.embeddings = Embeddings(tokens, settings.positions, shape)
        self.encoder = nn.ModuleList(EncoderLayer(shape) for _ in range(settings.layers))

    @torch.no_grad()
    def draw_weights(self, local_start: bool) -> None:
        """Positions start as waves. Neighbours are then alike, so attention can find them."""
        initialise(self, "normal", STD)
        positions = self.embeddings.positions.weight
        if positions.is_meta:  # it is only being counted
            return
        waves = torch.from_numpy(sinusoids(np.arange(len(positions)), self.shape.width))
        positions.copy_((waves - waves.mean(0)) * 3 * STD)
        if local_start:
            _look_at_neighbours(positions, self.encoder, self.shape)

    def forward(self, batch: SequenceBatch) -> Tensor:
        """Return the last layer's output, as (positions, width)."""
        if compiled := self._compiled():
            return compiled(batch.ids, batch.segments, batch.layout, None)
        return through_layers(self.encoder, self.embeddings(batch), batch.layout)

    def output_at(self, batch: SequenceBatch, places: Indices) -> Tensor:
        """Return those rows of what `forward` gives. The last block works on no others."""
        if compiled := self._compiled():
            return compiled(batch.ids, batch.segments, batch.layout, places)
        layers: list[Any] = list(self.encoder)
        before = [*layers[:-1], layers[-1].attention]
        x = through_layers(before, self.embeddings(batch), batch.layout)
        return layers[-1].feed_forward(take(x, places))

    def _compiled(self) -> CompiledEncoder | None:
        if not (precision := frozen_precision()):
            return None

        def make() -> CompiledEncoder | None:
            fits = self.shape.width // self.shape.heads % VECTOR_WIDTH == 0
            weights = dict(self.named_parameters())
            if fits and all(map(compiles, weights.values())) and not rank_of(weights):
                return CompiledEncoder(self.embeddings, list(self.encoder), precision)
            return None

        return made_once(self, make)

    def stages(self) -> Stages:
        def encode(layer: nn.Module, batch: SequenceBatch, x: Tensor) -> Tensor:
            return layer(x, batch.layout)

        task_heads = [x for x in self.children() if x not in (self.embeddings, self.encoder)]
        return Stages(
            first=Stage([self.embeddings], self.embeddings),
            layers=[Stage([layer], partial(encode, layer)) for layer in self.encoder],
            last=Stage(task_heads, lambda _, x: x),
            width=self.shape.width,
        )


class Embeddings(nn.Module):
    """The normalised sum of a token's vector, its segment's and its position's."""

    def __init__(self, tokens: int, positions: int, shape: BlockShape) -> None:
        super().__init__()
        self.words = Embedding(normal_matrix(tokens, shape.width, STD), shape.dropout)
        self.segments = Embedding(normal_matrix(2, shape.width, STD), shape.dropout)
        self.positions = Embedding(normal_matrix(positions, shape.width, STD))
        self.norm = shape.norm()
        self.dropout = shape.dropout

    def forward(self, batch: SequenceBatch) -> Tensor:
        words = self.words(batch.ids)  # (positions, width)
        segments = self.segments(batch.segments)
        x = words + segments + self.positions(batch.layout.times)
        return self.norm(dropout(x, self.dropout, self.training))


def _look_at_neighbours(positions: Tensor, layers: Iterable[Any], shape: BlockShape) -> None:
    """Make each layer's heads attend one place ahead, one back, two ahead, and so on.

    The keys are the quickest waves of the positions. The queries are those too, turned on by the
    head's distance. These waves are raised, or the growing word vectors would soon drown them.
    """
    head_size = shape.width // shape.heads
    columns = min(head_size, shape.width // 4) // 2 * 2
    positions[:, :columns] *= _LOCAL_GAIN
    for head in range(shape.heads if columns else 0):
        waves = torch.from_numpy(sinusoids(np.array([head // 2 + 1]), shape.width))[0, :columns]
        turn = torch.block_diag(*(torch.tensor([[c, s], [-s, c]]) for s, c in waves.view(-1, 2)))
        for layer in layers:
            queries, keys, _ = layer.attention.qkv.weight.unflatten(0, (3, shape.heads, head_size))
            queries[head, :columns, :columns] += turn.T if head % 2 else turn
            keys[head, :columns, :columns] += torch.eye(columns)
