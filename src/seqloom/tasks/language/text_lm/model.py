"""The causal Transformer of `text-lm`."""

from functools import partial

from torch import Tensor, nn

from seqloom.data.layout import Ids, Indices, RowMajor
from seqloom.kernels.cpu.dropout import dropout
from seqloom.kernels.cpu.rotation import wavelengths_of
from seqloom.nn.layers import Embedding, OutputProjection, normal_matrix
from seqloom.nn.stages import Stage, Stages
from seqloom.nn.transformer import compiled_layers
from seqloom.nn.transformer_blocks import (
    BlockShape,
    FeedForward,
    SelfAttention,
    start_as_identity,
    through_layers,
)
from seqloom.tasks.language.settings import TextModelSettings
from seqloom.tasks.language.text_lm.windows import WindowBatch


class TextModel(nn.Module):
    """An embedding, a stack of pre-norm layers, and the embedding again as the output layer."""

    def __init__(self, tokens: int, settings: TextModelSettings) -> None:
        super().__init__()
        self.shape = shape = BlockShape.of(settings, pre_norm=True, rotary=True)
        self.context = settings.context
        self.key_heads, self.wavelengths = shape.heads, wavelengths_of(shape.width // shape.heads)
        self.activation = "relu"
        self.embedding_scale = shape.width**0.5
        vectors = normal_matrix(tokens, shape.width, 1 / self.embedding_scale)
        self.embedding = Embedding(vectors)
        self.layers = nn.ModuleList(CausalLayer(shape) for _ in range(settings.layers))
        self.norm = shape.norm()
        self.output = OutputProjection(vectors, bias=False)
        start_as_identity(self)

    def forward(self, batch: WindowBatch) -> Tensor:
        """Return what `output` predicts each next token from, as (positions, width)."""
        x = self.embed(batch.inputs, batch.layout.times)
        if compiled := compiled_layers(self, x, causal=True):
            return compiled(x, batch.layout)
        return self.norm(through_layers(self.layers, x, batch.layout))

    def embed(self, ids: Ids, times: Indices) -> Tensor:
        x = self.embedding(ids) * self.embedding_scale
        return dropout(x, self.shape.dropout, self.training)

    @property
    def kept_width(self) -> int:
        """How many numbers a token's keys and values have in a layer."""
        return 4 * self.key_heads * len(self.wavelengths)

    def first_modules(self) -> list[nn.Module]:
        return [self.embedding]

    def stages(self) -> Stages:
        def run(layer: nn.Module, batch: WindowBatch, x: Tensor) -> Tensor:
            return layer(x, batch.layout)

        return Stages(
            first=Stage(self.first_modules(), lambda x: self.embed(x.inputs, x.layout.times)),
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

    def forward(self, x: Tensor, layout: RowMajor) -> Tensor:
        return self.feed_forward(self.attention(x, layout, causal=True))
