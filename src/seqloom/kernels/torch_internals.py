"""All that seqloom uses of PyTorch's private interfaces, each with what is done without it.

`pyproject.toml` bounds PyTorch's version by those that this has been tested with.
"""

import ctypes
import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor


class _ForEach:
    """Applies a method of tensors to lists of them: at once, or else to one after another."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def one_by_one(tensors: Any, *arguments: Any, **options: Any) -> list[Tensor]:
            if name in ("addcmul_", "addcdiv_"):  # only for lists is the factor given by position
                arguments, options = arguments[:-1], {"value": arguments[-1]}
            columns = [x if isinstance(x, list | tuple) else [x] * len(tensors) for x in arguments]
            rows = zip(tensors, *columns, strict=True)
            return [getattr(tensor, name)(*own, **options) for tensor, *own in rows]

        return getattr(torch, f"_foreach_{name}", one_by_one)


foreach = _ForEach()

outside_compiler = getattr(torch, "_disable_dynamo", torch.compiler.disable)
"""Keeps a function out of its caller's `torch.compile`. The public one is slow to import."""


def flash_attention() -> Callable[..., Any] | None:
    """Return the operator behind `varlen_attn`. Without it, attention is padded."""
    return getattr(torch.ops.aten, "_flash_attention_forward", None)


@cache
def parallel_for() -> int:
    """Return the address of `torch_parallel_for`, or 0, with which one thread does all."""
    with suppress(OSError, AttributeError):
        library = ctypes.CDLL("torch_cpu.dll" if os.name == "nt" else torch._C.__file__)
        return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0
    return 0


# `Fused` calls the rest, and goes on an operation at a time if one of them fails.


def allowing_variants(count: int) -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=count)


def compile_graph(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    return torch._inductor.compile(graph, examples, {"deterministic": True})


def mark_dynamic(tensor: Tensor, dimensions: list[int]) -> None:
    with suppress(AttributeError):  # each size then gets a variant of its own
        torch._dynamo.maybe_mark_dynamic(tensor, dimensions)


@cache
def time_the_compiler(clock: Any) -> None:
    torch._dynamo.on_compile_start(clock.on_start)
    torch._dynamo.on_compile_end(clock.on_end)


# float32 means float32 here, so the compiler's advice to give that up is of no use.
warnings.filterwarnings("ignore", "TensorFloat32 tensor cores", module="torch._inductor")
# It says this of any softmax whose length varies, such as that of GNMT's attention.
warnings.filterwarnings("ignore", r"\s*Online softmax is disabled", module="torch._inductor")
