"""Muon's way to make matrices nearly orthogonal (Jordan et al., 2024).

Each step multiplies a wide X by a polynomial in X X^T. So the steps can run on that small symmetric
matrix alone, and their product be applied to X once.
"""

import torch
from torch import Tensor

from seqloom.kernels.cpu.kernel import compiles
from seqloom.kernels.cpu.products import matmul_stacks

_STEPS = 5
_CONSTANT, _LINEAR, _QUADRATIC = 3.4445, -4.7750, 2.0315


def orthogonalise(x: Tensor) -> Tensor:
    """Bring the singular values of (matrices, rows, columns) near 1.

    On the micro-kernel it transposes nothing, and takes only half of each symmetric product.
    """
    is_tall = x.shape[1] > x.shape[2]
    if not compiles(x):
        return orthogonalise_wide(x.mT.contiguous()).mT if is_tall else orthogonalise_wide(x)

    def polynomial(gram: Tensor) -> Tensor:
        square = _symmetric_product(gram, gram)
        return _plus_constant(square.mul_(_QUADRATIC).add_(gram, alpha=_LINEAR))

    x = _normalised(x)
    wide = x.mT if is_tall else x
    gram = _symmetric_product(wide, wide.mT)
    product = factor = polynomial(gram)
    for _ in range(_STEPS - 1):
        gram = _symmetric_product(_symmetric_product(factor, gram), factor)
        factor = polynomial(gram)
        # This is symmetric too, but for errors that mirroring would move to where they count.
        product = matmul_stacks(factor, product)
    return matmul_stacks(x, product.mT) if is_tall else matmul_stacks(product, x)


def orthogonalise_wide(x: Tensor) -> Tensor:
    """Do the same in PyTorch's products, as the reference and for other devices and types."""

    def polynomial(gram: Tensor) -> Tensor:
        return _plus_constant(torch.baddbmm(gram, gram, gram, beta=_LINEAR, alpha=_QUADRATIC))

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


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    return matmul_stacks(left, right, symmetric=True)


def _plus_constant(matrices: Tensor) -> Tensor:
    matrices.diagonal(dim1=1, dim2=2).add_(_CONSTANT)
    return matrices
