"""The Transformer of Vaswani et al. (2017), for translation."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.layout import Ids, Indices, RowMajor
from seqloom.kernels.cpu.dropout import dropout
from seqloom.kernels.cpu.kernel import compiles
from seqloom.kernels.cpu.simd import VECTOR_WIDTH
from seqloom.nn.layers import Embedding, OutputProjection
from seqloom.nn.positions import plus_sinusoids
from seqloom.nn.stages import Hidden, Stage, Stages, output_of
from seqloom.nn.transformer_blocks import (
    BlockShape,
    CrossAttention,
    EncoderLayer,
    FeedForward,
    SelfAttention,
    start_as_identity,
    through_layers,
)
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
        self.source_embedding = InputEmbedding(source, shape, settings)
        self.target_embedding = InputEmbedding(target, shape, settings)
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
        return output_of(self.decoder(batch, target, memory))

    def embed(self, batch: PairBatch) -> tuple[Tensor, Tensor]:
        """Embed the decoder's input and the source, each as (its positions, width)."""
        target = self.target_embedding(batch.inputs, batch.target_layout.times)
        source = self.source_embedding(batch.source, batch.source_layout.times)
        return target, source

    def start_decoding(self, batch: PairBatch) -> "CachedDecoder":
        source = self.source_embedding(batch.source, batch.source_layout.times)
        return CachedDecoder(self, self.encoder(source, batch.source_layout), batch.source_layout)

    def alignment(self, batch: PairBatch) -> Tensor:
        """Return the mean over the heads of the last layer's attention to the source."""
        y, source = self.embed(batch)
        memory = self.encoder(source, batch.source_layout)
        layers: list[Any] = list(self.decoder.layers)
        y = through_layers(layers[:-1], y, batch.target_layout, memory, batch.source_layout)
        y = layers[-1].self_attention(y, batch.target_layout, causal=True)
        attention = layers[-1].cross_attention
        layouts = batch.target_layout, batch.source_layout
        weights = attention.weights(y, attention.key_value(memory), *layouts, self.shape.heads)
        return weights[0].mean(0)

    def stages(self) -> Stages:
        """Cut between the layers. Every stage hands on the target, the source and any loss."""

        def encode(modules: list[nn.Module], batch: PairBatch, y: Tensor, x: Tensor) -> Hidden:
            layer, norm = modules
            return y, norm(layer(x, batch.source_layout))

        def decode(layer: Any, batch: PairBatch, *hidden: Tensor) -> Hidden:
            y, memory, *losses = hidden
            if batch.alignment is not None and not losses:  # this is the first layer
                y, loss = layer.guided(batch, y, memory)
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
        self.paired_sinusoids = settings.positions == "paper"

    def forward(self, ids: Ids, times: Indices) -> Tensor:
        """Map (positions,) to (positions, width)."""
        x = self.tokens(ids) * self.shape.width**0.5
        if not self.shape.rotary:
            x = plus_sinusoids(x, times, self.paired_sinusoids)
        return self.norm(dropout(x, self.shape.dropout, self.training))


class Encoder(nn.Module):
    """A stack of encoder layers, which ends in a norm if they begin with theirs."""

    def __init__(self, shape: BlockShape, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(EncoderLayer(shape) for _ in range(layers))
        self.norm = shape.norm(shape.pre_norm)

    def forward(self, x: Tensor, layout: RowMajor) -> Tensor:
        return self.norm(through_layers(self.layers, x, layout))


class DecoderLayer(nn.Module):
    """Attention to the target so far, attention to the source, and the feed-forward block."""

    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        self.self_attention = SelfAttention(shape)
        self.cross_attention = CrossAttention(shape)
        self.feed_forward = FeedForward(shape)

    def forward(self, y: Tensor, targets: RowMajor, memory: Tensor, sources: RowMajor) -> Tensor:
        y = self.self_attention(y, targets, causal=True)
        keys_values = self.cross_attention.key_value(memory)
        return self.feed_forward(self.cross_attention(y, keys_values, targets, sources))

    def guided(self, batch: PairBatch, y: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Do the same, and also return the alignment loss of the first head."""
        assert batch.alignment is not None
        y = self.self_attention(y, batch.target_layout, causal=True)
        inputs = y, self.cross_attention.key_value(memory), batch.target_layout, batch.source_layout
        output = self.feed_forward(self.cross_attention(*inputs))
        weights = self.cross_attention.weights(*inputs, heads=1)[:, 0].to(y.dtype)
        return output, alignment_loss(weights, batch.alignment)

    def step(
        self,
        y: Tensor,
        cache: Tensor,
        places: Indices,
        memory: Tensor,
        targets: RowMajor,
        sources: RowMajor,
    ) -> Tensor:
        """Take one new position of each hypothesis. `memory` is the source's keys and values."""
        y = self.self_attention.step(y, cache, places)
        return self.feed_forward(self.cross_attention(y, memory, targets, sources))

    def for_search(self, y: Tensor) -> Any:
        """Return what takes `step` fastest. The compiled layer works on only one thread."""
        shape = self.feed_forward.shape
        has_whole_blocks = shape.width // shape.heads % VECTOR_WIDTH == 0
        if not (compiles(y) and has_whole_blocks and torch.get_num_threads() == 1):
            return self
        from seqloom.kernels.cpu.decoder_step import CompiledLayer  # slow to import

        return CompiledLayer(self.self_attention, self.cross_attention, self.feed_forward)


class Decoder(nn.Module):
    """A stack of decoder layers, which ends in a norm if they begin with theirs."""

    def __init__(self, shape: BlockShape, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecoderLayer(shape) for _ in range(layers))
        self.norm = shape.norm(shape.pre_norm)

    def forward(self, batch: PairBatch, y: Tensor, memory: Tensor) -> Hidden:
        """Return the output and, for a batch with an alignment, the first layer's loss."""
        layers: list[Any] = list(self.layers)
        losses = []
        if batch.alignment is not None:
            y, *losses = layers.pop(0).guided(batch, y, memory)
        y = through_layers(layers, y, batch.target_layout, memory, batch.source_layout)
        return self.norm(y), *losses


class CachedDecoder:
    """Decodes a token at a time, as a `DecoderStep`.

    Keys and values are not reordered at each step. Each hypothesis lists the places of its own,
    most of which it shares with others. A place that none lists any more is used again.
    """

    def __init__(self, model: Transformer, memory: Tensor, sources: RowMajor) -> None:
        self.model = model
        self.sources = sources
        layers: list[Any] = list(model.decoder.layers)
        self.layers = [layer.for_search(memory) for layer in layers]
        self.memories = [layer.cross_attention.key_value(memory) for layer in layers]
        self.caches = [memory.new_empty(0, 2 * model.shape.width) for _ in self.layers]
        """Each layer's keys and values of self-attention, as (places, 2 x width)."""
        self.places = np.empty((len(sources.lengths), 0), np.int64)
        """Each hypothesis's places in the caches, as (hypotheses, length)."""

    def __call__(self, tokens: Ids, parents: Indices, owners: Indices) -> Tensor:
        y = self.model.target_embedding(tokens, np.full(len(tokens), self.places.shape[1]))
        earlier = self.places[parents]
        self.places = np.column_stack([earlier, self._free_places(earlier)])
        by_sentence = RowMajor(np.bincount(owners, minlength=len(self.sources.lengths)))
        for layer, cache, memory in zip(self.layers, self.caches, self.memories, strict=True):
            y = layer.step(y, cache, self.places, memory, by_sentence, self.sources)
        return self.model.decoder.norm(y)

    def _free_places(self, taken: Indices) -> Indices:
        """Find a place for each row of `taken` that no row lists. The caches grow if need be."""
        size = len(self.caches[0])
        is_free = np.ones(size + len(taken), dtype=bool)
        is_free[taken] = False
        places = np.flatnonzero(is_free)[: len(taken)]
        if places[-1] >= size:
            for layer, cache in enumerate(self.caches):
                self.caches[layer] = F.pad(cache, (0, 0, 0, size // 8 + len(taken)))
        return places
