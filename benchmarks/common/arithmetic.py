"""The matrix work that a job cannot avoid, and the rate at which this machine does such work."""

import time
import timeit
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from seqloom.kernels.cpu.products import Arithmetic, Precision, by_weight

_PRODUCTS = torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_
_ROUNDS = 8  # a shared machine may be slow for seconds on end


class ProductCounter(TorchDispatchMode):
    """It sees the products of this thread that are PyTorch's, as all are in float64."""

    operations = 0

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.overloadpacket in _PRODUCTS:
            left, right = args[-2:]
            self.operations += 2 * left.numel() * right.shape[1]
        return function(*args, **(kwargs or {}))


@torch.no_grad()
def operations_per_token(task: Any, dataset: Any, batches: int) -> float:
    """Count six for each weight that a token passes through: three times the forward pass.

    It is counted on a few rows of each batch, in float64, where every product is PyTorch's.
    Attention's own products, convolutions and the optimiser are left out.
    """
    task.model.double().train()
    task.begin_update((0,))
    operations = tokens = 0.0
    for rows in islice(dataset.plan(), batches):
        few = rows[:: max(len(rows) // 4, 1)]
        with ProductCounter() as counter:
            task.loss(batch := dataset.collate(few, 0), {})
        operations += counter.operations * len(rows) / len(few)
        tokens += batch.counts["tokens"] * len(rows) / len(few)
    return 3 * operations / tokens


def product_rate(precision: Precision) -> float:
    """Operations a second in the best large product of any library, at its best of some rounds."""
    size = 2048
    left, right = torch.ones(2, size, size)
    ways: list[Callable[[], Any]] = [
        lambda: left @ right,
        lambda: left.numpy() @ right.numpy(),
        partial(_by_onednn, left, right),
        partial(_by_seqloom, Arithmetic(), left, right),
    ]
    if precision == Precision.BFLOAT16:
        ways = [
            partial(_by_onednn, left.bfloat16(), right.bfloat16()),
            partial(_by_seqloom, Arithmetic(Precision.BFLOAT16), left, right),
        ]

    def rate(multiply: Callable[[], Any]) -> float:
        time.sleep(0.2)  # the threads of the library before may still be spinning
        seconds = timeit.repeat(lambda: float(multiply()[0, 0]), number=1, repeat=5)
        return 2 * size**3 / min(seconds)

    return max(map(rate, ways * _ROUNDS))


def _by_onednn(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def _by_seqloom(arithmetic: Arithmetic, x: Tensor, weight: Tensor) -> Tensor:
    with arithmetic.in_use():
        return by_weight(x, weight, None)
