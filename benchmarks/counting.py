"""Counting on the CPU what a GPU would launch.

Each operation that is no view counts as one, and so does each transfer and each call of a library.
A compiled function counts as the kernels and calls that Inductor makes of it by Triton's rules of
fusion. It is stopped there, as Triton itself needs a GPU. This uses PyTorch's private parts.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import deepcopy
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.exc import InductorError
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch.nn import functional as F
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from torch.utils._pytree import tree_leaves

_NO_WORK = ("empty", "new_empty", "_unsafe_view", "unsafe_split", "_record_function")
_LIBRARY_CALLS = (torch, "lstm"), (F, "scaled_dot_product_attention"), (F, "dropout")
"""On a GPU each is one call, and one more for its gradient. The CPU would take them apart."""


def launches(work: Callable[[], object], shape: tuple[int, ...] | None = None) -> int:
    """Count the launches of some work or, given a shape, those that touch such a tensor."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(torch._inductor, "compile", _compile))
        stack.enter_context(config.patch(fx_graph_cache=False))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        for _ in range(3):  # these compile the kernels, and prove them
            work()
        for module, name in _LIBRARY_CALLS:
            stack.enter_context(patch.object(module, name, partial(_as_one, getattr(module, name))))
        counter = stack.enter_context(_Counter(shape))
        work()
    return counter.launches


class _Counter(TorchDispatchMode):
    def __init__(self, shape: tuple[int, ...] | None) -> None:
        super().__init__()
        self.shape = shape
        self.launches = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_transfer = function is torch.ops.aten.lift_fresh.default  # `torch.from_numpy`
        if is_transfer or not (function.is_view or function.__name__.startswith(_NO_WORK)):
            shapes = [x.shape for x in tree_leaves((args, result)) if isinstance(x, Tensor)]
            self.launches += self.shape is None or self.shape in (
                *shapes,
                *(x[::-1] for x in shapes),
            )
        return result


def _count(launches: int) -> None:
    if isinstance(counter := _get_current_dispatch_mode(), _Counter):
        counter.launches += launches


def _compile(graph: Any, inputs: Any, options: dict[str, Any]) -> Any:
    return compile_fx(graph, inputs, _scheduled, options)


def _scheduled(graph: Any, inputs: Any, **options: Any) -> Any:
    """Return a function that counts the graph's fused kernels, and runs it as it stands."""
    kernels = []

    def stop(nodes: list[Any]) -> None:
        kernels.extend(node for node in nodes if not isinstance(node, NopKernelSchedulerNode))
        raise NotImplementedError

    with config.patch(cpu_backend="triton", _post_fusion_custom_pass=stop), suppress(InductorError):
        compile_fx_inner(deepcopy(graph), inputs, **options)
    if not kernels:
        raise SystemExit("Inductor did not get as far as fusing")

    def run(arguments: list[Any]) -> Any:
        _count(len(kernels))
        with _disable_current_modes():
            return graph(*arguments)

    run._boxed_call = True
    return run


def _as_one(function: Any, *args: Any, **kwargs: Any) -> Any:
    if function.__name__ == "dropout" and not args[1]:
        return args[0]
    inputs = [x for x in tree_leaves(args) if isinstance(x, Tensor) and x.requires_grad]
    return _OneCall.apply(partial(function, *args, **kwargs), *inputs)


class _OneCall(torch.autograd.Function):
    """Calls a function of some tensors out of the counter's sight, and counts 1 each way."""

    @staticmethod
    def forward(ctx: Any, call: Callable[[], Any], *inputs: Tensor) -> Any:
        _count(1)
        with _disable_current_modes(), torch.enable_grad():
            result = call()
            ctx.ends = tree_leaves(result), inputs
            return result.detach() if isinstance(result, Tensor) else (*map(torch.detach, result),)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> Any:
        _count(1)
        with _disable_current_modes():
            return None, *torch.autograd.grad(*ctx.ends, d_outputs)
