"""The Transformer of Vaswani et al. (2017), for translation."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from seqloom.data.layout import Ids, Indices, RowMajor
from seqloom.kernels.cpu.dropout import dropout
from seqloom.nn.layers import Embedding, OutputProjection
from seqloom.nn.positions import plus_sinusoids, sinusoids
from seqloom.nn.stages import Hidden, Stage, Stages
from seqloom.nn.transformer import CachedDecoder, Decoder, Encoder
from seqloom.nn.transformer_blocks import (
    BlockShape,
    start_as_identity,
    through_layers,
)
from seqloom.search.beam import DecoderStep
from seqloom.tasks.translation.corpus.pairs import PairBatch
from seqloom.tasks.translation.models.base import EncoderDecoder, alignment_loss, embedding_matrices
from seqloom.tasks.translation.settings import TransformerModelSettings

_COPYING_GAIN = 0.3


class Transformer(EncoderDecoder):
    """An encoder and a decoder of attention layers, over sequences packed one after another."""

    layout = RowMajor

    def __init__(self, tokens: int, settings: TransformerModelSettings) -> None:
        super().__init__()
        self.shape = shape = BlockShape.of(
            settings, pre_norm=settings.norm == "pre", rotary=settings.positions == "rotary"
        )
        source, target, output = embedding_matrices(
            tokens, shape.width, shape.width**-0.5, settings.tied
        )
        self.source_embedding: nn.Module = InputEmbedding(source, shape, settings)
        self.target_embedding: nn.Module = InputEmbedding(target, shape, settings)
        self.encoder = Encoder(shape, settings.layers)
        self.decoder = Decoder(shape, settings.layers)
        self.output = OutputProjection(output)
        start_as_identity(self)

    @torch.no_grad()
    def start_as_copier(self) -> None:
        """Make each attention to the source hand on what it attends to, from the first update."""
        if self.output.weight.is_meta:  # it is only being counted
            return
        layers: list[Any] = list(self.decoder.layers)
        for attention in (layer.cross_attention for layer in layers):
            values = nn.init.orthogonal_(attention.key_value.weight[self.shape.width :])
            attention.out.weight.copy_(_COPYING_GAIN * values.T)

    def forward(self, batch: PairBatch) -> Tensor | Hidden:
        """Return the decoder's output, as (target positions, width), and any alignment loss."""
        target, source = self.embed(batch)
        memory = self.encoder(source, batch.source_layout)  # (source positions, width)
        if batch.alignment is None:
            return self.decoder(target, batch.target_layout, memory, batch.source_layout)
        first, *others = self.decoder.layers
        y, loss = _guided(first, batch, target, memory)
        y = through_layers(others, y, batch.target_layout, memory, batch.source_layout)
        return self.decoder.norm(y), loss

    def embed(self, batch: PairBatch) -> tuple[Tensor, Tensor]:
        """Embed the decoder's input and the source, each as (its positions, width)."""
        target = self.target_embedding(batch.inputs, batch.target_layout.times)
        source = self.source_embedding(batch.source, batch.source_layout.times)
        return target, source

    def start_decoding(self, batch: PairBatch) -> DecoderStep:
        source = self.source_embedding(batch.source, batch.source_layout.times)
        memory = self.encoder(source, batch.source_layout)
        return CachedDecoder(self.target_embedding, self.decoder, memory, batch.source_layout)

    def alignment(self, batch: PairBatch) -> Tensor:
        """Return the mean over the heads of the last layer's attention to the source."""
        y, source = self.embed(batch)
        memory = self.encoder(source, batch.source_layout)
        layers: list[Any] = list(self.decoder.layers)
        y = through_layers(layers[:-1], y, batch.target_layout, memory, batch.source_layout)
        source_side = layers[-1].cross_attention.key_value(memory), batch.source_layout
        _, weights = layers[-1].attending(y, batch.target_layout, *source_side, self.shape.heads)
        return weights[0].mean(0)

    def stages(self) -> Stages:
        """Cut between the layers. Every stage hands on the target, the source and any loss."""

        def encode(modules: list[nn.Module], batch: PairBatch, y: Tensor, x: Tensor) -> Hidden:
            layer, norm = modules
            return y, norm(layer(x, batch.source_layout))

        def decode(layer: Any, batch: PairBatch, *hidden: Tensor) -> Hidden:
            y, memory, *losses = hidden
            if batch.alignment is not None and not losses:  # this is the first layer
                y, loss = _guided(layer, batch, y, memory)
                return y, memory, loss
            return layer(y, batch.target_layout, memory, batch.source_layout), memory, *losses

        def finish(_: PairBatch, y: Tensor, memory: Tensor, *losses: Tensor) -> Hidden:
            return self.decoder.norm(y), *losses

        layers = []
        for layer in self.encoder.layers:
            is_last = layer is self.encoder.layers[-1]
            modules = [layer, self.encoder.norm if is_last else nn.Identity()]
            layers.append(Stage(modules, partial(encode, modules)))
        layers += [Stage([layer], partial(decode, layer)) for layer in self.decoder.layers]
        return Stages(
            first=Stage([self.source_embedding, self.target_embedding], self.embed),
            layers=layers,
            last=Stage([self.decoder.norm, self.output], finish),
            width=self.shape.width + 1,
        )


class InputEmbedding(nn.Module):
    """Scaled token vectors, plus sinusoids unless attention rotates by position."""

    def __init__(
        self, weight: nn.Parameter, shape: BlockShape, settings: TransformerModelSettings
    ) -> None:
        super().__init__()
        self.tokens = Embedding(weight)
        self.norm = shape.norm(settings.input_norm)
        self.shape = shape
        self.scale = shape.width**0.5
        self.paired_sinusoids = settings.positions == "paper"

    def forward(self, ids: Ids, times: Indices) -> Tensor:
        """Map (positions,) to (positions, width)."""
        x = self.tokens(ids) * self.scale
        if not self.shape.rotary:
            x = plus_sinusoids(x, times, self.paired_sinusoids)
        return self.norm(dropout(x, self.shape.dropout, self.training))

    def positions(self, length: int) -> NDArray[np.float32]:
        """Tabulate what is added at each of the first times."""
        table = sinusoids(np.arange(length), self.shape.width, self.paired_sinusoids)
        return table * (not self.shape.rotary)


def _guided(layer: Any, batch: PairBatch, y: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    """Run a decoder layer, and also return the alignment loss of its first head."""
    assert batch.alignment is not None
    keys_values = layer.cross_attention.key_value(memory)
    y, weights = layer.attending(y, batch.target_layout, keys_values, batch.source_layout, heads=1)
    return y, alignment_loss(weights[:, 0].to(y.dtype), batch.alignment)
