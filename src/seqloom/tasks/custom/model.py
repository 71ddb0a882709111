"""What `fit` asks of the user's model, and what it does to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from seqloom.errors import InputError, first_few
from seqloom.runs.weights import weights_of

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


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
