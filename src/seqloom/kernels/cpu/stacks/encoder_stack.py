"""BERT's encoder when it only answers, in `phases`.

With many rows, all that follows attention is done for a band of them at a time, which stays in the
cache from one product to the next. `BertEncoder`'s own modules are the reference.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqloom.data.layout import Ids, Indices, RowMajor
from seqloom.kernels.cpu import attention_loops
from seqloom.kernels.cpu.kernel import each_block, exp, larger
from seqloom.kernels.cpu.norm import gain_and_shift, normalise
from seqloom.kernels.cpu.products import Precision
from seqloom.kernels.cpu.products.blocks import add_bias, even_step
from seqloom.kernels.cpu.products.forking import fork
from seqloom.kernels.cpu.products.threads import fork_in_threads
from seqloom.kernels.cpu.products.tiles import micro_kernel
from seqloom.kernels.cpu.stacks.phases import (
    INNER,
    OUT,
    OUTER,
    QKV,
    LayerWeights,
    claim,
    finish,
    multiply_share,
    new_counters,
    share,
    stacked,
)
from seqloom.kernels.numba_internals import jit

_QKV, _ATTEND, _OUT, _NORM, _INNER, _OUTER, _SECOND_NORM, _PHASES = range(8)
_BAND_ROWS = 96
_ROWS_WORTH_SKIPPING = 24  # the last block has a call of its own if it can leave out so many
_FEWEST_ROWS = 16
"""A thread that has as many rows, or a quarter of that in int8, reads all the weights itself. That
costs less than handing its columns to the others after each product."""


class _Work(NamedTuple):
    """What the threads share, for a range of the phases of all the layers."""

    x: Any
    mixed: Any
    qkv: Any
    offsets: Any
    first: int
    end: int
    counters: Any
    inner: Any
    """Each thread uses only a band's worth of its own rows."""


class CompiledEncoder:
    """Embeddings, and post-norm layers with GELU whose heads are whole blocks."""

    def __init__(self, embeddings: Any, layers: Sequence[Any], precision: Precision) -> None:
        shape = layers[0].attention.shape
        self._shape = shape.heads, shape.epsilon, micro_kernel(Precision.FLOAT32).address
        tables = embeddings.words, embeddings.segments, embeddings.positions
        self._tables = tuple(table.weight.numpy(force=True) for table in tables)
        self._first_norm = gain_and_shift(embeddings.norm), shape.epsilon
        self._weights = stacked(map(LayerWeights.of, layers), len(layers), precision)

    def __call__(self, ids: Ids, segments: Ids, layout: RowMajor, places: Indices | None) -> Tensor:
        """Return the last layer's output as (positions, width), or only its rows at `places`."""
        words, of_segments, of_times = self._tables
        x = words[ids] + of_segments[segments] + of_times[layout.times]
        normalise(x, x, self._first_norm[0], True, self._first_norm[1])
        end = len(self._weights.norms) * _PHASES
        mixed, qkv = np.empty_like(x), np.empty((len(x), 3 * x.shape[1]), np.float32)
        if places is None or len(x) - len(places) < _ROWS_WORTH_SKIPPING:
            self._run(layout, x, mixed, qkv, layout.offsets, 0, end)
            return torch.from_numpy(x if places is None else x[places])
        cut = end - _PHASES + _OUT
        self._run(layout, x, mixed, qkv, layout.offsets, 0, cut)
        x = x[places]
        self._run(layout, x, mixed[places], qkv, layout.offsets, cut, end)
        return torch.from_numpy(x)

    def _run(self, layout: RowMajor, x: Any, *rest: Any) -> None:
        inner = np.empty((len(x), self._weights.biases[INNER].shape[2]), np.float32)
        work = _Work._make([x, *rest, new_counters(), inner])
        most = self._weights.most_threads(x)
        fork_in_threads(_fork, most, self._shape, self._weights, work, layout.longest)


@jit(error_model="numpy", counts_references=False)
def _gelu(x: Any) -> None:
    """The normal distribution's tail is by formula 26.2.17 of Abramowitz and Stegun (1964)."""
    for r in range(len(x)):
        for u in each_block(x):
            size = larger(x[r, u], 0 - x[r, u])
            t = 1 / (1 + size * 0.2316419)
            series = (t * 1.330274429 - 1.821255978) * t + 1.781477937
            series = ((series * t - 0.356563782) * t + 0.319381530) * t
            tail = exp(size * size * -0.5) * 0.3989422804014327 * series
            x[r, u] = larger(x[r, u], 0) - size * tail


@jit()
def _attend(shape: Any, work: Any, space: Any, rows: slice) -> None:
    """Let the queries of those rows attend to their whole sequences."""
    heads, _, kernel = shape
    width, keys = work.x.shape[1], work.offsets
    q, k, v = work.qkv[:, :width], work.qkv[:, width:-width], work.qkv[:, -width:]
    queries = np.minimum(np.maximum(keys, rows.start), rows.stop)
    none, no_biases = np.empty(0, np.float32), np.empty((0, 0), np.float32)
    attention_loops.forward(
        work.mixed, q, k, v, none, none, queries, keys, heads, kernel, space, False, no_biases
    )


@jit()
def _by_row(number: int, epsilon: float, stack: Any, arrays: Any, part: int, parts: int) -> None:
    """Do a part of any phase but attention."""
    layer, phase = divmod(number, _PHASES)
    x, mixed, qkv, inner = arrays
    panels, biases, product = stack.panels, stack.biases, (stack.precision, stack.kernel)
    if phase in (_NORM, _SECOND_NORM):
        second, rows = int(phase == _SECOND_NORM), x[share(len(x), part, parts)]
        add_bias(rows, biases[OUTER if second else OUT][layer])
        normalise(rows, rows, stack.norms[layer, second], True, epsilon)
    elif phase in (_OUT, _OUTER):
        kind, branch = (OUT, mixed) if phase == _OUT else (OUTER, inner)
        multiply_share(x, x, branch, panels[kind][layer], product, False, part, parts)
    else:
        kind, out = (QKV, qkv) if phase == _QKV else (INNER, inner)
        bias, weights = biases[kind][layer], panels[kind][layer]
        written = multiply_share(out, bias, x, weights, product, False, part, parts)
        if phase == _INNER:
            _gelu(written)


@jit()
def _claim_tasks(_: int, parts: int, shape: Any, stack: Any, work: Any, longest: int) -> None:
    space = attention_loops.workspace(work.x.shape[1] // shape[0], longest, longest)
    x, mixed, qkv, inner = arrays = work.x, work.mixed, work.qkv, work.inner
    while True:
        number, part = claim(work.counters, work.end - work.first, parts)
        if number < 0:
            return
        number += work.first
        phase, rows = number % _PHASES, share(len(x), part, parts)
        if phase == _ATTEND:
            _attend(shape, work, space, rows)
        elif len(x) * stack.precision < _FEWEST_ROWS * parts:
            _by_row(number, shape[1], stack, arrays, part, parts)
        elif phase in (_QKV, _OUT):
            step = even_step(rows.stop - rows.start, _BAND_ROWS, 1)
            for first in range(rows.start, rows.stop, step):
                band = slice(first, min(first + step, rows.stop))
                own = x[band], mixed[band], qkv[band], inner[rows][: band.stop - first]
                for later in range(1 if phase == _QKV else _PHASES - _OUT):
                    _by_row(number + later, shape[1], stack, own, 0, 1)
        finish(work.counters)


@jit()
def _fork(team: int, part: int, parts: int, args: Any) -> bool:
    return fork(_claim_tasks, team, part, parts, args)
