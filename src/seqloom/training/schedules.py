"""Schedules: the learning rate of each update, and what to do after each validation."""

import math
from dataclasses import dataclass
from enum import Enum

from seqloom.settings.trainer import ScheduleSettings


class Verdict(Enum):
    """What a schedule makes of a validation."""

    KEEP = "keep"
    REVERT = "revert"
    STOP = "stop"
    """Revert, and end training."""


@dataclass
class ScheduleState:
    """All that a schedule remembers."""

    scale: float = 1.0
    """What the cuts so far have multiplied the rate by."""
    reference: float | None = None
    """The score that the next validation is compared with."""
    reverts: int = 0


class Schedule:
    """Keeps the rate constant. The other schedules override parts of it."""

    reverts = False
    """Whether it may send the weights back to those of an earlier validation."""

    def __init__(self, settings: ScheduleSettings, lr: float) -> None:
        self.settings = settings
        self.lr = lr
        self.state = ScheduleState()

    @property
    def has_attempts_left(self) -> bool:
        return self.state.reverts < self.settings.attempts

    def rate(self, step: int, before: float, after: float) -> float:
        """Return an update's rate, given the share of the budget spent before and after it."""
        return self.lr * self.state.scale

    def judge(self, score: float) -> Verdict:
        """Take note of a validation's score, of which less is better."""
        return Verdict.KEEP

    def end_epoch(self, epoch: int, spent: float) -> None:
        """Take note that the epoch with this number, counted from 1, has ended."""

    def _cut(self) -> None:
        self.state.scale /= self.settings.divide_by


class WarmupDecay(Schedule):
    """Rises from 0, holds, and falls to 0 at the end of the budget."""

    def rate(self, step: int, before: float, after: float) -> float:
        rising = after / self.settings.warmup if self.settings.warmup else 1
        falling = (1 - before) / self.settings.decay if self.settings.decay else 1
        return self.lr * min(rising, 1, falling)


class Linear(Schedule):
    """Warms up as BERT does, to the line from the full rate at the start to 0 at the end."""

    def rate(self, step: int, before: float, after: float) -> float:
        warmup = self.settings.warmup
        return self.lr * (after / warmup if after <= warmup else max(1 - after, 0))


class InverseSqrt(Schedule):
    """Rises for some updates, and then falls with the square root of their number."""

    def rate(self, step: int, before: float, after: float) -> float:
        share = step / self.settings.warmup_steps
        return self.lr * min(share, share**-0.5)


class EpochDecay(Schedule):
    """Cuts the rate after every epoch from a given one."""

    def end_epoch(self, epoch: int, spent: float) -> None:
        first = self.settings.from_epoch or 1
        if share := self.settings.from_share:
            first = math.floor(share * epoch / spent + 1e-9)
        if epoch >= first:
            self._cut()


class Plateau(Schedule):
    """Cuts the rate after a validation that does not improve."""

    def judge(self, score: float) -> Verdict:
        reference = math.inf if self.state.reference is None else self.state.reference
        if not score < reference - self.settings.margin:
            self._cut()
        if self.settings.compare == "previous" or score < reference:
            self.state.reference = score
        return Verdict.KEEP


class Revert(Schedule):
    """Goes back to the last accepted weights after a worse result, and cuts the rate."""

    reverts = True

    def judge(self, score: float) -> Verdict:
        state = self.state
        worse = state.reference is not None and score > state.reference
        can_cut = self.lr * state.scale > self.settings.lowest_lr
        if math.isfinite(score) and not (worse and can_cut):
            state.reference = score
            return Verdict.KEEP
        if not self.has_attempts_left:
            return Verdict.STOP
        state.reverts += 1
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
