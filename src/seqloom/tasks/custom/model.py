"""A user's model: checking it, borrowing it, and knowing it again when a run goes on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from seqloom.data.records import Record
from seqloom.errors import InputError, first_few
from seqloom.runs.weights import weights_of
from seqloom.settings.schema import Flat
from seqloom.tasks.custom.settings import RECIPE

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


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


@dataclass(frozen=True)
class FitAssets(Record):
    file_name = "fit.json"

    recipe: Flat
    """The defaults that the run began with. Each call's overrides are applied to these."""
    model: dict[str, Any]
    """The description of the model that it began with."""

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        is_double = next(model.parameters()).dtype == torch.float64
        precision = {"train.precision": "float64"} if is_double else {}
        return cls(RECIPE | precision, describe_model(model))

    def refuse_other_model(self, model: nn.Module, run: Path) -> None:
        if differences := model_differences(self.model, describe_model(model)):
            raise InputError(
                f"the model is not what {run} started with: {first_few(differences)}; "
                "restore it, or give fit another folder"
            )


def check_model(model: Any) -> None:
    """Refuse a model that could not be trained, or not be saved whole."""
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    weights = weights_of(model)
    if not_tensors := [name for name, value in weights.items() if not isinstance(value, Tensor)]:
        raise InputError(
            f"the model's state_dict has entries that are not tensors ({first_few(not_tensors)}), "
            "and nothing is ever pickled; keep them in buffers"
        )
    if lazy := [name for name, tensor in weights.items() if is_lazy(tensor)]:
        raise InputError(
            f"some of the model's weights have no shape yet ({first_few(lazy)}); "
            "run it on one batch before you call fit"
        )
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("the model has no weight to train: none has requires_grad")


def fewest_rows(model: nn.Module) -> int:
    """Return the fewest examples that the model can train on at once. Batch statistics need two."""
    return 2 if any(isinstance(module, _BATCH_NORMS) for module in model.modules()) else 1


@contextmanager
def borrowed(model: nn.Module, precision: str) -> Iterator[None]:
    """Give the weights the type that training keeps them in. Afterwards return the model to its
    device, in evaluation mode."""
    device = next(model.parameters()).device
    if precision == "float64":
        model.double()
    else:
        model.float()
    try:
        yield
    finally:
        model.to(device).eval()
