"""The LSTM language model of Zaremba, Sutskever and Vinyals (2014)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqloom.data.layout import Floats
from seqloom.kernels.cpu.lstm import advance_one_step
from seqloom.kernels.cpu.products import frozen_linear
from seqloom.nn.layers import Embedding, Linear, OutputProjection, normal_matrix
from seqloom.nn.recurrent import RecurrentStack
from seqloom.nn.stages import Stage, Stages, State
from seqloom.tasks.language.corpus import TokenBatch
from seqloom.tasks.language.settings import WordModelSettings

_STD = 0.05
_ZIPF_SHIFT = 3.0  # Mandelbrot's correction, without which the first few would be too common


class WordModel(nn.Module):
    """An embedding, a stack of LSTMs and an output layer, which may be the embedding again."""

    def __init__(self, words: int, settings: WordModelSettings) -> None:
        super().__init__()
        width = settings.width
        embedding = settings.embedding or width
        # The order in which the weights are drawn is part of what a seed means.
        vectors = normal_matrix(words, embedding, _STD)
        narrows = settings.tied and embedding != width
        projection = Linear(width, embedding, bias=False) if narrows else nn.Identity()

        self.embedding = Embedding(vectors, settings.dropout if settings.embedding_dropout else 0.0)
        self.layers = RecurrentStack(settings.layers, embedding, width, dropout=settings.dropout)
        self.projection = projection
        self.output = OutputProjection(
            vectors if settings.tied else normal_matrix(words, width, _STD)
        )
        if settings.zipf_start:
            self.output.bias = nn.Parameter(_zipf_logits(words))

    def forward(self, batch: TokenBatch, state: State | None = None) -> tuple[Tensor, State]:
        """Return what `output` predicts each next word from, a row a position, and the state."""
        x = self.embedding(batch.inputs)  # (positions, embedding)
        outputs, state = self.layers(x, batch.layout, state)  # each (positions, width)
        return self.projection(outputs[-1]), state

    def stages(self) -> Stages:
        return Stages(
            first=Stage([self.embedding], lambda batch: self.embedding(batch.inputs)),
            layers=self.layers.stages(),
            last=Stage([self.projection, self.output], lambda _, x: self.projection(x)),
            width=self.layers.output_size,
            runs_forward_in_time=True,
        )


class WordReader:
    """Reads one word more, on arrays and with frozen weights. `WordModel` is the reference."""

    def __init__(self, model: WordModel) -> None:
        layers: list[Any] = list(model.layers)
        self._vectors = model.embedding.weight.numpy(force=True)
        self._layers = [
            (frozen_linear(x.lstm.incoming, x.lstm.bias), frozen_linear(x.lstm.recurrent))
            for x in layers
        ]
        linears: list[Any] = [model.projection, model.output]
        self._outputs = [frozen_linear(x.weight, x.bias) for x in linears if hasattr(x, "weight")]

    def read(self, word: int, state: State) -> Floats:
        """Return the logits of the next word, and advance the state in place."""
        x = self._vectors[word : word + 1]
        for (incoming, recurrent), own in zip(self._layers, state.values(), strict=True):
            output, cell = own.numpy().reshape(2, 1, -1)
            advance_one_step.compiled(recurrent(output, incoming(x)), cell, cell, output, None)
            x = output
        for linear in self._outputs:
            x = linear(x)
        return x[0]


def _zipf_logits(words: int) -> Tensor:
    """The vocabulary has the commonest words first, and the frequency of the nth goes as 1 / n."""
    logits = -np.log(np.arange(words) + _ZIPF_SHIFT)
    return torch.from_numpy(logits - logits.mean()).float()
