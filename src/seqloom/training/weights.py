"""A model's tensors by name: copying, averaging, writing and reading them."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from seqloom.errors import InputError, some

Weights = dict[str, Tensor]


def weights_of(model: nn.Module) -> Weights:
    """The live tensors. One that is tied appears once, under its first name."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def copy_of(weights: Mapping[str, Tensor]) -> Weights:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.items()}


@torch.no_grad()
def assign(live: Weights, values: Mapping[str, Tensor], origin: object = "the weights") -> None:
    """Overwrite live tensors in place, so that ties hold."""
    wrong = [n for n, t in live.items() if n not in values or values[n].shape != t.shape]
    if wrong:
        raise InputError(
            f"{origin}: missing, or not of the shape that the settings give: {some(wrong)}"
        )
    for name, tensor in live.items():
        tensor.copy_(values[name])


def are_finite(weights: Weights) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in weights.values())


@torch.no_grad()
def fold_in(mean: Weights, weights: Mapping[str, Tensor], count: int) -> None:
    """Turn the mean of `count` - 1 sets into that of `count`. Integers take the newest value."""
    for name, tensor in weights.items():
        if count > 1 and tensor.is_floating_point():
            mean[name] = mean[name].to(tensor.device).lerp_(tensor, 1 / count)
        else:
            mean[name] = tensor.detach().clone()


def mean_of(sets: Iterable[Mapping[str, Tensor]]) -> Weights:
    mean: Weights = {}
    for count, weights in enumerate(sets, 1):
        fold_in(mean, weights, count)
    return mean


def to_bytes(weights: Mapping[str, Tensor]) -> bytes:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    return safetensors.torch.save(tensors, metadata={"format": "pt"})


def read_weights(path: Path) -> Weights:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
