"""A published encoder and decoder, which differ from our own in their positions and their start."""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.layout import Ids, Indices
from seqloom.kernels.cpu.dropout import dropout
from seqloom.kernels.cpu.rotation import length_for
from seqloom.kernels.devices import kept_on, take
from seqloom.nn.layers import Embedding, OutputProjection, normal_matrix
from seqloom.nn.transformer import Decoder, Encoder
from seqloom.nn.transformer_blocks import BlockShape
from seqloom.search.beam import DecoderStep
from seqloom.tasks.translation.corpus.pairs import PairBatch
from seqloom.tasks.translation.models.transformer import Transformer
from seqloom.tasks.translation.published.architecture import Architecture
from seqloom.tasks.translation.settings import TransformerModelSettings

_ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "swish": F.silu,
}


class PublishedTransformer(Transformer):
    def __init__(
        self, tokens: int, settings: TransformerModelSettings, architecture: Architecture
    ) -> None:
        nn.Module.__init__(self)
        is_t5 = architecture.family == "t5"
        self.shape = shape = BlockShape.of(
            settings,
            pre_norm=settings.norm == "pre",
            attention_bias=not is_t5,
            activation=_ACTIVATIONS[architecture.activation],
            epsilon=architecture.epsilon,
            rms=is_t5,
            gated=architecture.is_gated,
            head_size=architecture.head_size,
            buckets=architecture.buckets,
            farthest=architecture.farthest,
        )
        words = normal_matrix(tokens, shape.width, 1)
        self.source_embedding = PublishedEmbedding(words, shape, architecture)
        self.target_embedding = PublishedEmbedding(words, shape, architecture)
        self.encoder = Encoder(shape, settings.layers)
        self.decoder = Decoder(shape, architecture.decoder_layers)
        output = words if settings.tied else normal_matrix(tokens, shape.width, 1)
        self.output = OutputProjection(output, bias=architecture.family == "marian")

    def start_decoding(self, batch: PairBatch) -> DecoderStep:
        """The decoder first reads the batch's own inputs: a start token, and perhaps a language."""
        step = super().start_decoding(batch)
        sentences = np.arange(len(batch.source_layout.lengths))
        prompt = list(batch.inputs.reshape(len(sentences), -1).T)
        while len(prompt) > 1:
            step(prompt.pop(0), sentences, sentences)

        def go_on(tokens: Ids, parents: Indices, owners: Indices) -> Tensor:
            return step(prompt.pop()[owners] if prompt else tokens, parents, owners)

        return go_on


class PublishedEmbedding(nn.Module):
    """Token vectors, plus sinusoids unless attention has biases by distance."""

    def __init__(self, weight: nn.Parameter, shape: BlockShape, architecture: Architecture) -> None:
        super().__init__()
        self.tokens = Embedding(weight)
        self.shape = shape
        self.scale = shape.width**0.5 if architecture.scales_words else 1.0
        self.family = architecture.family

    def forward(self, ids: Ids, times: Indices) -> Tensor:
        x = self.tokens(ids) * self.scale
        if not self.shape.buckets:
            table = kept_on(x.device, _sinusoids, length_for(times), self.shape.width, self.family)
            x = x + take(table, times)
        return dropout(x, self.shape.dropout, self.training)

    def positions(self, length: int) -> NDArray[np.float32]:
        return _sinusoids(length, self.shape.width, self.family)


def _sinusoids(length: int, width: int, family: str) -> NDArray[np.float32]:
    """The sines come before the cosines. M2M-100 counts from 2, and spaces its waves otherwise."""
    half = width // 2
    first, slowest = (0, half) if family == "marian" else (2, half - 1)
    angles = np.outer(first + np.arange(length), 10_000 ** (-np.arange(half) / slowest))
    return np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
