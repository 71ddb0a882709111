"""GPT-2, Llama and Qwen, made of our blocks.

Queries, keys and values come from one product, and so do a gate and what it gates. `names` maps
the weights to those of transformers, whose modules are the reference.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.layout import Ids, Indices, PrefixTree, RowMajor
from seqloom.kernels.cpu.dropout import dropout
from seqloom.kernels.devices import take
from seqloom.nn.layers import Embedding, Linear, OutputProjection, RMSNorm, normal_matrix
from seqloom.nn.positions import spread
from seqloom.nn.transformer_blocks import Attention, BlockShape, FeedForward
from seqloom.tasks.language.settings import TextModelSettings
from seqloom.tasks.language.text_lm.model import TextModel
from seqloom.tasks.language.text_lm.published.architecture import Architecture
from seqloom.tasks.language.text_lm.windows import WindowBatch


class PublishedModel(TextModel):
    def __init__(self, architecture: Architecture, settings: TextModelSettings) -> None:
        nn.Module.__init__(self)
        is_gpt2 = architecture.is_gpt2
        self.shape = shape = BlockShape.of(
            settings,
            pre_norm=True,
            attention_bias=is_gpt2 or architecture.attention_bias,
            activation=partial(F.gelu, approximate="tanh") if is_gpt2 else F.silu,
            epsilon=architecture.epsilon,
            rms=not is_gpt2,
            gated=not is_gpt2,
            head_size=architecture.head_size,
        )
        self.context = settings.context
        self.key_heads, self.wavelengths = architecture.key_heads, architecture.wavelengths
        self.activation = "gelu_new" if is_gpt2 else "swiglu"
        self.embedding_scale = 1.0
        self.norm = shape.norm()  # a model's first weight tells the type that it computes in
        words = normal_matrix(architecture.tokens, shape.width, 1)
        self.embedding = Embedding(words)
        self.positions = None
        if is_gpt2:
            self.positions = Embedding(normal_matrix(architecture.positions, shape.width, 1))
        self.layers = nn.ModuleList(Layer(shape, architecture) for _ in range(settings.layers))
        output = words if architecture.is_tied else normal_matrix(len(words), shape.width, 1)
        self.output = OutputProjection(output, bias=False)

    def forward(self, batch: WindowBatch) -> Tensor:
        """What sequences begin with alike, such as a system prompt, is computed once."""
        tree = PrefixTree(batch.inputs, batch.layout)
        x = self.embed(batch.inputs[tree.firsts], batch.layout.times[tree.firsts])
        for layer in self.layers:
            x = layer(x, batch.layout, tree)
        return take(self.norm(x), tree.nodes)

    def embed(self, ids: Ids, times: Indices) -> Tensor:
        x = self.embedding(ids)
        x = x + self.positions(times) if self.positions else x
        return dropout(x, self.shape.dropout, self.training)

    def first_modules(self) -> list[nn.Module]:
        return [self.embedding, self.positions] if self.positions else [self.embedding]


class Layer(nn.Module):
    def __init__(self, shape: BlockShape, architecture: Architecture) -> None:
        super().__init__()
        self.attention = GroupedAttention(shape, architecture)
        self.feed_forward = FeedForward(shape)

    def forward(self, x: Tensor, layout: RowMajor, tree: PrefixTree | None = None) -> Tensor:
        """`x` has a row for each position or, with a tree, for each of its nodes."""
        return self.feed_forward(self.attention(x, layout, tree))


class GroupedAttention(Attention):
    """Causal attention in which a group of queries shares its keys and values."""

    def __init__(self, shape: BlockShape, architecture: Architecture) -> None:
        super().__init__(shape)
        self.wavelengths = architecture.wavelengths
        self.heads = shape.heads, architecture.key_heads, architecture.key_heads
        has_bias = shape.attention_bias or architecture.family == "qwen2"
        self.qkv = Linear(shape.width, sum(self.heads) * shape.head_size, has_bias)
        count = 2 if architecture.family == "qwen3" else 0
        self.head_norms = nn.ModuleList(
            RMSNorm(shape.head_size, shape.epsilon) for _ in range(count)
        )

    def projected(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.branch_input(x))
        if not self.head_norms:
            return qkv
        size = self.shape.head_size
        *parts, v = qkv.split([heads * size for heads in self.heads], dim=1)
        norms: Any = self.head_norms
        q, k = (f(x.reshape(-1, size)).view(x.shape) for f, x in zip(norms, parts, strict=True))
        return torch.cat([q, k, v], dim=1)

    def forward(self, x: Tensor, layout: RowMajor, tree: PrefixTree | None) -> Tensor:
        places = tree.nodes if tree else np.arange(len(x))
        qkv = spread(self.projected(x), places, layout.times, self.shape.heads, self.wavelengths)
        mixed = self.attend([qkv], layout, layout, causal=True)
        return self.add_branch(x, take(mixed, tree.firsts) if tree else mixed)
