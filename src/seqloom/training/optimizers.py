"""The update rules."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from seqloom.kernels.newton_schulz import orthogonalise
from seqloom.kernels.torch_internals import foreach
from seqloom.settings.trainer import OptimizerSettings


class Rates(NamedTuple):
    """What changes from one update to the next."""

    lr: float
    weight_decay: float
    fill: float
    """The share of a full batch's frames that are real."""


class Optimizer:
    """Applies a rule to some weights, which are all matrices or all not. Only matrices decay.

    A weight without a gradient is left as it is. A step may overwrite the gradients.
    """

    def __init__(self, weights: list[Tensor], settings: OptimizerSettings) -> None:
        self.weights = weights
        self.settings = settings
        self.state: dict[Tensor, dict[str, Tensor]] = {}

    def initial_state(self, weight: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def update(self, weights: list[Tensor], gradients: list[Tensor], rates: Rates) -> None:
        """Change those weights, and their state, in place."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, rates: Rates) -> None:
        if not self.state:
            self.state = {weight: self.initial_state(weight) for weight in self.weights}
        if self.weights[0].dim() < 2:
            rates = rates._replace(weight_decay=0.0)
        if gradients := {x: x.grad for x in self.weights if x.grad is not None}:
            self.update(list(gradients), list(gradients.values()), rates)

    def _states(self, weights: list[Tensor], kind: str) -> list[Tensor]:
        return [self.state[weight][kind] for weight in weights]


class SGD(Optimizer):
    """Stochastic gradient descent, with the learning rate inside the velocity, as in MXNet."""

    def initial_state(self, weight: Tensor) -> dict[str, Tensor]:
        return {"velocity": torch.zeros_like(weight)} if self.settings.momentum else {}

    def update(self, weights: list[Tensor], gradients: list[Tensor], rates: Rates) -> None:
        lr, momentum = self._lr_and_momentum(rates)
        if rates.weight_decay:
            foreach.add_(gradients, weights, alpha=rates.weight_decay)
        if not self.settings.momentum:
            foreach.add_(weights, gradients, alpha=-lr)
            return
        velocities = self._states(weights, "velocity")
        foreach.mul_(velocities, momentum)
        foreach.add_(velocities, gradients, alpha=-lr)
        foreach.add_(weights, velocities)

    def _lr_and_momentum(self, rates: Rates) -> tuple[float, float]:
        return rates.lr, self.settings.momentum


class SpeechSGD(SGD):
    """SGD whose momentum has a gain of 1 and is per frame, so a batch with fewer forgets less."""

    def _lr_and_momentum(self, rates: Rates) -> tuple[float, float]:
        momentum = self.settings.momentum**rates.fill
        return rates.lr * (1 - momentum), momentum


class Adam(Optimizer):
    """PyTorch's fused Adam, with the weight decay added to the gradient."""

    decoupled_weight_decay = False

    def initial_state(self, weight: Tensor) -> dict[str, Tensor]:
        return {
            "step": weight.new_zeros((), dtype=torch.float32),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }

    def update(self, weights: list[Tensor], gradients: list[Tensor], rates: Rates) -> None:
        adam(
            weights,
            gradients,
            exp_avgs=self._states(weights, "exp_avg"),
            exp_avg_sqs=self._states(weights, "exp_avg_sq"),
            max_exp_avg_sqs=[],
            state_steps=self._states(weights, "step"),
            fused=True,
            decoupled_weight_decay=self.decoupled_weight_decay,
            amsgrad=False,
            beta1=self.settings.betas[0],
            beta2=self.settings.betas[1],
            lr=rates.lr,
            weight_decay=rates.weight_decay,
            eps=self.settings.eps,
            maximize=False,
        )


class AdamW(Adam):
    """Adam with the weight decay applied to the weights themselves."""

    decoupled_weight_decay = True


class BertAdam(AdamW):
    """AdamW without the correction of its moments' bias."""

    def update(self, weights: list[Tensor], gradients: list[Tensor], rates: Rates) -> None:
        beta1, beta2 = self.settings.betas
        means = self._states(weights, "exp_avg")
        squares = self._states(weights, "exp_avg_sq")
        foreach.add_(self._states(weights, "step"), 1)
        foreach.lerp_(means, gradients, 1 - beta1)
        foreach.mul_(squares, beta2)
        foreach.addcmul_(squares, gradients, gradients, 1 - beta2)
        denominators = foreach.sqrt(squares)
        foreach.add_(denominators, self.settings.eps)
        foreach.mul_(weights, 1 - rates.lr * rates.weight_decay)
        foreach.addcdiv_(weights, means, denominators, -rates.lr)


class Muon(Optimizer):
    """Nesterov momentum for matrices, made orthogonal and scaled to share AdamW's learning rate.

    `torch.optim.Muon` works in bfloat16, which most CPUs only emulate, one matrix at a time.
    """

    def initial_state(self, weight: Tensor) -> dict[str, Tensor]:
        return {"exp_avg": torch.zeros_like(weight)}

    def update(self, weights: list[Tensor], gradients: list[Tensor], rates: Rates) -> None:
        means = self._states(weights, "exp_avg")
        foreach.lerp_(means, gradients, 1 - self.settings.momentum)
        foreach.lerp_(gradients, means, self.settings.momentum)

        by_shape = defaultdict(list)  # matrices of one shape are orthogonalised together
        for weight, direction in zip(weights, gradients, strict=True):
            by_shape[weight.shape, weight.device].append((weight, direction))

        foreach.mul_(weights, 1 - rates.lr * rates.weight_decay)
        for (shape, _), pairs in by_shape.items():
            alike, directions = zip(*pairs, strict=True)
            updates = orthogonalise(torch.stack(directions)).unbind()
            foreach.add_(alike, updates, alpha=-rates.lr * 0.2 * max(shape) ** 0.5)
