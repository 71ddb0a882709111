"""All that the trainer sees of a task."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from torch import nn

from seqloom.nn.stages import State
from seqloom.parallel.lanes import Lanes
from seqloom.parallel.micro_batches import Sums
from seqloom.settings.schema import Flat

M = TypeVar("M", bound=nn.Module)

Metrics = dict[str, float | str]


@dataclass(frozen=True)
class Decoded:
    """What decoding a data set gave: its metrics, and the outputs in the order of the corpus."""

    metrics: Metrics = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)


class Task(Generic[M]):
    """A model with its loss, its metrics and, for validation, its decoding."""

    objective: ClassVar[Mapping[str, str]] = {"loss": "tokens"}
    """The sums that are minimised, each with the count that it is divided by."""

    higher_is_better: Collection[str] = ()
    """The metrics of which more is better."""

    later_wins_ties: ClassVar[bool] = False
    """Whether, of two validations with the best score, the later one's weights are kept."""

    counts_tokens: ClassVar[bool] = False
    """Whether the loss has a sum `tokens`, which replaces the count that a batch comes with."""

    is_pure: ClassVar[bool] = True
    """Whether running the model changes nothing, so lanes may share it and graphs replay it."""

    fills_lanes: ClassVar[bool] = False
    """Whether its batches have so many positions that lanes pay even for a large start."""

    decodes_loss = False
    """Whether `decode` gives all the metrics, so that validation needs no other pass."""

    def __init__(self, model: M) -> None:
        self.model = model

    def loss(self, batch: Any, state: State) -> tuple[Sums, State]:
        """Run the model from a recurrent state. Return sums over the batch, and the final state."""
        output, state = self.model(batch, state)
        return self.criterion(output, batch), state

    def criterion(self, output: Any, batch: Any) -> Sums:
        """Take the sums from the model's output. A model that is split over devices needs this."""
        raise NotImplementedError

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        """Turn the loss's sums and the batches' counts into figures. `loss` is among them."""
        return {"loss": sums["loss"] / max(sums["tokens"], 1), "tokens": int(sums["tokens"])}

    def decode(self, dataset: Any, lanes: Lanes, final: bool) -> Decoded:
        """Decode a data set and score the result. Only the `final` scores need the best search."""
        return Decoded()

    def calibrate(self, valid: Any, lanes: Lanes) -> Flat:
        """Choose, for the final weights, the settings that were left to the validation data.

        It is called on a shallow copy of the task, which keeps to them from then on. They are
        stored with the model.
        """
        return {}

    def baselines(self, train: Any, valid: Any) -> Metrics:
        """Score on the validation data what needs no training, if the metrics do not have that."""
        return {}

    def chance_in(self, metric: str, first: Metrics, second: Metrics) -> float:
        """Say by how much chance alone may set two models apart on the same data."""
        return 0.0

    def begin_epoch(self, epoch: int) -> dict[str, float]:
        """Adapt the model to the epoch, and return what should be logged about that."""
        return {}

    def begin_update(self, key: tuple[int, ...]) -> None:
        """Draw what all of an update's micro-batches share, from numbers that all ranks have."""

    def after_update(self) -> None:
        """Bring the weights back within their limits."""

    def after_validation(self, metrics: Metrics) -> None:
        """Warn of whatever the metrics show to be wrong."""


def perplexity(loss: float) -> float:
    """Turn a mean loss in nats into a perplexity, which is infinite past what a float holds."""
    return math.exp(loss) if loss < 700 else math.inf


def bits(nats: float) -> float:
    return nats / math.log(2)
