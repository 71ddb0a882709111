"""The user's loss function as a task."""

import re
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqloom.data.dataset import Dataset
from seqloom.errors import InputError, first_few, log, suggestion
from seqloom.nn.stages import State
from seqloom.parallel.engine import Engine
from seqloom.parallel.micro_batches import MicroBatch, Sums
from seqloom.runs.events import EVENT_KEYS
from seqloom.tasks.custom.collate import map_tensors
from seqloom.tasks.custom.corpus import CollatedBatch, seed_generators
from seqloom.tasks.custom.settings import FitTrainSettings
from seqloom.training.task import Metrics, Task

UserLoss = Callable[[Any, Any], Mapping[str, Any]]

_EXPECTED = '{"loss": summed_loss, "tokens": count}'
_RESERVED = (*EVENT_KEYS, "examples", "seconds", "lr", "grad_norm")
"""The names under which the trainer logs figures of its own."""

_LESS_IS_BETTER = re.compile(
    r"loss(es)?|err(or)?s?|wrong|incorrect|mistakes?|miss(es|ed)?|costs?|penalty|perplexity|ppl"
    r"|entropy|xent|b?ce|nll|bp[bc]|distance|edits?|[wcp]er|r?mse|map?e|sse|huber|kl|l[12]"
)
_MORE_IS_BETTER = re.compile(
    r"acc(uracy)?|correct|right|hits?|match(es)?|exact|f1|precision|recall|auc|iou|bleu|chrf"
    r"|reward|likelihood"
)
_NEGATION = re.compile(r"neg(ative|ated)?|minus|no[nt]?|free|less|inverse")


class FunctionTask(Task[nn.Module]):
    """Minimises the `loss` that a function returns over its `tokens`, and reports any other key."""

    counts_tokens = True
    is_pure = False  # a stock module draws from one generator, and updates its buffers

    def __init__(self, model: nn.Module, function: UserLoss, settings: FitTrainSettings) -> None:
        super().__init__(model)
        self._function = function
        self._settings = settings
        self._weight = next(model.parameters())
        """Batches go to the device that this is on."""
        is_less = any(map(_LESS_IS_BETTER.fullmatch, _words_of(settings.metric)))
        if settings.metric_goal == "max" or (settings.metric_goal == "auto" and not is_less):
            self.higher_is_better = (settings.metric,)

    def loss(self, batch: CollatedBatch, state: State) -> tuple[Sums, State]:
        collated = batch.collated
        if not self._weight.is_cpu or self._weight.dtype == torch.float64:
            collated = map_tensors(self._beside_model, collated)
        seed_generators(*batch.random_key)
        return _checked_sums(self._function(self.model, collated)), {}

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        tokens = sums["tokens"] or 1
        further = [name for name in sums if name not in ("loss", "tokens", "examples")]
        metrics: Metrics = {"loss": sums["loss"] / tokens, "tokens": int(sums["tokens"])}
        return metrics | {name: sums[name] / tokens for name in further}

    def try_out(self, engine: Engine, dataset: Dataset) -> None:
        """Run the loss on a few examples, so that its faults are named before anything is written.

        It runs on them once more with each twice. That doubles a sum, and leaves a mean as it was.
        """
        self.model.eval()
        rows = dataset.plan().rows(0)[:2]
        with torch.enable_grad():
            once = engine.forward(MicroBatch(np.arange(len(rows)), dataset.collate(rows, 0), {}))
        self._check_metric(once)
        if not once["loss"].requires_grad:
            raise InputError(
                "the `loss` that the loss function returns does not depend on any weight that is "
                "trained; look for .item(), .detach() or torch.no_grad() on the way to it"
            )
        with torch.no_grad():
            rows = np.repeat(rows, 2, axis=0)
            twice = engine.forward(MicroBatch(np.arange(len(rows)), dataset.collate(rows, 0), {}))
        for name, value in once.items():
            if value and 0.8 < float(twice[name] / value.detach()) < 1.25:
                log.warning(
                    "`%s` seems to be a mean: it was %.4g for a batch, and %.4g for the same "
                    'examples twice. Return sums over the batch, as reduction="sum" gives',
                    name,
                    value.detach(),
                    twice[name],
                )

    def loss_on(self, engine: Engine, dataset: Dataset) -> Callable[[], float]:
        """Make a function that takes the loss on the first batch, with the weights as they are."""
        rows = dataset.plan().rows(0)
        batch = MicroBatch(np.arange(len(rows)), dataset.collate(rows, 0), {})
        return lambda: float(engine.forward(batch)["loss"])

    def _check_metric(self, sums: Sums) -> None:
        metric = self._settings.metric
        choices = [name for name in sums if name != "tokens"]
        if metric not in choices:
            raise InputError(
                f"train.metric must be among the loss function's keys ({first_few(choices)}), "
                f"not {metric!r}{suggestion(metric, choices)}"
            )

    def require_goal(self) -> None:
        """Refuse a metric whose name does not say for certain whether less or more is better."""
        words = _words_of(self._settings.metric)
        less, more, is_negated = (
            any(map(kind.fullmatch, words))
            for kind in (_LESS_IS_BETTER, _MORE_IS_BETTER, _NEGATION)
        )
        if self._settings.metric_goal == "auto" and (less == more or is_negated):
            raise InputError(
                f"is less or more `{self._settings.metric}` better? Its name does not say, so set "
                "train.metric_goal to min or max"
            )

    def _beside_model(self, tensor: Tensor) -> Tensor:
        widens = tensor.is_floating_point() and self._weight.dtype == torch.float64
        return tensor.to(self._weight.device, torch.float64 if widens else None)


def _words_of(metric: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", metric.lower())


def _checked_sums(result: Any) -> Sums:
    """Check what the user's function has returned, and make each value a scalar tensor."""
    if not isinstance(result, Mapping):
        raise InputError(
            f"the loss function must return a dict such as {_EXPECTED}, "
            f"not a {type(result).__name__}"
        )
    if missing := [name for name in ("loss", "tokens") if name not in result]:
        raise InputError(
            f"the loss function returned no `{'` and no `'.join(missing)}`, only "
            f"{first_few(list(result)) or 'an empty dict'}; it must return at least {_EXPECTED}"
        )
    if not isinstance(result["loss"], Tensor):
        raise InputError(
            f"the loss function's `loss` must be a tensor, not a {type(result['loss']).__name__}; "
            "leave out .item() and float()"
        )
    return {name: _as_scalar(name, value) for name, value in result.items()}


def _as_scalar(name: Any, value: Any) -> Tensor:
    if not isinstance(name, str) or name in _RESERVED:
        raise InputError(
            f"the loss function cannot return the key {name!r}; "
            f"use a string other than {', '.join(_RESERVED)}"
        )
    if isinstance(value, Real):
        return torch.tensor(float(value), dtype=torch.float64)
    if not isinstance(value, Tensor) or value.numel() != 1:
        what = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise InputError(
            f"the loss function's `{name}` must be one number, summed over the batch, not of {what}"
        )
    return value.reshape(())
