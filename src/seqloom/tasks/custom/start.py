"""Telling a model that is trained already from a new one, whose learning rate would wreck it."""

from collections.abc import Callable

import torch
from torch import nn

from seqloom.errors import log
from seqloom.settings.schema import Flat

_SMALLEST_SIDE, _LARGEST_SIDE, _MOST_MATRICES = 8, 256, 32
_SHIFTS = (1, 3, 7, 11)


@torch.no_grad()
def seems_trained(model: nn.Module, take_loss: Callable[[], float]) -> bool:
    """The first sign finds a published model under a new head, and the second a small model."""
    return _has_structure(model) or _beats_chance(model, take_loss)


def gentle_defaults(model: nn.Module, given: Flat) -> Flat:
    """The more weights move, the less each may. This gives BERT base a rate of 0.000048."""
    count = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    defaults: Flat = {"optimizer.lr": float(f"{min(0.5 / count**0.5, 0.001):.2g}")}
    log.info("the model is trained already, so optimizer.lr is %g", defaults["optimizer.lr"])
    if (name := given.get("optimizer.name", "muon")) != "muon":  # or that would drop the rate
        defaults |= {"optimizer.name": name, "optimizer.weight_decay": 0}
    return defaults


def _has_structure(model: nn.Module) -> bool:
    """Tell whether many of its matrices have a direction that stands out, as no random one has.

    The largest singular value of m x n independent numbers is their deviation times the sum of the
    roots of m and n (Geman, 1980). That of an orthogonal matrix is lower still.
    """
    matrices = [x.flatten(1) for x in model.parameters() if x.dim() > 1]
    matrices = [x for x in matrices if min(x.shape) >= _SMALLEST_SIDE]
    verdicts = []
    for matrix in matrices[:: len(matrices) // _MOST_MATRICES + 1]:
        corner = matrix[:_LARGEST_SIDE, :_LARGEST_SIDE].cpu().float().nan_to_num(0, 0, 0)
        edge = corner.std() * sum(side**0.5 for side in corner.shape)
        verdicts.append(bool(torch.linalg.matrix_norm(corner - corner.mean(), 2) > 1.1 * edge))
    return 3 * sum(verdicts) > len(verdicts)


def _beats_chance(model: nn.Module, take_loss: Callable[[], float]) -> bool:
    """Moving each matrix's numbers along makes a trained model far worse, but no new one."""
    matrices = [x for x in model.parameters() if x.dim() > 1]

    def move(shift: int) -> None:
        for matrix in matrices:
            matrix.copy_(matrix.roll(shift))

    def loss_with(shift: int) -> float:
        move(shift)
        try:
            return take_loss()
        finally:
            move(-shift)

    own = take_loss()
    return all(0 <= own < 0.6 * loss_with(shift) for shift in _SHIFTS)
