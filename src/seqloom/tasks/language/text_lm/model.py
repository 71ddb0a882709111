"""The causal Transformer of `text-lm`, and its loss."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from seqloom.data.layout import Ids, RowMajor
from seqloom.kernels.cpu.dropout import dropout
from seqloom.kernels.devices import take
from seqloom.kernels.loss import Loss
from seqloom.nn.layers import Embedding, OutputProjection, normal_matrix
from seqloom.nn.stages import Stage, Stages, State
from seqloom.nn.transformer_blocks import (
    BlockShape,
    FeedForward,
    SelfAttention,
    start_as_identity,
    through_layers,
)
from seqloom.parallel.lanes import Lanes
from seqloom.parallel.micro_batches import Sums
from seqloom.settings.schema import Flat
from seqloom.tasks.language.settings import TextModelSettings
from seqloom.tasks.language.text import unigram_loss
from seqloom.tasks.language.text_lm.windows import PackedText, WindowBatch
from seqloom.training.task import Metrics, Task, bits, perplexity


class TextModel(nn.Module):
    """An embedding, a stack of pre-norm layers, and the embedding again as the output layer."""

    def __init__(self, tokens: int, settings: TextModelSettings) -> None:
        super().__init__()
        self.shape = shape = BlockShape.of(settings, pre_norm=True, rotary=True)
        self.context = settings.context
        self.embedding_scale = shape.width**0.5
        vectors = normal_matrix(tokens, shape.width, 1 / self.embedding_scale)
        self.embedding = Embedding(vectors)
        self.layers = nn.ModuleList(CausalLayer(shape) for _ in range(settings.layers))
        self.norm = shape.norm()
        self.output = OutputProjection(vectors, bias=False)
        start_as_identity(self)

    def forward(self, batch: WindowBatch) -> Tensor:
        """Return what `output` predicts each next token from, as (positions, width)."""
        return self.norm(through_layers(self.layers, self.embed(batch.inputs), batch.layout))

    def embed(self, ids: Ids) -> Tensor:
        x = self.embedding(ids) * self.embedding_scale
        return dropout(x, self.shape.dropout, self.training)

    def stages(self) -> Stages:
        def run(layer: nn.Module, batch: WindowBatch, x: Tensor) -> Tensor:
            return layer(x, batch.layout)

        return Stages(
            first=Stage([self.embedding], lambda batch: self.embed(batch.inputs)),
            layers=[Stage([layer], partial(run, layer)) for layer in self.layers],
            last=Stage([self.norm, self.output], lambda _, x: self.norm(x)),
            width=self.shape.width,
        )


class CausalLayer(nn.Module):
    """Attention to the text so far, and then the feed-forward block."""

    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        self.attention = SelfAttention(shape)
        self.feed_forward = FeedForward(shape)

    def forward(self, x: Tensor, layout: RowMajor, cache: Tensor | None = None) -> Tensor:
        return self.feed_forward(self.attention(x, layout, causal=True, cache=cache))


class CachedReader:
    """Reads one text bit by bit, and keeps each layer's keys and values.

    When the context is full, it starts again from the last half of it.
    """

    def __init__(self, model: TextModel) -> None:
        self.model = model
        self.tokens: list[int] = []
        size = model.context, 2 * model.shape.width
        self.caches = [model.output.weight.new_empty(size) for _ in model.layers]

    def read(self, tokens: Sequence[int]) -> Tensor:
        """Return the (vocabulary,) logits of the token after these."""
        model = self.model
        layers: list[Any] = list(model.layers)
        self.tokens += tokens
        if len(tokens) == 1 and len(self.tokens) <= model.context:
            places = np.arange(len(self.tokens))[None]
            x = model.embed(np.array(tokens))
            for layer, cache in zip(layers, self.caches, strict=True):
                x = layer.feed_forward(layer.attention.step(x, cache, places))
        else:
            if len(self.tokens) > model.context:
                del self.tokens[: -(model.context // 2)]
            layout = RowMajor([len(self.tokens)])
            x = model.embed(np.array(self.tokens))
            for layer, cache in zip(layers, self.caches, strict=True):
                x = layer(x, layout, cache)
        return model.output(model.norm(x[-1:]))[0]


class TextTask(Task[TextModel]):
    """Predicts each next token."""

    def __init__(self, model: TextModel, lines_apart: bool | str = False) -> None:
        super().__init__(model)
        self._lines_apart = lines_apart

    def calibrate(self, valid: PackedText, lanes: Lanes) -> Flat:
        whole = replace(valid.text, examples=valid.text.corpora.index)
        has_single_lines = 1 < len(whole.first_lines_of_documents()) == len(whole.examples.items)
        return (
            {"decode.lines_apart": True} if has_single_lines and self._lines_apart == "auto" else {}
        )

    def loss(self, batch: WindowBatch, state: State) -> tuple[Sums, State]:
        return self.criterion(self.model(batch), batch), {}

    def criterion(self, output: Tensor, batch: WindowBatch) -> Sums:
        return {"loss": self.cross_entropy(output, batch).total}

    def cross_entropy(self, output: Tensor, batch: WindowBatch) -> Loss:
        scored = output if len(batch.scored) == len(output) else take(output, batch.scored)
        return self.model.output.cross_entropy(scored, batch.targets)

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        return super().metrics(sums) | {
            "perplexity": perplexity(sums["loss"] / sums["tokens"]),
            "bits_per_byte": bits(sums["loss"] / sums["bytes"]),
        }

    def baselines(self, train: PackedText, valid: PackedText) -> Metrics:
        return {"unigram_loss": unigram_loss(train.text, valid.text)}
