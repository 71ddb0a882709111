"""CUDA graphs: a function's forward pass in one call of the host, and its backward pass in another.

Launching a kernel takes the host longer than a small model's kernel takes the GPU. A graph replays
the launches that it has recorded, on the same memory, so it serves one set of shapes. Callers round
their sizes up, so that a few graphs serve all batches.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seqloom.data.layout import RowMajor
from seqloom.kernels.devices import Tensors
from seqloom.kernels.gpu.fusion import Fused
from seqloom.kernels.gpu.proofs import note_failure
from seqloom.kernels.gpu.recording import Memory, Recording, has_room

_CALLS_BEFORE_RECORDING = 2
_MOST_RECORDINGS = 128

_current: ContextVar[Callable[..., Tensors] | None] = ContextVar("graphs", default=None)


def may_replay() -> bool:
    """Tell whether sizes are to be rounded. Results never depend on what has been recorded."""
    return _current.get() is not None and Fused.has_compiler and torch.is_grad_enabled()


def rounded(size: int, per_octave: int) -> int:
    """Round up to one of that many sizes between a power of two and the next."""
    step = max(2 ** (size.bit_length() - 1) // per_octave, 1)
    return -(-size // step) * step


def replayed(function: Callable[..., Tensors], *arguments: Any) -> Tensors:
    """Call the function, or replay the recording of a call that was like this one.

    The arguments are tensors, row-major layouts, and hashable constants. The function may read no
    other tensor, and no array but through `kept_on`. It must not wait for the device.
    """
    call = _current.get()
    return call(function, arguments) if call and may_replay() else function(*arguments)


class Graphs:
    """The recordings of one model. A function's nth call in a forward pass has its own."""

    def __init__(self) -> None:
        self._sites: dict[Hashable, _Site] = defaultdict(_Site)
        self._works = True

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Enter this for one forward pass and its one backward pass."""
        token = _current.set(partial(self._call, Counter()))
        try:
            yield
        finally:
            _current.reset(token)

    def _call(self, calls: Counter[Any], function: Callable[..., Tensors], given: Any) -> Tensors:
        calls[function] += 1
        site = self._sites[function, calls[function]]
        arguments = [x.contiguous() if isinstance(x, Tensor) else x for x in given]
        try:
            recording = site.find(function, arguments) if self._works else None
        except (RuntimeError, ArithmeticError) as error:
            self._works, recording = False, None
            self._sites.clear()
            note_failure("a CUDA graph", "each kernel is launched on its own", error)
        return recording(arguments) if recording else function(*arguments)


class _Site:
    """The recordings of one place in a model. Only one runs at a time, so they share memory."""

    def __init__(self) -> None:
        self._memory = Memory()
        self._calls: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, Recording] = {}

    def find(self, function: Callable[..., Tensors], arguments: Sequence[Any]) -> Recording | None:
        """Return the recording for such a call. It is made once the call has come a few times."""
        device = next(x.device for x in arguments if isinstance(x, Tensor))
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        kind = autocast, *map(_kind_of, arguments)
        if kind not in self._recordings:
            self._calls[kind] += 1
            is_due = self._calls[kind] > _CALLS_BEFORE_RECORDING
            if not (is_due and len(self._recordings) < _MOST_RECORDINGS and has_room(device)):
                return None
            self._recordings[kind] = Recording(function, arguments, self._memory)
        recording = self._recordings[kind]
        return recording if recording.is_proved else None


def _kind_of(argument: Any) -> Hashable:
    if isinstance(argument, nn.Parameter):  # it is read where it lies
        return argument.data_ptr(), argument.requires_grad
    if isinstance(argument, Tensor):
        return argument.shape, argument.dtype, argument.requires_grad
    if isinstance(argument, RowMajor):
        return len(argument.rows), len(argument.lengths), argument.longest
    return argument
