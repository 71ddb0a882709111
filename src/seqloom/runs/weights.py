"""A model's tensors by name: copying, writing and reading them."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from seqloom.errors import InputError, first_few

Weights = dict[str, Tensor]

_SHARED_TYPES = torch.float32, torch.bfloat16, torch.float16


def weights_of(model: nn.Module) -> Weights:
    """Return the live tensors of the `state_dict`. A tied one is there once, by its first name."""
    weights: Weights = {}
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            weights[name] = tensor
    return weights


def copy_of(weights: Mapping[str, Tensor]) -> Weights:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.items()}


@torch.no_grad()
def assign(
    live: Weights,
    values: Mapping[str, Tensor],
    origin: object = "the weights",
    shared: Collection[str] = (),
) -> None:
    """Overwrite live tensors in place, so that ties hold.

    Those that are `shared` become their values, with no copy and in the type that those have.
    """
    wrong = [
        name
        for name, tensor in live.items()
        if name not in values or values[name].shape != tensor.shape
    ]
    if wrong:
        raise InputError(
            f"{origin}: missing, or not of the shape that the settings give: {first_few(wrong)}"
        )
    for name, tensor in live.items():
        if name in shared and values[name].dtype in _SHARED_TYPES:
            tensor.data = values[name].detach()
        else:
            tensor.copy_(values[name])


def inherit(live: Weights, source: Weights) -> None:
    """Take another model's weights. Rows that a larger vocabulary adds start as the mean row."""
    values = dict(source)
    for name, tensor in source.items():
        if name in live and tensor.dim() and (new_rows := len(live[name]) - len(tensor)) > 0:
            mean = tensor.detach().mean(0, keepdim=True)
            values[name] = torch.cat([tensor.detach(), mean.repeat_interleave(new_rows, dim=0)])
    assign(live, values, "train.init_from")


def to_bytes(weights: Mapping[str, Tensor]) -> bytes:
    """Serialise the tensors as a safetensors file."""
    return safetensors.torch.save(_apart(weights), {"format": "pt"})


def write_weights(
    path: Path, weights: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    """Write the tensors as a safetensors file, without holding a copy of them."""
    path.touch()
    usual_mode = path.stat().st_mode  # the library's is that of a temporary file
    try:
        safetensors.torch.save_file(_apart(weights), path, metadata or {"format": "pt"})
    except safetensors.SafetensorError as error:
        if not (number := re.search(r"os error (\d+)", str(error))):
            raise
        raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from error
    path.chmod(usual_mode)


def read_weights(path: Path) -> Weights:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _apart(weights: Mapping[str, Tensor]) -> Weights:
    tensors = {}
    storages = set()
    for name, live in weights.items():
        tensor = live.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in storages else tensor  # views are refused
        storages.add(storage)
    return tensors
