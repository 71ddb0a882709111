"""Telling whether a model and its examples are those that a run began with."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import date
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqloom.runs.weights import weights_of


def content_of(value: Any, is_in_object: bool = False) -> bytes | None:
    """Write out an example's data, or return None if some object in it is not understood.

    An object's attributes are read, but not those of objects in it, which may lead anywhere.
    """
    if isinstance(value, Tensor):
        dense = value.detach().to_dense().cpu().contiguous()
        data = dense.flatten().view(torch.uint8).numpy().tobytes() if dense.numel() else b""
        return f"{dense.dtype}{tuple(dense.shape)}".encode() + data
    if hasattr(value, "__array_interface__") and not isinstance(value, np.generic):
        value = np.asarray(value)  # an image, perhaps
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.dtype}{value.shape}".encode() + value.tobytes()
    if value is None or isinstance(
        value, str | bytes | Number | np.generic | PurePath | date | Enum
    ):
        return f"{value!s},".encode(errors="backslashreplace")
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    elif not isinstance(value, Mapping | tuple | list) and not is_in_object:
        is_in_object = bool(getattr(value, "__dict__", None))
        value = vars(value) if is_in_object else value
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if not isinstance(value, tuple | list | np.ndarray):
        return None
    parts = [f"[{len(value)}".encode()]
    for part in value:
        if (content := content_of(part, is_in_object)) is None:
            return None
        parts.append(content)
    return b"".join(parts)


def describe_model(model: nn.Module) -> dict[str, Any]:
    """Describe the model's weights, and the kinds and options of PyTorch's own layers in it."""
    weights = {}
    for name, tensor in weights_of(model).items():
        is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        weights[name] = f"{'frozen, ' if is_frozen else ''}of shape {tuple(tensor.shape)}"
    options = {}
    for name, module in model.named_modules():
        if type(module).__module__.startswith("torch.nn."):
            options[f"the class of {name or 'the model'}"] = type(module).__name__
            for option in getattr(module, "__constants__", ()):
                value = getattr(module, option, None)
                if isinstance(value, bool | int | float | str):
                    options[f"{name}.{option}".lstrip(".")] = str(value)
    return {"weights": weights, "options": options}


def model_differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Say how two results of `describe_model` differ.

    An option that only one has is no difference, as another version of PyTorch may have added it.
    """
    weights = stored["weights"] | current["weights"]
    options = [name for name in current["options"] if name in stored["options"]]
    differences = []
    for part, names in ("weights", weights), ("options", options):
        for name in names:
            before = stored[part].get(name, "absent")
            after = current[part].get(name, "absent")
            if before != after:
                differences.append(f"{name} was {before} and is now {after}")
    return differences
