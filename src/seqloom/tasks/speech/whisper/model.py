"""Whisper: two convolutions, and a Transformer with learned positions.

It is put together from our own blocks, as the module of transformers takes nothing but 30 seconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.dataset import Batch
from seqloom.data.layout import Ids, Indices, RowMajor
from seqloom.kernels.cpu.dropout import dropout
from seqloom.kernels.devices import take, to_device
from seqloom.nn.layers import Embedding, Linear, OutputProjection, normal_matrix
from seqloom.nn.stages import Hidden, Stage, Stages, State
from seqloom.nn.transformer import CachedDecoder, Decoder, Encoder
from seqloom.nn.transformer_blocks import BlockShape
from seqloom.tasks.speech.features import Features
from seqloom.tasks.speech.whisper.settings import STEP_FRAMES, WhisperModelSettings

TAPS = 3


@dataclass(frozen=True)
class Sounds:
    """Prepared frames, one utterance after another. Each is a whole number of steps."""

    frames: Features
    layout: RowMajor
    """That of the steps."""

    @classmethod
    def of(cls, utterances: Sequence[Features]) -> "Sounds":
        return cls(
            np.concatenate(utterances), RowMajor([len(x) // STEP_FRAMES for x in utterances])
        )


@dataclass(frozen=True)
class WhisperBatch(Batch):
    sounds: Sounds
    inputs: Ids
    """What the decoder reads."""
    layout: RowMajor
    scored: Indices
    """The places of that whose next token is learned."""
    targets: Ids


class Whisper(nn.Module):
    def __init__(self, tokens: int, bins: int, settings: WhisperModelSettings) -> None:
        super().__init__()
        self.shape = shape = BlockShape.of(
            settings, pre_norm=True, attention_bias=True, activation=F.gelu
        )
        self.front = Front(bins, settings)
        self.encoder = Encoder(shape, settings.layers)
        self.embedding = TokenEmbedding(tokens, settings)
        self.decoder = Decoder(shape, settings.decoder_layers)
        self.output = OutputProjection(self.embedding.tokens.weight, bias=False)

    def forward(self, batch: WhisperBatch, state: State | None = None) -> tuple[Tensor, State]:
        """Return what `output` predicts each next token from. There is no state."""
        y, x = self._embed(batch)
        sources = batch.sounds.layout
        return self.decoder(y, batch.layout, self.encoder(x, sources), sources), {}

    def start_decoding(self, sounds: Sounds) -> CachedDecoder:
        memory = self.encoder(self.front(sounds), sounds.layout)
        return CachedDecoder(self.embedding, self.decoder, memory, sounds.layout)

    def alignment(
        self,
        decoder: CachedDecoder,
        inputs: Ids,
        layout: RowMajor,
        heads: Sequence[tuple[int, int]],
    ) -> tuple[Tensor, Tensor]:
        """Read whole texts of the sounds that a decoder has. Return what `forward` does, and the
        mean attention of those heads as (texts, tokens, steps)."""
        y = self.embedding(inputs, layout.times)
        attention = []
        layers: list[Any] = list(self.decoder.layers)
        for number, (layer, memory) in enumerate(zip(layers, decoder.memories, strict=True)):
            own = [head for its_layer, head in heads if its_layer == number]
            y, weights = layer.attending(
                y, layout, memory, decoder.sources, max(own, default=0) + 1
            )
            attention += [weights[:, head] for head in own]
        return self.decoder.norm(y), torch.stack(attention).mean(0)

    def stages(self) -> Stages:
        """Cut between the layers. Every stage hands on the text and the sound."""

        def encode(modules: list[nn.Module], batch: WhisperBatch, y: Tensor, x: Tensor) -> Hidden:
            return y, modules[1](modules[0](x, batch.sounds.layout))

        def decode(layer: nn.Module, batch: WhisperBatch, y: Tensor, memory: Tensor) -> Hidden:
            return layer(y, batch.layout, memory, batch.sounds.layout), memory

        *lower, top = self.encoder.layers
        parts = [*([layer, nn.Identity()] for layer in lower), [top, self.encoder.norm]]
        layers = [Stage(modules, partial(encode, modules)) for modules in parts]
        layers += [Stage([layer], partial(decode, layer)) for layer in self.decoder.layers]
        return Stages(
            first=Stage([self.front, self.embedding], self._embed),
            layers=layers,
            last=Stage([self.decoder.norm, self.output], lambda _, y, __: self.decoder.norm(y)),
            width=self.shape.width,
        )

    def _embed(self, batch: WhisperBatch) -> tuple[Tensor, Tensor]:
        return self.embedding(batch.inputs, batch.layout.times), self.front(batch.sounds)


class Front(nn.Module):
    """Two convolutions of three taps, of which the second halves the rate, and the positions."""

    is_tuned: Tensor

    def __init__(self, bins: int, settings: WhisperModelSettings) -> None:
        super().__init__()
        width = settings.width
        self.first = Linear(TAPS * bins, width)
        self.second = Linear(TAPS * width, width)
        self.positions = normal_matrix(settings.positions, width, 0.02).requires_grad_(False)
        self.dropout = settings.dropout
        # Until its first update the model needs its sound padded. This travels with the weights.
        self.register_buffer("is_tuned", torch.zeros(()))

    def forward(self, sounds: Sounds) -> Tensor:
        """Return (steps, width)."""
        x = to_device(sounds.frames, self.positions.device).to(self.positions.dtype)
        frames = RowMajor(STEP_FRAMES * sounds.layout.lengths)
        x = F.gelu(self.first(torch.cat([_shifted(x, frames, 1), x, _shifted(x, frames, -1)], 1)))
        before = _shifted(x[1::2], sounds.layout, 1)
        x = F.gelu(self.second(torch.cat([before, x.view(len(before), -1)], 1)))
        return dropout(x + take(self.positions, sounds.layout.times), self.dropout, self.training)


class TokenEmbedding(nn.Module):
    def __init__(self, tokens: int, settings: WhisperModelSettings) -> None:
        super().__init__()
        self.tokens = Embedding(normal_matrix(tokens, settings.width, 0.02))
        self.positions = Embedding(normal_matrix(settings.context, settings.width, 0.02))
        self.dropout = settings.dropout

    def forward(self, ids: Ids, times: Indices) -> Tensor:
        return dropout(self.tokens(ids) + self.positions(times), self.dropout, self.training)


def _shifted(x: Tensor, layout: RowMajor, places: int) -> Tensor:
    """Give each position the row that many before it in its own sequence, or else zeros."""
    origins = layout.times - places
    is_inside = (origins >= 0) & (origins < layout.lengths[layout.rows])
    return x.roll(places, 0) * to_device(is_inside[:, None], x.device)
