"""Reading texts bit by bit, with each layer's keys and values kept."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.layout import Ids, Indices, PrefixTree, RowMajor
from seqloom.kernels.cpu.kernel import compiles
from seqloom.kernels.cpu.products import Precision
from seqloom.kernels.cpu.rotation import factors_for, length_for
from seqloom.kernels.cpu.stacks.causal_step import ACTIVATIONS, CompiledStack, Shape
from seqloom.kernels.cpu.stacks.phases import LayerWeights
from seqloom.kernels.devices import pad, take, to_device, unpad
from seqloom.nn.positions import turned
from seqloom.parallel.machine import return_freed_memory
from seqloom.pretrained.adapters import merged
from seqloom.tasks.language.text_lm.model import TextModel

_TOKENS_AT_ONCE = 384


class PlainStack:
    """The model's own layers. This is the reference, and the path for other devices and types."""

    def __init__(self, model: TextModel) -> None:
        self.model = model

    def step(
        self, x: Tensor, cache: Tensor, places: Indices, sequences: Indices, times: Indices, _: Any
    ) -> Tensor:
        """Take (tokens, width) through the layers. Each sequence's tokens lie together, in order.

        `cache` is (layers, places, keys and values), and `places` says, by sequence and time,
        where in it a token's lie. The new ones are written there first.
        """
        model, device = self.model, x.device
        firsts = np.flatnonzero(np.diff(sequences, prepend=-1))
        layout = RowMajor(np.diff(firsts, append=len(times)))
        known = np.minimum(np.arange(times.max() + 1), times[layout.offsets[1:] - 1, None])
        keys = to_device(places[sequences[firsts, None], known], device)
        visible = to_device(np.arange(known.shape[1]) <= times[:, None], device)
        visible = pad(visible, layout)[:, None]
        visible[..., 0] = True  # so that padding has something to see
        heads = model.shape.heads, model.key_heads, model.key_heads
        layers: list[Any] = list(model.layers)
        for layer, kept in zip(layers, cache, strict=True):
            q, k, v = layer.attention.projected(x).unflatten(1, (sum(heads), -1)).split(heads, 1)
            q, k = (turned(part, times, model.wavelengths) for part in (q, k))
            new = torch.cat([k, v], dim=1).flatten(1).to(kept.dtype)
            kept.index_copy_(0, to_device(places[sequences, times], device), new)
            k, v = kept[keys].unflatten(2, (2 * model.key_heads, -1)).transpose(1, 2).chunk(2, 1)
            q = pad(q.to(kept.dtype), layout).transpose(1, 2)
            mixed = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
            branch = unpad(mixed.transpose(1, 2).flatten(2), layout)
            x = layer.feed_forward(layer.attention.add_branch(x, branch))
        return x


Stack = CompiledStack | PlainStack


def stack_of(model: TextModel, precision: Precision) -> Stack:
    """Prepare the layers for reading. That serves until their weights next change."""
    if not compiles(next(model.norm.parameters())) or torch.is_autocast_enabled("cpu"):
        return PlainStack(model)
    block, activation = model.shape, ACTIVATIONS.index(model.activation)
    sizes = block.heads, model.key_heads, 2 * len(model.wavelengths), block.ffn
    shape = Shape(*sizes, activation, not block.rms, block.epsilon)

    def layers() -> Iterator[LayerWeights]:
        for layer in model.layers:
            yield LayerWeights.of(layer, _matrix_of)
            return_freed_memory()  # its wide copies have left holes in the heap

    return CompiledStack(layers(), len(model.layers), shape, precision)


def _matrix_of(linear: Any) -> Tensor:
    return merged(linear.state_dict(prefix="."))[".weight"].float()


class Texts:
    """Some prompts that have been read, with room for that many more tokens after each.

    `logits` has a row for the next token of each. What prompts begin with alike is read once.
    """

    def __init__(
        self, model: TextModel, stack: Stack, prompts: Sequence[Sequence[int]], room: Sequence[int]
    ) -> None:
        self._model, self._stack = model, stack
        layout, ids = RowMajor(list(map(len, prompts))), np.concatenate(prompts).astype(np.int64)
        tree = PrefixTree(ids, layout)
        self._lengths, self._used = layout.lengths.copy(), len(tree.firsts)
        self._places = np.zeros((len(prompts), (layout.lengths + room).max()), np.int64)
        self._places[layout.rows, layout.times] = tree.nodes
        size = len(model.layers), self._used + sum(room), model.kept_width
        self._cache = next(model.norm.parameters()).new_empty(size)

        lasts = tree.nodes[layout.offsets[1:] - 1]
        ends = self._cache.new_empty(len(prompts), model.shape.width)
        for first in range(0, self._used, _TOKENS_AT_ONCE):
            some = tree.firsts[first : first + _TOKENS_AT_ONCE]
            x = self._step(ids[some], layout.rows[some], layout.times[some])
            ended = np.flatnonzero((first <= lasts) & (lasts < first + len(some)))
            ends[to_device(ended, x.device)] = take(x, lasts[ended] - first).to(ends.dtype)
        self.logits = model.output(model.norm(ends))

    def read(self, tokens: Ids, texts: Indices) -> None:
        """Add a token to each of those texts. `logits` then has a row for each of them."""
        times = self._lengths[texts]
        self._places[texts, times] = self._used + np.arange(len(texts))
        self._used += len(texts)
        self._lengths[texts] += 1
        self.logits = self._model.output(self._model.norm(self._step(tokens, texts, times)))

    def _step(self, ids: Ids, texts: Indices, times: Indices) -> Tensor:
        factors = factors_for(length_for(times), self._model.wavelengths)
        x = self._model.embed(ids, times)
        return self._stack.step(x, self._cache, self._places, texts, times, factors)


class CachedReader:
    """Reads one text without end. When the context is full, it starts again from the last half."""

    def __init__(self, model: TextModel, stack: Stack) -> None:
        self.model, self.stack = model, stack
        self.tokens: list[int] = []

    def read(self, tokens: Sequence[int]) -> Tensor:
        """Return the (vocabulary,) logits of the token after these."""
        context = self.model.context
        self.tokens += tokens
        if len(tokens) == 1 < len(self.tokens) <= context:
            self._text.read(np.array(tokens), np.array([0]))
        else:
            if len(self.tokens) > context:
                del self.tokens[: -(context // 2)]
            room = context - len(self.tokens)
            self._text: Texts = Texts(self.model, self.stack, [self.tokens], [room])
        return self._text.logits[0]
