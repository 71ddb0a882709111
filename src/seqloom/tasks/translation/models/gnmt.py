"""GNMT (Wu et al., 2016): an LSTM encoder and decoder, with attention from its first layer."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqloom.data.layout import Ids, Indices, TimeMajor
from seqloom.kernels.cpu.dropout import dropout
from seqloom.kernels.devices import take
from seqloom.nn.layers import Embedding, OutputProjection
from seqloom.nn.lstm import LSTMLayer
from seqloom.nn.recurrent import RecurrentLayer
from seqloom.nn.stages import Hidden, Stage, Stages, output_of
from seqloom.tasks.translation.corpus.pairs import PairBatch
from seqloom.tasks.translation.models.base import EncoderDecoder, embedding_matrices
from seqloom.tasks.translation.models.gnmt_attention import AttentionLayer
from seqloom.tasks.translation.settings import GNMTModelSettings


class GNMT(EncoderDecoder):
    """Each decoder layer starts from the final state of the encoder layer at its height."""

    layout = TimeMajor

    def __init__(self, tokens: int, settings: GNMTModelSettings) -> None:
        super().__init__()
        self.width = width = settings.width
        self.has_shortcut = settings.shortcut
        source, target, output = embedding_matrices(tokens, width, 0.3, settings.tied)
        embedding_dropout = settings.dropout if settings.embedding_dropout else 0.0
        self.source_embedding = Embedding(source, embedding_dropout)
        self.target_embedding = Embedding(target, embedding_dropout)
        self.encoder = Encoder(settings)
        self.decoder = Decoder(settings)
        self.output = OutputProjection(output)
        for module in self.modules():
            if isinstance(module, LSTMLayer):
                module.bias.data[width : 2 * width] = 1  # the forget gate starts open

    def forward(self, batch: PairBatch) -> Tensor | Hidden:
        """Return the decoder's output, as (target positions, width), and any alignment loss."""
        y, source = self.embed(batch)
        encoded, states = self.encode(source, batch.source_layout)
        y, contexts, *losses = self.decoder.attention_layer(batch, y, encoded, states[0])
        for layer, state in zip(self.decoder.layers, states[1:], strict=True):
            y = layer(y, contexts, state, batch.target_layout)
        return output_of((self.with_shortcut(y, contexts), *losses))

    def embed(self, batch: PairBatch) -> tuple[Tensor, Tensor]:
        """Embed the decoder's input and the source, each as (its positions, width)."""
        return self.target_embedding(batch.inputs), self.source_embedding(batch.source)

    def encode(self, source: Tensor, layout: TimeMajor) -> tuple[Tensor, list[Tensor]]:
        encoded, states = self.encoder(source, layout)
        return self.with_shortcut(encoded, source), states

    def with_shortcut(self, output: Tensor, earlier: Tensor) -> Tensor:
        return output + earlier if self.has_shortcut else output

    def start_decoding(self, batch: PairBatch) -> "StepwiseDecoder":
        encoded, states = self.encode(self.source_embedding(batch.source), batch.source_layout)
        return StepwiseDecoder(self, encoded, states, batch.source_layout)

    def alignment(self, batch: PairBatch) -> Tensor:
        target, source = self.embed(batch)
        encoded, states = self.encode(source, batch.source_layout)
        layer = self.decoder.attention_layer
        queries, *_ = layer(batch, target, encoded, states[0])
        return layer.weights(batch, queries, encoded)[0]

    def stages(self) -> Stages:
        """Cut between the layers.

        Every stage hands on the target, and then the source or its contexts. After those come the
        embedded source while the shortcut needs it, the encoder's final states that the decoder has
        yet to start from, and any loss.
        """

        def embed(batch: PairBatch) -> Hidden:
            y, x = self.embed(batch)
            return (y, x, x.clone()) if self.has_shortcut else (y, x)

        def encode(layer: nn.Module, batch: PairBatch, *hidden: Tensor) -> Hidden:
            y, x, *rest = hidden
            x, final = layer(x, batch.source_layout)
            return y, x, *rest, final

        def attend_to_source(batch: PairBatch, *hidden: Tensor) -> Hidden:
            y, x, *rest = hidden
            if self.has_shortcut:
                x = x + rest.pop(0)
            y, contexts, *losses = self.decoder.attention_layer(batch, y, x, rest[0])
            return y, contexts, *rest[1:], *losses

        def decode(layer: nn.Module, batch: PairBatch, *hidden: Tensor) -> Hidden:
            y, contexts, state, *rest = hidden
            return layer(y, contexts, state, batch.target_layout), contexts, *rest

        def finish(_: PairBatch, y: Tensor, contexts: Tensor, *losses: Tensor) -> Hidden:
            return self.with_shortcut(y, contexts), *losses

        return Stages(
            first=Stage([self.source_embedding, self.target_embedding], embed),
            layers=[
                *(Stage([layer], partial(encode, layer)) for layer in self.encoder.layers),
                Stage([self.decoder.attention_layer], attend_to_source),
                *(Stage([layer], partial(decode, layer)) for layer in self.decoder.layers),
            ],
            last=Stage([self.output], finish),
            width=2 * self.width * (len(self.encoder.layers) + 1),
        )


class EncoderLayer(RecurrentLayer):
    """A recurrent layer that may add its input to its output."""

    def __init__(self, input_size: int, settings: GNMTModelSettings, height: int) -> None:
        is_bidirectional = height < settings.bidirectional
        super().__init__(
            input_size, settings.width, settings.dropout, bidirectional=is_bidirectional
        )
        self.residual = settings.residual and height > settings.bidirectional

    def forward(
        self, x: Tensor, layout: TimeMajor, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        output, state = super().forward(x, layout, state)
        return x + output if self.residual else output, state


class Encoder(nn.Module):
    """A stack of LSTMs, of which the lowest read both ways."""

    def __init__(self, settings: GNMTModelSettings) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        input_size = settings.width
        for height in range(settings.layers):
            layer = EncoderLayer(input_size, settings, height)
            self.layers.append(layer)
            input_size = layer.output_size

    def forward(self, x: Tensor, layout: TimeMajor) -> tuple[Tensor, list[Tensor]]:
        """Return (source positions, width), and each layer's state as (sentences, 2 x width)."""
        final_states = []
        for layer in self.layers:
            x, final = layer(x, layout)
            final_states.append(final)
        return x, final_states


class DecoderLayer(nn.Module):
    """An LSTM that reads the layer below beside the attention's context."""

    def __init__(self, settings: GNMTModelSettings) -> None:
        super().__init__()
        self.lstm = LSTMLayer(2 * settings.width, settings.width)
        self.dropout = settings.dropout
        self.residual = settings.residual

    def forward(self, y: Tensor, contexts: Tensor, state: Tensor, layout: TimeMajor) -> Tensor:
        output, _ = self.lstm(torch.cat([y, contexts], dim=1), layout, state)
        output = dropout(output, self.dropout, self.training)
        return y + output if self.residual else output

    def step(self, y: Tensor, context: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        output, state = self.lstm.step(torch.cat([y, context], dim=1), state)
        return y + output if self.residual else output, state


class Decoder(nn.Module):
    """A layer that attends to the source, and above it layers that all see its contexts."""

    def __init__(self, settings: GNMTModelSettings) -> None:
        super().__init__()
        self.attention_layer = AttentionLayer(settings.width)
        self.layers = nn.ModuleList(DecoderLayer(settings) for _ in range(settings.layers - 1))


class StepwiseDecoder:
    """Decodes a token at a time, as a `DecoderStep`. It has a row of state for each hypothesis."""

    def __init__(
        self, model: GNMT, encoded: Tensor, states: list[Tensor], sources: TimeMajor
    ) -> None:
        sentences = len(sources.lengths)
        self.model = model
        self.layers: list[Any] = list(model.decoder.layers)
        self.memory = model.decoder.attention_layer.memory_of(
            encoded, sources, np.arange(sentences)
        )
        self.context = encoded.new_zeros(sentences, encoded.shape[1])
        self.states = states

    def __call__(self, tokens: Ids, parents: Indices, owners: Indices) -> Tensor:
        states = [take(state, parents) for state in self.states]
        y = self.model.target_embedding(tokens)
        y, self.context, states[0] = self.model.decoder.attention_layer.step(
            y, take(self.context, parents), states[0], self.memory, owners
        )
        for height, layer in enumerate(self.layers, 1):
            y, states[height] = layer.step(y, self.context, states[height])
        self.states = states
        return self.model.with_shortcut(y, self.context)
