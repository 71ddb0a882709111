"""Schedules: the learning rate of each update, and what to do after each validation."""

import math
from dataclasses import dataclass
from enum import Enum

from seqloom.training.settings import ScheduleSettings


class Verdict(Enum):
    KEEP = "keep"
    REVERT = "revert"
    STOP = "stop"
    """Revert, and end training."""


@dataclass
class Memory:
    """All that a schedule remembers."""

    scale: float = 1.0
    reference: float | None = None
    reverts: int = 0


class Schedule:
    """A constant rate. Scores are such that lower is better."""

    reverts = False

    def __init__(self, settings: ScheduleSettings, lr: float) -> None:
        self.settings, self.lr, self.memory = settings, lr, Memory()

    def rate(self, step: int, before: float, after: float) -> float:
        """For the update with this number, which takes the budget's spent share from and to."""
        return self.lr * self.memory.scale

    def judge(self, score: float) -> Verdict:
        return Verdict.KEEP

    def end_epoch(self, epoch: int, spent: float) -> None:
        """After the epoch with this number, counted from 1."""

    def _cut(self) -> None:
        self.memory.scale /= self.settings.divide_by


class WarmupDecay(Schedule):
    def rate(self, step: int, before: float, after: float) -> float:
        rising = after / self.settings.warmup if self.settings.warmup else 1
        falling = (1 - before) / self.settings.decay if self.settings.decay else 1
        return self.lr * min(rising, 1, falling)


class Linear(Schedule):
    """BERT's: after the warm-up, the line from the full rate at the start to 0 at the end."""

    def rate(self, step: int, before: float, after: float) -> float:
        warmup = self.settings.warmup
        return self.lr * (after / warmup if after <= warmup else max(1 - after, 0))


class InverseSqrt(Schedule):
    def rate(self, step: int, before: float, after: float) -> float:
        share = step / self.settings.warmup_steps
        return self.lr * min(share, share**-0.5)


class EpochDecay(Schedule):
    def end_epoch(self, epoch: int, spent: float) -> None:
        share = self.settings.from_share
        first = math.floor(share * epoch / spent + 1e-9) if share else self.settings.from_epoch or 1
        if epoch >= first:
            self._cut()


class Plateau(Schedule):
    def judge(self, score: float) -> Verdict:
        reference = math.inf if self.memory.reference is None else self.memory.reference
        if not score < reference - self.settings.margin:
            self._cut()
        if self.settings.compare == "previous" or score < reference:
            self.memory.reference = score
        return Verdict.KEEP


class Revert(Schedule):
    """Go back to the last accepted weights after a worse result, and try again at a lower rate."""

    reverts = True

    def judge(self, score: float) -> Verdict:
        memory = self.memory
        worse = memory.reference is not None and score > memory.reference
        can_cut = self.lr * memory.scale > self.settings.lowest_lr
        if math.isfinite(score) and not (worse and can_cut):
            memory.reference = score
            return Verdict.KEEP
        if memory.reverts >= self.settings.attempts:
            return Verdict.STOP
        memory.reverts += 1
        self._cut()
        return Verdict.REVERT


SCHEDULES: dict[str, type[Schedule]] = {
    "constant": Schedule,
    "warmup-decay": WarmupDecay,
    "linear": Linear,
    "inverse-sqrt": InverseSqrt,
    "epoch-decay": EpochDecay,
    "plateau": Plateau,
    "revert": Revert,
}
