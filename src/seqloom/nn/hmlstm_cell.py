"""The hierarchical multiscale LSTM's pass over time, with a backward pass of its own."""

from typing import Any

import torch
from torch import Tensor

from seqloom.data.layout import TimeMajor
from seqloom.nn import hmlstm_kernels as kernels
from seqloom.nn.hmlstm_kernels import Tensors, wiring
from seqloom.nn.indexing import take
from seqloom.nn.lstm_cell import history
from seqloom.nn.product import pack


class Hierarchy(torch.autograd.Function):
    """From the input and the initial (h, c, z) of each layer, to each layer's three histories."""

    @staticmethod
    def forward(
        ctx: Any, layout: TimeMajor, slope: float, layers: int, x: Tensor, *rest: Tensor
    ) -> Tensors:
        initial, biases = rest[: 3 * layers], rest[3 * layers : 4 * layers]
        weights, gains = rest[4 * layers : 7 * layers - 1], rest[7 * layers - 1 :] or None
        rows, positions = len(layout.lengths), len(x)
        histories = [history(part, positions) for part in initial]
        inputs = torch.cat([x.new_zeros(rows, x.shape[1]), x])
        h, c = (inputs, *histories[0::3]), (x.new_empty(0, 0), *histories[1::3])
        z = (x.new_ones(rows + positions, 1), *histories[2::3])
        s = tuple(bias.repeat(positions, 1) for bias in biases)
        products = tuple(x.new_zeros(positions, len(weight)) for weight in weights)
        scales = tuple(x.new_empty(positions, 1) for _ in weights)
        packed = tuple(pack(weight.T) for weight in weights)
        kernels.forward(
            h[1], s, h, c, z, products, scales, packed, gains, layout.starts, layout.sizes
        )
        groups = s, h, c, z, products, scales, weights, gains or ()
        ctx.layout, ctx.slope, ctx.counts = layout, slope, [len(group) for group in groups]
        ctx.save_for_backward(*(tensor for group in groups for tensor in group))
        return tuple(histories)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        saved, layout, rows = iter(ctx.saved_tensors), ctx.layout, len(ctx.layout.lengths)
        s, h, c, z, products, scales, weights, gains = (
            tuple(next(saved) for _ in range(n)) for n in ctx.counts
        )
        d_histories = [d.clone(memory_format=torch.contiguous_format) for d in incoming]
        d_h, d_c, d_z = (
            (torch.zeros_like(own[0]), *d_histories[k::3]) for k, own in enumerate((h, c, z))
        )
        d_s, d_products = tuple(map(torch.empty_like, s)), tuple(map(torch.empty_like, products))
        kernels.backward(
            *(h[1], d_s, d_h, d_c, d_z, d_products, s, h, c, z, products, scales),
            *(tuple(map(pack, weights)), gains or None, ctx.slope, layout.starts, layout.sizes),
        )
        d_weights, d_gains = [], []
        for link, d_product in enumerate(d_products):
            source, masker, current = wiring(link)
            read, mask = (
                own[rows:] if current else take(own, layout.previous)
                for own in (h[source], z[masker])
            )
            d_weights.append(d_product.T @ read)
            if gains:
                scaled = torch.mul(d_s[link // 3], products[link], out=d_product)
                d_gains.append(mask[:, 0] @ scaled)
        d_initial, d_biases = (d[:rows] for d in d_histories), (d.sum(0) for d in d_s)
        return None, None, None, d_h[0][rows:], *d_initial, *d_biases, *d_weights, *d_gains
