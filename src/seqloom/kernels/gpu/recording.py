"""Recording one call of a function, and of its gradient, as two CUDA graphs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from seqloom.data.layout import RowMajor
from seqloom.kernels.devices import Notes, Tensors, kept_on, noting_arrays
from seqloom.kernels.gpu.proofs import compare
from seqloom.kernels.torch_internals import foreach


def has_room(device: torch.device) -> bool:
    """Recordings keep their memory to themselves, so they must leave enough for everything else."""
    if device.type != "cuda":
        return False
    free, _ = torch.cuda.mem_get_info(device)
    return free > 2 * torch.cuda.max_memory_allocated(device)


class Memory:
    """What the recordings of one place in a model share."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Tensor] = {}

    def like(self, tensor: Tensor, *role: Hashable) -> Tensor:
        """Return room for such a tensor, which those with the same role have too."""
        role, size = (*role, tensor.dtype), tensor.numel()
        had = len(self._buffers.get(role, ()))
        if role not in self._buffers or had < size:
            self._buffers[role] = tensor.new_empty(max(size, 2 * had))
        return self._buffers[role][:size].view(tensor.shape)

    @cached_property
    def _pool_and_stream(self) -> tuple[Any, Any]:
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Return a function that launches what the work would. `torch.cuda.graph` would first give
        all cached memory back, which takes longer than the rest."""
        pool, stream = self._pool_and_stream
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                _end_capture(graph)
        return graph.replay


def _end_capture(graph: torch.cuda.CUDAGraph) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # The generator of random numbers refuses to draw until some capture has ended well.
        with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
            torch.zeros(1, device="cuda")
        raise


class Recording:
    """Stands for the function, with arguments like those that it was recorded with.

    It is proved if its results and gradients were the function's own. If they differ, it raises.
    """

    def __init__(
        self, function: Callable[..., Tensors], arguments: Sequence[Any], memory: Memory
    ) -> None:
        self._function = function
        self._arguments = [
            memory.like(x, "argument", place) if _is_copied(x) else x
            for place, x in enumerate(arguments)
        ]
        self._learning = [
            place for place, x in enumerate(arguments) if isinstance(x, Tensor) and x.requires_grad
        ]
        self._gradients = [memory.like(arguments[x], "gradient", x) for x in self._learning]
        self._arrays: Notes = {}
        self._device = device = self._gradients[0].device

        def undisturbed() -> Any:
            return torch.random.fork_rng([device] * (device.type != "cpu"))

        self._load(arguments)
        with undisturbed():
            results, leaves = self._forward()
            d_results = [torch.randn_like(x) for x in results]
            wanted = [x.detach() for x in results] + self._backward(results, leaves, d_results)
        self._results = [memory.like(x, "result", place) for place, x in enumerate(results)]
        self._d_results = [memory.like(x, "d_result", place) for place, x in enumerate(results)]

        def forward() -> None:
            nonlocal results, leaves
            results, leaves = self._forward()
            _copy(self._results, results)

        def backward() -> None:
            _copy(self._gradients, self._backward(results, leaves, self._d_results))

        with undisturbed():
            self._launch_forward, self._launch_backward = map(memory.record, (forward, backward))
        with undisturbed():
            found = self.forward(arguments) + self.backward(d_results)
        self.is_proved = compare(found, wanted)

    def __call__(self, arguments: Sequence[Any]) -> Tensors:
        return _Replayed.apply(self, arguments, *(arguments[place] for place in self._learning))

    def forward(self, arguments: Sequence[Any]) -> Tensors:
        self._load(arguments)
        self._launch_forward()
        return _copies(self._results)

    def backward(self, d_results: Sequence[Tensor]) -> Tensors:
        _copy(self._d_results, d_results)
        self._launch_backward()
        return _copies(self._gradients)

    def _load(self, arguments: Sequence[Any]) -> None:
        """Copy the tensors, and what was read of the layouts, to where the graphs look for them."""
        pairs, layouts = [], {}
        for own, given in zip(self._arguments, arguments, strict=True):
            if isinstance(own, RowMajor):
                layouts[own] = given
            elif _is_copied(own):
                pairs.append((own, given))
        for (make, *keys), own in self._arrays.items():
            if any(key in layouts for key in keys):
                pairs.append((own, kept_on(own.device, make, *(layouts.get(x, x) for x in keys))))
        _copy(*zip(*pairs, strict=True))

    def _forward(self) -> tuple[Tensors, list[Tensor]]:
        """Call the function on aliases, which autograd does not connect with the caller's work."""
        arguments = list(self._arguments)
        for place in self._learning:
            arguments[place] = arguments[place].detach().requires_grad_()
        kind = self._device.type
        uncached = torch.autocast(
            kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False
        )
        with noting_arrays(self._arrays), uncached:
            return self._function(*arguments), [arguments[place] for place in self._learning]

    def _backward(
        self, results: Tensors, leaves: list[Tensor], d_results: Sequence[Tensor]
    ) -> list[Tensor]:
        with (
            noting_arrays(self._arrays),
            torch.autocast(self._device.type, enabled=False),
            torch.autograd.set_multithreading_enabled(False),
        ):
            return list(torch.autograd.grad(results, leaves, d_results))


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, arguments: Sequence[Any], *_: Tensor) -> Tensors:
        ctx.recording = recording
        return recording.forward(arguments)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.recording.backward(d_results)


def _is_copied(argument: Any) -> bool:
    return isinstance(argument, Tensor) and not isinstance(argument, nn.Parameter)


def _copies(tensors: Sequence[Tensor]) -> Tensors:
    """The next replay writes to the same memory, so nothing outside may hold on to that."""
    copies = tuple(map(torch.empty_like, tensors))
    _copy(copies, tensors)
    return copies


@torch.no_grad()
def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Take one launch for each type."""
    by_type = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        by_type[target.dtype].append((target, source.contiguous()))
    for pairs in by_type.values():
        foreach.copy_(*zip(*pairs, strict=True))
