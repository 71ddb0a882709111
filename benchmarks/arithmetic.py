"""The matrix work that a job cannot avoid, and the rate at which this machine does such work."""

import time
from itertools import islice
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_


class _Counter(TorchDispatchMode):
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
    Attention's own products are left out.
    """
    task.model.double().eval()
    tokens = 0
    with _Counter() as counter:
        for rows in islice(dataset.plan(), batches):
            batch = dataset.collate(rows[:: max(len(rows) // 4, 1)], 0)
            task.loss(batch, {})
            tokens += batch.counts["tokens"]
    return 3 * counter.operations / tokens


def product_rate(device: str) -> float:
    """Operations a second in the best of five large float32 products, on all threads."""
    size = 2048 if device == "cpu" else 8192
    left, right, out = torch.ones(3, size, size, device=device)

    def seconds() -> float:
        begun = time.perf_counter()
        torch.mm(left, right, out=out)[0, 0].item()
        return time.perf_counter() - begun

    return 2 * size**3 / min(seconds() for _ in range(5))
