"""Whether a tensor takes the CPU's paths or a GPU's. Any other device takes the plain ones."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

_is_standing_in = False


def on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and not _is_standing_in


def on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda or _is_standing_in


@contextmanager
def cpu_as_gpu() -> Iterator[None]:
    """Send the CPU's tensors down a GPU's paths, so that those can be checked without one."""
    global _is_standing_in
    before, _is_standing_in = _is_standing_in, True
    try:
        yield
    finally:
        _is_standing_in = before
