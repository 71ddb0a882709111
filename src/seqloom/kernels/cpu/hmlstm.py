"""The hierarchical multiscale LSTM's pass over time, with a backward pass of its own."""

from typing import Any

import torch
from torch import Tensor

from seqloom.data.layout import TimeMajor
from seqloom.kernels.cpu import hmlstm_loops as kernels
from seqloom.kernels.cpu.hmlstm_loops import wiring
from seqloom.kernels.cpu.lstm import history
from seqloom.kernels.cpu.products import pack, weight_gradient
from seqloom.kernels.devices import Tensors, grouped, take


def hierarchy(
    layout: TimeMajor,
    slope: float,
    x: Tensor,
    initial: Tensors,
    biases: Tensors,
    weights: Tensors,
    gains: Tensors,
) -> Tensors:
    """Run all layers over `x`, which is (positions, width), from each layer's initial h, c and z.

    Return the histories of those.
    """
    return _Hierarchy.apply(layout, slope, len(biases), x, *initial, *biases, *weights, *gains)


class _Hierarchy(torch.autograd.Function):
    """Takes the tensors one by one, as autograd sees only those that are arguments themselves."""

    @staticmethod
    def forward(
        ctx: Any, layout: TimeMajor, slope: float, layers: int, x: Tensor, *rest: Tensor
    ) -> Tensors:
        links = 3 * layers - 1
        initial, biases, weights, gains = grouped(rest, [3 * layers, layers, links, links])
        sequences = len(layout.lengths)
        positions = len(x)
        histories = [history(part, positions) for part in initial]
        # Level 0 is the input. It has no cell, and its boundary is always 1.
        inputs = torch.cat([x.new_zeros(sequences, x.shape[1]), x])
        h = (inputs, *histories[0::3])
        c = (x.new_empty(0, 0), *histories[1::3])
        z = (x.new_ones(sequences + positions, 1), *histories[2::3])
        s = tuple(bias.repeat(positions, 1) for bias in biases)
        products = tuple(x.new_zeros(positions, len(weight)) for weight in weights)
        scales = tuple(x.new_empty(positions, 1) for _ in weights)
        packed = tuple(pack(weight.T) for weight in weights)
        kernels.forward(
            h[1], s, h, c, z, products, scales, packed, gains or None, layout.starts, layout.sizes
        )
        groups = (s, h, c, z, products, scales, weights, gains)
        ctx.layout = layout
        ctx.slope = slope
        ctx.group_sizes = [len(group) for group in groups]
        ctx.save_for_backward(*(tensor for group in groups for tensor in group))
        return tuple(histories)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        layout = ctx.layout
        sequences = len(layout.lengths)
        s, h, c, z, products, scales, weights, gains = grouped(ctx.saved_tensors, ctx.group_sizes)
        d_histories = [d.clone(memory_format=torch.contiguous_format) for d in d_outputs]
        d_h = (torch.zeros_like(h[0]), *d_histories[0::3])
        d_c = (torch.zeros_like(c[0]), *d_histories[1::3])
        d_z = (torch.zeros_like(z[0]), *d_histories[2::3])
        d_s = tuple(torch.empty_like(gates) for gates in s)
        d_products = tuple(torch.empty_like(product) for product in products)
        kernels.backward(
            h[1],
            d_s,
            d_h,
            d_c,
            d_z,
            d_products,
            s,
            h,
            c,
            z,
            products,
            scales,
            tuple(pack(weight) for weight in weights),
            gains or None,
            ctx.slope,
            layout.starts,
            layout.sizes,
        )
        d_weights = []
        d_gains = []
        for link, d_product in enumerate(d_products):
            source, mask_level, current = wiring(link)
            if current:
                inputs = h[source][sequences:]
                mask = z[mask_level][sequences:]
            else:
                inputs = take(h[source], layout.previous)
                mask = take(z[mask_level], layout.previous)
            d_weights.append(weight_gradient(d_product, inputs))
            if gains:
                d_gain_rows = torch.mul(d_s[link // 3], products[link], out=d_product)
                d_gains.append(mask[:, 0] @ d_gain_rows)
        d_x = d_h[0][sequences:]
        d_initial = [d_history[:sequences] for d_history in d_histories]
        d_biases = [d_gates.sum(0) for d_gates in d_s]
        return None, None, None, d_x, *d_initial, *d_biases, *d_weights, *d_gains
