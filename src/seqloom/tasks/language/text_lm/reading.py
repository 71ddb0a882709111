"""Reading texts bit by bit, with each layer's keys and values kept."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.layout import Floats, Ids, Indices, PrefixTree, RowMajor
from seqloom.kernels.cpu.kernel import compiles
from seqloom.kernels.cpu.norm import gain_and_shift
from seqloom.kernels.cpu.products import packed_once
from seqloom.kernels.cpu.rotation import factors_for, length_for
from seqloom.kernels.cpu.stacks.causal_step import ACTIVATIONS, CompiledStack, Shape
from seqloom.kernels.cpu.stacks.phases import LayerWeights
from seqloom.kernels.devices import pad, take, to_device, unpad
from seqloom.nn.positions import turned
from seqloom.parallel.machine import return_freed_memory
from seqloom.pretrained.adapters import merged
from seqloom.tasks.language.text_lm.model import TextModel

_TOKENS_AT_ONCE = 384


class Where(NamedTuple):
    """Where the tokens of a step stand. Each sequence's lie together, in order."""

    places: Indices
    """By sequence and time, where in the cache a token's keys and values lie."""
    sequences: Indices
    times: Indices
    wanted: Indices


class PlainStack:
    """The model's own layers. This is the reference, and the path for other devices and types."""

    def __init__(self, model: TextModel) -> None:
        self.model = model

    def new_cache(self, size: tuple[int, ...]) -> Any:
        return next(self.model.norm.parameters()).new_empty(size)

    def step(self, ids: Ids, cache: Tensor, where: Where) -> Floats:
        """Read some tokens, and return the logits after those that are wanted.

        `cache` is (layers, places, keys and values). The new ones are written there first.
        """
        places, sequences, times, wanted = where
        model, device, x = self.model, cache.device, self.model.embed(ids, times)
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
        ends = take(x, wanted).to(cache.dtype)
        return model.output(model.norm(ends)).float().numpy(force=True)


class FrozenStack:
    """The same on arrays, with the weights packed for the frozen arithmetic that is in use."""

    def __init__(self, model: TextModel) -> None:
        block, activation = model.shape, ACTIVATIONS.index(model.activation)
        sizes = block.heads, model.key_heads, 2 * len(model.wavelengths), block.ffn
        shape = Shape(*sizes, activation, not block.rms, block.epsilon, len(model.output.weight))

        def layers() -> Iterator[LayerWeights]:
            for layer in model.layers:
                yield LayerWeights.of(layer, _matrix_of)
                return_freed_memory()  # its wide copies have left holes in the heap

        end = gain_and_shift(model.norm), packed_once(model.output.weight)
        self._model, self._layers = model, CompiledStack(layers(), len(model.layers), shape, *end)
        # Vectors of 16 bits, and those of positions, are left to the model's own modules.
        is_plain = model.first_modules() == [model.embedding] and compiles(model.embedding.weight)
        self._vectors = model.embedding.weight.numpy(force=True) if is_plain else None

    def new_cache(self, size: tuple[int, ...]) -> Any:
        return np.empty(size, np.float32)

    def step(self, ids: Ids, cache: Floats, where: Where) -> Floats:
        model = self._model
        if self._vectors is None:
            x = model.embed(ids, where.times).numpy()
        else:
            x = self._vectors[ids] * model.embedding_scale
        factors = factors_for(length_for(where.times), model.wavelengths)
        return self._layers.step(x, cache, where, factors)


Stack = FrozenStack | PlainStack


def stack_of(model: TextModel) -> Stack:
    """Prepare the model for reading. That serves until its weights next change."""
    suits = compiles(next(model.norm.parameters())) and not torch.is_autocast_enabled("cpu")
    return FrozenStack(model) if suits else PlainStack(model)


def _matrix_of(linear: Any) -> Tensor:
    return merged(linear.state_dict(prefix="."))[".weight"].float()


class Texts:
    """Some prompts that have been read, with room for that many more tokens after each.

    `logits` has a row for the next token of each. What prompts begin with alike is read once.
    """

    def __init__(
        self, model: TextModel, stack: Stack, prompts: Sequence[Sequence[int]], room: Sequence[int]
    ) -> None:
        self._stack = stack
        layout, ids = RowMajor(list(map(len, prompts))), np.concatenate(prompts).astype(np.int64)
        tree = PrefixTree(ids, layout)
        self._lengths, self._used = layout.lengths.copy(), len(tree.firsts)
        self._places = np.zeros((len(prompts), (layout.lengths + room).max()), np.int64)
        self._places[layout.rows, layout.times] = tree.nodes
        size = len(model.layers), self._used + sum(room), model.kept_width
        self._cache = stack.new_cache(size)

        lasts = tree.nodes[layout.offsets[1:] - 1]
        self.logits = np.empty((len(prompts), len(model.output.weight)), np.float32)
        for first in range(0, self._used, _TOKENS_AT_ONCE):
            some = tree.firsts[first : first + _TOKENS_AT_ONCE]
            ended = np.flatnonzero((first <= lasts) & (lasts < first + len(some)))
            wanted, rows = np.unique(lasts[ended] - first, return_inverse=True)
            where = Where(self._places, layout.rows[some], layout.times[some], wanted)
            self.logits[ended] = stack.step(ids[some], self._cache, where)[rows]

    def read(self, tokens: Ids, texts: Indices) -> None:
        """Add a token to each of those texts. `logits` then has a row for each of them."""
        times, rows = self._lengths[texts], np.arange(len(texts))
        self._places[texts, times] = self._used + rows
        self._used += len(texts)
        self._lengths[texts] = times + 1
        self.logits = self._stack.step(tokens, self._cache, Where(self._places, texts, times, rows))


class CachedReader:
    """Reads one text without end. When the context is full, it starts again from the last half."""

    def __init__(self, model: TextModel, stack: Stack) -> None:
        self.model, self.stack = model, stack
        self.tokens: list[int] = []

    def read(self, tokens: Sequence[int]) -> Floats:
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
