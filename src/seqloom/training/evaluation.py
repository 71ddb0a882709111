"""Measuring a model on a data set."""

import math

import torch

from seqloom.data.dataset import Dataset
from seqloom.data.plans import Plan
from seqloom.parallel.engine import Engine
from seqloom.parallel.micro_batches import MicroBatch, StreamState, deal_rows
from seqloom.parallel.sums import sum_dicts
from seqloom.parallel.world import World
from seqloom.training.task import Task

_PROBE_ROWS = 4


@torch.no_grad()
def sum_over(engine: Engine, dataset: Dataset, plan: Plan | None = None) -> dict[str, float]:
    """Add up the counts and the loss's sums over a data set, taking each example once."""
    engine.begin_evaluation()
    plan = plan or dataset.plan()
    streams = StreamState(engine.world)
    counts: dict[str, float] = {}
    sums: dict[str, float] = {}
    for rows in plan:
        micro_batches = engine.split(dataset, rows, 0, streams)
        engine.infer(micro_batches)
        if plan.window:
            streams.advance(micro_batches, len(rows))
        counts = sum_dicts([counts, engine.counts(micro_batches)])
        sums = sum_dicts([sums, engine.sums(micro_batches)])
    return engine.world.all_sum(counts) | engine.world.all_sum(sums)


@torch.no_grad()
def probe_loss(task: Task, engine: Engine, dataset: Dataset) -> float:
    """Return the objective on a few fixed examples, or 0 if it is not finite there.

    They make one micro-batch on the first replica, so the result is the same however the run is
    divided, even if collating them draws random numbers.
    """
    engine.begin_evaluation()
    rows = dataset.plan().rows(0)[:_PROBE_ROWS]
    hands = deal_rows(rows, World(), count=1) if engine.world.replica == 0 else []
    micro_batches = [MicroBatch(slots, dataset.collate(rows[slots], 0), {}) for slots in hands]
    engine.infer(micro_batches)
    counts = engine.world.all_sum(engine.counts(micro_batches))
    totals = counts | engine.world.all_sum(engine.sums(micro_batches))
    loss = sum(totals[name] / (totals[count] or 1) for name, count in task.objective.items())
    return loss if math.isfinite(loss) else 0.0


def weights_are_finite(engine: Engine) -> bool:
    """Tell whether all that is trained is finite, on every rank."""
    finite = all(bool(weight.isfinite().all()) for weight in engine.parameters.values())
    return all(engine.world.all_gather(finite))
