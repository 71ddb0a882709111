"""Averages of weights: over the last updates, or over what a run has saved."""

from collections.abc import Iterable, Mapping
from itertools import chain

import torch
from torch import Tensor

from seqloom.errors import InputError
from seqloom.runs.checkpoints import read_snapshot, snapshots_of, whole_checkpoints
from seqloom.runs.folder import RunFolder
from seqloom.runs.weights import Weights, copy_of
from seqloom.settings.trainer import TrainerSettings
from seqloom.training.state import TrainState


@torch.no_grad()
def add_to_mean(mean: Weights, weights: Mapping[str, Tensor], count: int) -> None:
    """Turn the mean of `count` - 1 sets into that of `count`. Integers take the newest value."""
    for name, tensor in weights.items():
        if count == 1 or not tensor.is_floating_point():
            mean[name] = tensor.detach().clone()
            continue
        before = mean[name].to(tensor.device)
        if tensor.requires_grad:
            mean[name] = before.lerp_(tensor, 1 / count)
        else:  # it may be a mask, whose infinities would turn into NaN
            mean[name] = before.lerp(tensor, 1 / count).where(before != tensor, tensor)


def mean_of(sets: Iterable[Mapping[str, Tensor]]) -> Weights:
    mean: Weights = {}
    for count, weights in enumerate(sets, 1):
        add_to_mean(mean, weights, count)
    return mean


def update_running_average(state: TrainState, weights: Weights) -> None:
    state.progress.averaged_updates += 1
    add_to_mean(state.average, weights, state.progress.averaged_updates)


def final_weights(
    state: TrainState, current: Weights, settings: TrainerSettings, run: RunFolder
) -> Weights:
    """Return the weights that `train.final` names."""
    final = settings.train.final
    if final == "best":
        return state.best
    if final == "running-average" and state.progress.averaged_updates:
        return state.average
    if final == "checkpoint-average":
        snapshots = snapshots_of(run)
        earlier = [snapshots[step] for step in reversed(snapshots) if step < state.progress.step]
        newest = earlier[: settings.checkpoint.snapshots - 1]
        return mean_of(chain(map(read_snapshot, newest), [copy_of(current)]))
    return current


def mean_of_last_saved(run: RunFolder, count: int) -> Weights:
    """Average the newest checkpoints. Where too few are kept, snapshots make up the number."""
    checkpoints = whole_checkpoints(run)
    snapshots = snapshots_of(run) if len(checkpoints) < count else {}
    steps = sorted(checkpoints.keys() | snapshots.keys())
    if not 1 <= count <= len(steps):
        raise InputError(
            f"cannot average the last {count}: {run.path} has weights from {len(steps)} steps "
            "(checkpoint.keep and checkpoint.snapshots say how many stay)"
        )

    def weights_at(step: int) -> Weights:
        if step in checkpoints:
            return checkpoints[step].tensors("model")
        return read_snapshot(snapshots[step])

    return mean_of(map(weights_at, steps[-count:]))
