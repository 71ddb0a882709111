"""The update rules, as PyTorch optimisers."""

import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from seqloom.kernels.newton_schulz import orthogonalise
from seqloom.kernels.torch_internals import foreach

Group = dict[str, Any]
"""A parameter group: its `params` and its hyperparameters."""


class Optimizer(torch.optim.Optimizer):
    """An optimiser that says what state it keeps, so that a checkpoint can be held to it.

    A weight without a gradient is left as it is. A step may overwrite the gradients.
    """

    # PyTorch's wrapper round this method imports its compiler, which takes over a second.
    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)

    def initial_state(self, group: Group, weight: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def update(self, group: Group, weights: list[Tensor], gradients: list[Tensor]) -> None:
        """Change the weights of a group, and their state, in place."""
        raise NotImplementedError

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if not self.state[weight]:
                        self.state[weight] = self.initial_state(group, weight)
                if weights := [weight for weight in group["params"] if weight.grad is not None]:
                    self.update(group, weights, [weight.grad for weight in weights])
        return loss

    def _states(self, weights: list[Tensor], kind: str) -> list[Tensor]:
        return [self.state[weight][kind] for weight in weights]


class SGD(Optimizer):
    """Stochastic gradient descent, with the learning rate inside the velocity, as in MXNet."""

    def __init__(
        self, params: Any, lr: float, momentum: float = 0.0, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    def initial_state(self, group: Group, weight: Tensor) -> dict[str, Tensor]:
        return {"velocity": torch.zeros_like(weight)} if group["momentum"] else {}

    def update(self, group: Group, weights: list[Tensor], gradients: list[Tensor]) -> None:
        lr, momentum = self._lr_and_momentum(group)
        if group["weight_decay"]:
            foreach.add_(gradients, weights, alpha=group["weight_decay"])
        if not group["momentum"]:
            foreach.add_(weights, gradients, alpha=-lr)
            return
        velocities = self._states(weights, "velocity")
        foreach.mul_(velocities, momentum)
        foreach.add_(velocities, gradients, alpha=-lr)
        foreach.add_(weights, velocities)

    def _lr_and_momentum(self, group: Group) -> tuple[float, float]:
        return group["lr"], group["momentum"]


class SpeechSGD(SGD):
    """SGD whose momentum has a gain of 1 and is per frame, so a batch with fewer forgets less.

    A group's `fill` is the share of a full batch's frames that are real.
    """

    def _lr_and_momentum(self, group: Group) -> tuple[float, float]:
        momentum = group["momentum"] ** group.get("fill", 1.0)
        return group["lr"] * (1 - momentum), momentum


class Adam(Optimizer):
    """PyTorch's fused Adam, with the weight decay added to the gradient."""

    decoupled_weight_decay = False

    def __init__(
        self,
        params: Any,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    def initial_state(self, group: Group, weight: Tensor) -> dict[str, Tensor]:
        return {
            "step": weight.new_zeros((), dtype=torch.float32),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }

    def update(self, group: Group, weights: list[Tensor], gradients: list[Tensor]) -> None:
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
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )


class AdamW(Adam):
    """Adam with the weight decay applied to the weights themselves."""

    decoupled_weight_decay = True


class BertAdam(AdamW):
    """AdamW without the correction of its moments' bias."""

    def update(self, group: Group, weights: list[Tensor], gradients: list[Tensor]) -> None:
        beta1, beta2 = group["betas"]
        means = self._states(weights, "exp_avg")
        squares = self._states(weights, "exp_avg_sq")
        foreach.add_(self._states(weights, "step"), 1)
        foreach.lerp_(means, gradients, 1 - beta1)
        foreach.mul_(squares, beta2)
        foreach.addcmul_(squares, gradients, gradients, 1 - beta2)
        denominators = foreach.sqrt(squares)
        foreach.add_(denominators, group["eps"])
        foreach.mul_(weights, 1 - group["lr"] * group["weight_decay"])
        foreach.addcdiv_(weights, means, denominators, -group["lr"])


class Muon(Optimizer):
    """Nesterov momentum for matrices, made orthogonal and scaled to share AdamW's learning rate.

    `torch.optim.Muon` works in bfloat16, which most CPUs only emulate, one matrix at a time.
    """

    def __init__(
        self, params: Any, lr: float, momentum: float = 0.95, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    def initial_state(self, group: Group, weight: Tensor) -> dict[str, Tensor]:
        return {"exp_avg": torch.zeros_like(weight)}

    def update(self, group: Group, weights: list[Tensor], gradients: list[Tensor]) -> None:
        means = self._states(weights, "exp_avg")
        foreach.lerp_(means, gradients, 1 - group["momentum"])
        foreach.lerp_(gradients, means, group["momentum"])

        by_shape = defaultdict(list)  # matrices of one shape are orthogonalised together
        for weight, direction in zip(weights, gradients, strict=True):
            by_shape[weight.shape, weight.device].append((weight, direction))

        foreach.mul_(weights, 1 - group["lr"] * group["weight_decay"])
        for (shape, _), pairs in by_shape.items():
            alike, directions = zip(*pairs, strict=True)
            updates = orthogonalise(torch.stack(directions))
            foreach.add_(alike, updates, alpha=-group["lr"] * 0.2 * max(shape) ** 0.5)
