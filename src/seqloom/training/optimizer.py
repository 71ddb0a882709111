"""From gradients to new weights: add up the lanes, unscale, penalise, clip, apply the rule."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from seqloom.training.engine import Engine
from seqloom.training.rules import Step, muon, rule_for
from seqloom.training.settings import TrainerSettings
from seqloom.training.tallies import added
from seqloom.training.weights import Weights

_CLEAN_STEPS_TO_DOUBLE = 2000


@dataclass
class Counters:
    updates: int = 0
    loss_scale: float = 2.0**15
    clean: int = 0


class Optimizer:
    """Its state is kept by parameter name, so it does not depend on how the model is split."""

    def __init__(self, engine: Engine, settings: TrainerSettings) -> None:
        self.engine, self.settings, self.train = engine, settings.optimizer, settings.train
        self.parameters = engine.parameters
        self.state: Weights = {}
        self.counters = Counters()
        self._scales = settings.train.precision == "float16"
        self._shares = self._share_out()

    @property
    def loss_scale(self) -> float:
        """What the objective must be multiplied by, to keep float16 gradients from vanishing."""
        return self.counters.loss_scale if self._scales else 1.0

    def reset(self) -> None:
        self.state, self.counters.updates = {}, 0

    def restore(self, state: Weights) -> None:
        for key, moment in state.items():
            if (weight := self.parameters.get(key.partition("/")[0])) is not None:
                self.state[key] = moment.to(weight, copy=True)

    @torch.no_grad()
    def step(self, sets: list[Weights], lr: float, divisor: float, fill: float) -> Tensor:
        """Apply the sum of the sets of gradients. Returns its norm, before clipping by norm."""
        unit, lanes = 1 / divisor if self.settings.on_sums else 1.0, self.engine.lanes
        shares = lanes.map(
            lambda names: {n: self._prepare(n, sets, unit) for n in names}, self._shares
        )
        norm = self.engine.squared_norm(added(shares)).sqrt()
        if self._scales and self._overflowed(norm):
            return norm
        limit = self.train.clip_norm
        clips = limit > 0 and not (norm.is_cpu and norm <= limit)  # a device is not asked
        shrink = (limit / norm).clamp(max=1) if clips else None
        self.counters.updates += 1

        def apply(names: list[str]) -> None:
            alike = defaultdict(list)
            for name in names:
                weight = self.parameters[name]
                if shrink is not None:
                    sets[0][name] *= shrink.to(weight.device)
                alike[rule_for(self.settings.name, name, weight), weight.dim() > 1].append(name)
            for (rule, decays), group in alike.items():
                rates = lr, self.settings.weight_decay * unit * decays, fill
                tensors = [self.parameters[n] for n in group], [sets[0][n] for n in group]
                count = self.counters.updates
                rule(Step(self.settings, count, *rates, group, *tensors, self.state))

        lanes.map(apply, self._shares)
        return norm

    def _prepare(self, name: str, sets: list[Weights], unit: float) -> Tensor:
        """Make the first set's gradient the one to apply, and return its squared norm."""
        gradient, weight = sets[0][name], self.parameters[name]
        for other in sets[1:]:
            gradient += other[name]
        if self._scales:
            gradient /= self.loss_scale
        if self.train.weight_penalty and weight.dim() > 1:
            gradient.add_(weight, alpha=2 * self.train.weight_penalty)
        square = _square(gradient)
        if limit := self.train.clip_value * unit:  # clipping must not hide an overflow
            square = _square(gradient.clamp_(-limit, limit)).where(square.isfinite(), square)
        return square

    def _overflowed(self, norm: Tensor) -> bool:
        """Adapt the loss scale. An update that overflowed is skipped."""
        overflowed, counters = not bool(norm.isfinite()), self.counters
        counters.clean = 0 if overflowed else counters.clean + 1
        if overflowed:
            counters.loss_scale /= 2
        elif counters.clean % _CLEAN_STEPS_TO_DOUBLE == 0:
            counters.loss_scale *= 2
        return overflowed

    def _share_out(self) -> list[list[str]]:
        """Divide the parameters among the lanes, by the work that their updates take."""

        def work(name: str) -> int:
            weight = self.parameters[name]
            orthogonal = rule_for(self.settings.name, name, weight) is muon
            return weight.numel() * (1 + orthogonal * min(weight.shape) // 4)

        shares: list[list[str]] = [[] for _ in range(self.engine.lanes.count)]
        loads = [0] * len(shares)
        for name in sorted(self.parameters, key=work, reverse=True):
            lane = loads.index(min(loads))
            shares[lane].append(name)
            loads[lane] += work(name)
        return shares


def _square(gradient: Tensor) -> Tensor:
    flat = gradient.reshape(-1)
    return flat @ flat
