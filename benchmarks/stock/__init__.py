"""Each task as a PyTorch user would write it, with the same shape and dropout.

Batches are padded to their longest member only, and the output layers skip the padding, except for
those of transformers, which are used as they come.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from seqloom.kernels.devices import pad

_OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
_OPTIMIZERS["muon"] = torch.optim.AdamW  # which does less work


class Stock(nn.Module):
    """A model that is made from a builder and its assets. `forward(batch, rows)` gives the loss."""

    def after_update(self) -> None:
        """Do whatever follows the optimiser's step."""

    def tensor(self, array: Any) -> Tensor:
        return torch.as_tensor(array).to(next(self.parameters()).device, non_blocking=True)

    def padded(self, array: Any, layout: Any, time_first: bool = False) -> Tensor:
        grid = pad(torch.as_tensor(array), layout)
        return self.tensor(grid.transpose(0, 1).contiguous() if time_first else grid)


def places(layout: Any, time_first: bool = False) -> Any:
    """Find a batch's positions in its flattened grid. A mask would wait for the device."""
    if time_first:
        return layout.times * len(layout.lengths) + layout.rows
    return layout.rows * layout.longest + layout.times


def updating(
    model: Stock, settings: Any, device: str, dtype: torch.dtype | None = None
) -> Callable[[Any, Any], int]:
    """Return the function that trains on a batch, under autocast to any `dtype`."""
    weights, chosen = list(model.to(device).train().parameters()), settings.optimizer
    optimizer = _OPTIMIZERS[chosen.name](
        weights, lr=chosen.lr, weight_decay=chosen.weight_decay, fused=True
    )
    kind = torch.device(device).type
    scaler = torch.GradScaler(kind, enabled=dtype == torch.float16)

    def update(batch: Any, rows: Any) -> int:
        with torch.autocast(kind, dtype) if dtype else nullcontext():
            loss = model(batch, rows)
        optimizer.zero_grad()
        with torch.autocast(kind, enabled=False):
            scaler.scale(loss).backward()
        if settings.train.clip_norm:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(weights, settings.train.clip_norm)
        scaler.step(optimizer)
        scaler.update()
        model.after_update()
        return batch.counts["tokens"]

    return update
