"""From the lanes' gradients to those that the optimiser applies."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seqloom.kernels.devices import on_cpu
from seqloom.kernels.torch_internals import foreach
from seqloom.parallel.engine import Engine
from seqloom.runs.weights import Weights

_CLEAN_UPDATES_TO_DOUBLE = 2000
_LARGE = 2**16


class Gradients:
    """Works on the `.grad` of an engine's parameters, with each lane taking a share of them."""

    def __init__(self, engine: Engine, shares: Sequence[Weights], weight_penalty: float) -> None:
        self._engine = engine
        self._shares = shares
        self._weight_penalty = weight_penalty

    @torch.no_grad()
    def collect(self, per_lane: Sequence[Weights], scale: float, clip_value: float) -> Tensor:
        """Set each `.grad`, and return the norm of them all.

        The lanes' gradients are summed, divided by `scale`, given the weight penalty, and clipped
        to `clip_value` if that is above 0.
        """

        def collect_share(share: Weights) -> Weights:
            squared_norms: Weights = {}
            for group in _groups({name: x for name, x in share.items() if name in per_lane[0]}):
                gradients = [per_lane[0][name] for name in group]
                for other in per_lane[1:]:
                    foreach.add_(gradients, [other[name] for name in group])
                if scale != 1:
                    foreach.div_(gradients, scale)
                for weight, gradient in zip(group.values(), gradients, strict=True):
                    if self._weight_penalty and weight.dim() > 1:
                        gradient.add_(weight, alpha=2 * self._weight_penalty)
                    weight.grad = gradient
                squared_norms.update(zip(group, _clip_values(gradients, clip_value), strict=True))
            return squared_norms

        squared_norms: Weights = {}
        for share in self._engine.lanes.map(collect_share, self._shares):
            squared_norms |= share
        return self._engine.sum_over_model(squared_norms).sqrt()

    @torch.no_grad()
    def clip_norm(self, norm: Tensor, limit: float) -> None:
        """Shrink the gradients, which have that norm, to at most the limit, if it is above 0."""
        if not limit or (on_cpu(norm) and norm <= limit):  # asking a device would wait for it
            return
        factor = (limit / norm).clamp(max=1)

        def shrink(share: Weights) -> None:
            for group in _groups({name: x.grad for name, x in share.items() if x.grad is not None}):
                gradients = list(group.values())
                foreach.mul_(gradients, factor.to(gradients[0].device))

        self._engine.lanes.map(shrink, self._shares)

    def clear(self) -> None:
        for weight in self._engine.parameters.values():
            weight.grad = None


def _groups(tensors: Weights) -> list[Weights]:
    """The CPU takes a large tensor alone, while it is in the cache. The others go together by
    device, since a call for each would cost more than the work."""
    groups: dict[object, Weights] = defaultdict(dict)
    for name, tensor in tensors.items():
        groups[name if on_cpu(tensor) and tensor.numel() > _LARGE else tensor.device][name] = tensor
    return list(groups.values())


def _clip_values(gradients: list[Tensor], limit: float) -> Sequence[Tensor]:
    """Clip in place, and return the squared norms. Each is not finite if it was not before."""
    if not limit:
        return _squared_norms(gradients)
    before = torch.stack(_squared_norms(gradients))
    foreach.clamp_min_(gradients, -limit)
    foreach.clamp_max_(gradients, limit)
    return torch.stack(_squared_norms(gradients)).where(before.isfinite(), before).unbind()


def _squared_norms(gradients: list[Tensor]) -> list[Tensor]:
    if on_cpu(gradients[0]):
        return [flat @ flat for flat in map(torch.ravel, gradients)]
    return list(torch.stack(foreach.norm(gradients)).square().unbind())


@dataclass
class LossScaler:
    """Keeps float16 gradients from vanishing, by scaling the loss up as far as is safe."""

    enabled: bool
    scale: float = 2.0**15
    clean_updates: int = 0
    """Updates since the last overflow."""

    @property
    def factor(self) -> float:
        """What the objective is multiplied by."""
        return self.scale if self.enabled else 1.0

    def overflowed(self, grad_norm: Tensor) -> bool:
        """Tell whether this update must be skipped, and adapt the scale."""
        if not self.enabled:
            return False
        if not grad_norm.isfinite():
            self.scale /= 2
            self.clean_updates = 0
            return True
        self.clean_updates += 1
        if self.clean_updates % _CLEAN_UPDATES_TO_DOUBLE == 0:
            self.scale *= 2
        return False
