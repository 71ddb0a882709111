"""Muon's way to make matrices nearly orthogonal (Jordan et al., 2024).

Each step multiplies a wide X by a polynomial in X X^T. So the steps can run on that small symmetric
matrix alone, and their product be applied to X once.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqloom.kernels.cpu.kernel import each_block
from seqloom.kernels.cpu.products import Precision, matmul, suits_micro_kernel
from seqloom.kernels.cpu.products.blocks import square_product
from seqloom.kernels.cpu.products.threads import in_parts
from seqloom.kernels.cpu.products.tiles import micro_kernel
from seqloom.kernels.numba_internals import jit

_STEPS = 5
_CONSTANT, _LINEAR, _QUADRATIC = 3.4445, -4.7750, 2.0315


def orthogonalise(x: Tensor) -> Sequence[Tensor]:
    """Bring the singular values of (matrices, rows, columns) near 1.

    On the micro-kernel it transposes nothing, and takes only half of each symmetric product.
    """
    is_tall, size = x.shape[1] > x.shape[2], min(x.shape[1:])
    if not suits_micro_kernel(size, x, x):
        found = orthogonalise_wide(x.mT.contiguous()).mT if is_tall else orthogonalise_wide(x)
        return found.unbind()
    x = _normalised(x)
    wide, products = (x.mT if is_tall else x).numpy(), x.new_empty(len(x), size, size)
    kernel = micro_kernel(Precision.FLOAT32).address

    def some_matrices(some: slice) -> None:
        for number in range(len(x))[some]:
            products.numpy()[number] = _product_of_steps(wide[number], kernel)

    in_parts(some_matrices, len(x), 1, x.numel() * size)
    pairs = zip(x, products, strict=True)
    return [matmul(own, product.T) if is_tall else matmul(product, own) for own, product in pairs]


@jit()
def _product_of_steps(wide: Any, kernel: int) -> Any:
    gram, factor, spare = np.empty((3, len(wide), len(wide)), np.float32)
    square_product(gram, wide, wide.T, kernel, True)
    _polynomial(factor, gram, kernel)
    product = factor.copy()
    for _ in range(_STEPS - 1):
        square_product(spare, factor, gram, kernel, True)
        square_product(gram, spare, factor, kernel, True)
        _polynomial(factor, gram, kernel)
        # This is symmetric too, but for errors that mirroring would move to where they count.
        square_product(spare, factor, product, kernel, False)
        product, spare = spare, product
    return product


@jit()
def _polynomial(out: Any, gram: Any, kernel: int) -> None:
    square_product(out, gram, gram, kernel, True)
    for r in range(len(out)):
        for u in each_block(out):
            out[r, u] *= _QUADRATIC
        for u in each_block(out):  # apart, so that it rounds as PyTorch's operations do
            out[r, u] += gram[r, u] * _LINEAR
        out[r, r] += np.float32(_CONSTANT)


def orthogonalise_wide(x: Tensor) -> Tensor:
    """Do the same in PyTorch's products, as the reference and for other devices and types."""

    def polynomial(gram: Tensor) -> Tensor:
        factor = torch.baddbmm(gram, gram, gram, beta=_LINEAR, alpha=_QUADRATIC)
        factor.diagonal(dim1=1, dim2=2).add_(_CONSTANT)
        return factor

    x = _normalised(x)
    gram = x @ x.mT
    product = factor = polynomial(gram)
    for _ in range(_STEPS - 1):
        gram = factor @ gram @ factor
        factor = polynomial(gram)
        product = factor @ product
    return product @ x


def _normalised(x: Tensor) -> Tensor:
    return x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)
