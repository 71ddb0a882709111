"""Update rules. Each changes a group of weights, and the moments kept for them, in place."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adam import adam as torch_adam

from seqloom.training.settings import OptimizerSettings
from seqloom.training.weights import Weights


@dataclass(frozen=True)
class Step:
    """One update of weights that are treated alike."""

    settings: OptimizerSettings
    count: int
    lr: float
    decay: float
    fill: float
    """The share of the nominal batch that is real."""
    names: list[str]
    weights: list[Tensor]
    gradients: list[Tensor]
    state: Weights

    def moments(self, kind: str) -> list[Tensor]:
        for name, weight in zip(self.names, self.weights, strict=True):
            if f"{name}/{kind}" not in self.state:
                self.state[f"{name}/{kind}"] = torch.zeros_like(weight)
        return [self.state[f"{name}/{kind}"] for name in self.names]


def sgd(step: Step) -> None:
    _descend(step, step.settings.momentum, step.lr)


def speech_sgd(step: Step) -> None:
    """Momentum is per frame, so a batch with fewer frames forgets less; and its gain is 1."""
    momentum = step.settings.momentum**step.fill
    _descend(step, momentum, step.lr * (1 - momentum))


def _descend(step: Step, momentum: float, lr: float) -> None:
    if step.decay:
        torch._foreach_add_(step.gradients, step.weights, alpha=step.decay)
    if not momentum:
        torch._foreach_add_(step.weights, step.gradients, alpha=-lr)
        return
    velocities = step.moments("velocity")
    torch._foreach_mul_(velocities, momentum)
    torch._foreach_add_(velocities, step.gradients, alpha=-lr)
    torch._foreach_add_(step.weights, velocities)


def adam(step: Step) -> None:
    counts = [weight.new_full((), step.count - 1, dtype=torch.float32) for weight in step.weights]
    torch_adam(
        *(step.weights, step.gradients, step.moments("mean"), step.moments("square"), [], counts),
        fused=True,
        decoupled_weight_decay=step.settings.name != "adam",
        amsgrad=False,
        beta1=step.settings.betas[0],
        beta2=step.settings.betas[1],
        lr=step.lr,
        weight_decay=step.decay,
        eps=step.settings.eps,
        maximize=False,
    )


def bert_adam(step: Step) -> None:
    """AdamW without the correction of its moments' bias."""
    means, squares = step.moments("mean"), step.moments("square")
    first, second = step.settings.betas
    torch._foreach_lerp_(means, step.gradients, 1 - first)
    torch._foreach_mul_(squares, second)
    torch._foreach_addcmul_(squares, step.gradients, step.gradients, 1 - second)
    divisors = torch._foreach_sqrt(squares)
    torch._foreach_add_(divisors, step.settings.eps)
    torch._foreach_mul_(step.weights, 1 - step.lr * step.decay)
    torch._foreach_addcdiv_(step.weights, means, divisors, -step.lr)


def muon(step: Step) -> None:
    """Nesterov momentum, made orthogonal, and scaled so that it shares AdamW's learning rate.

    `torch.optim.Muon` works in bfloat16, which most CPUs only emulate, one matrix at a time.
    """
    means, momentum = step.moments("mean"), step.settings.momentum
    torch._foreach_lerp_(means, step.gradients, 1 - momentum)
    torch._foreach_lerp_(step.gradients, means, momentum)
    alike = defaultdict(list)
    for weight, direction in zip(step.weights, step.gradients, strict=True):
        tall = weight.shape[0] > weight.shape[1]
        pair = (weight.T, direction.T) if tall else (weight, direction)
        alike[pair[0].shape, weight.device].append(pair)
    for (shape, _), pairs in alike.items():
        updates = orthogonalise(torch.stack([direction for _, direction in pairs]))
        rate = step.lr * 0.2 * shape[1] ** 0.5
        for (weight, _), update in zip(pairs, updates, strict=True):
            weight.mul_(1 - step.lr * step.decay).add_(update, alpha=-rate)


def orthogonalise(wide: Tensor) -> Tensor:
    """Bring the singular values of a stack of wide matrices near 1, by Newton-Schulz iteration.

    Each step multiplies X by a polynomial in X X^T. So the steps can run on that small square
    matrix alone, and their product be applied to X once.
    """
    x = wide / wide.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)
    gram = x @ x.mT
    product = factor = _polynomial(gram)
    for _ in range(4):
        gram = factor @ gram @ factor
        factor = _polynomial(gram)
        product = factor @ product
    return product @ x


def _polynomial(gram: Tensor) -> Tensor:
    result = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
    result.diagonal(dim1=1, dim2=2).add_(3.4445)
    return result


Rule = Callable[[Step], None]


def rule_for(optimizer: str, name: str, weight: Tensor) -> Rule:
    if optimizer == "muon":
        return muon if weight.dim() == 2 and not name.endswith("table") else adam
    return {"sgd": sgd, "speech-sgd": speech_sgd, "bert-adam": bert_adam}.get(optimizer, adam)
