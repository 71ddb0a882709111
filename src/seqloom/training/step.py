"""One update of the weights: forward, backward, clip and step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seqloom.parallel.engine import Engine
from seqloom.parallel.micro_batches import MicroBatch
from seqloom.settings.trainer import TrainerSettings
from seqloom.training.gradients import Gradients, LossScaler
from seqloom.training.lane_optimizer import LaneOptimizer
from seqloom.training.task import Task


@dataclass(frozen=True)
class StepResult:
    counts: dict[str, float]
    """The batch's counts, over all ranks."""
    grad_norm: Tensor
    """The norm of the gradient before it was clipped to `train.clip_norm`."""


class TrainStep:
    """Updates a task's model from the micro-batches of one batch."""

    def __init__(self, task: Task, engine: Engine, settings: TrainerSettings) -> None:
        self.task = task
        self.engine = engine
        self.settings = settings
        self.optimizer = LaneOptimizer(engine, settings.optimizer)
        self.gradients = Gradients(engine, self.optimizer.shares, settings.train.weight_penalty)
        self.loss_scaler = LossScaler(enabled=settings.train.precision == "float16")

    def __call__(
        self, micro_batches: Sequence[MicroBatch], step: int, lr: float, window_tokens: int
    ) -> StepResult:
        """`window_tokens` is how many tokens a full batch of streams has, or 0 without streams."""
        engine = self.engine
        train = self.settings.train

        # Losses are sums, and each is divided by its count over all micro-batches and ranks.
        counts = engine.world.all_sum(engine.counts(micro_batches))
        divisors = counts | {"tokens": self._divisor(counts, window_tokens)}
        scale = self.loss_scaler.factor
        loss_weights = {
            name: scale / (divisors[count] or 1) for name, count in self.task.objective.items()
        }

        def forward(micro_batch: MicroBatch) -> Tensor:
            sums = engine.forward(micro_batch)
            return torch.stack([sums[name] * weight for name, weight in loss_weights.items()]).sum()

        key = train.seed, step
        self.task.begin_update(key)
        with engine.precision.training_products():
            per_lane = engine.backward(forward, micro_batches, key)

        if self.task.counts_tokens:  # its own count has come too late for the loss weights
            counts |= self._counted_tokens(micro_batches)
        divisor = self._divisor(counts, window_tokens)
        scale *= divisor / divisors["tokens"]
        unit = 1 / divisor if self.settings.optimizer.on_sums else 1.0

        grad_norm = self.gradients.collect(per_lane, scale, clip_value=train.clip_value * unit)
        if not self.loss_scaler.overflowed(grad_norm):
            self.gradients.clip_norm(grad_norm, train.clip_norm)
            fill = counts["tokens"] / window_tokens if window_tokens else 1.0
            self.optimizer.step(lr, self.settings.optimizer.weight_decay * unit, fill)
        self.gradients.clear()
        self.task.after_update()
        return StepResult(counts, grad_norm)

    def _divisor(self, counts: Mapping[str, float], window_tokens: int) -> float:
        """Return the count that `train.divisor` names."""
        if self.settings.train.divisor == "window":
            return window_tokens
        return counts[self.settings.train.divisor] or 1

    def _counted_tokens(self, micro_batches: Sequence[MicroBatch]) -> dict[str, float]:
        tokens = sum(float(micro_batch.sums["tokens"]) for micro_batch in micro_batches)
        return self.engine.world.all_sum({"tokens": tokens})
