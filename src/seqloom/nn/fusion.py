"""Fusing small operations with `torch.compile`, so that a GPU does not wait for their launches."""

import warnings
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from seqloom.errors import is_out_of_memory, log
from seqloom.nn.jit import compile_clock

_MOST_VARIANTS = 256  # past PyTorch's own limit of 8, a few devices would leave some unfused

# float32 means float32 here, so the compiler's advice to give that up is of no use.
warnings.filterwarnings("ignore", "TensorFloat32 tensor cores", module="torch._inductor")


def varying(x: Tensor, dimensions: int = 1) -> Tensor:
    """Mark that many first dimensions of a `Fused` function's argument as differing by batch."""
    for dimension in range(dimensions):
        torch._dynamo.maybe_mark_dynamic(x, dimension)
    return x


class Fused:
    """Wraps a function of tensors that changes none of them. It is compiled when first called.

    There is a variant for each device, type and set of widths, with and without gradients. It
    serves every size above 1 of what is `varying`. No choice that changes a result is timed.
    """

    has_compiler: ClassVar[bool] = True

    def __init__(self, function: Callable[..., Any]) -> None:
        self.plain = function

    def __call__(self, *arguments: Any) -> Any:
        if not Fused.has_compiler:
            return self.plain(*arguments)
        try:
            with torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS):
                return self._compiled(*arguments)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            result = self.plain(*arguments)  # if this fails too, the compiler is not to blame
            _do_without(getattr(error, "inner_exception", error))
            return result

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        _time_the_compiler()
        return torch.compile(self.plain, dynamic=False, options={"deterministic": True})


def _do_without(cause: BaseException) -> None:
    Fused.has_compiler = False
    log.warning(
        "torch.compile does not work here, so the GPU launches each operation on its own, which is "
        "slower. It needs Triton, a C compiler and Python's headers. (%s)",
        str(cause).partition("\n")[0],
    )


@cache
def _time_the_compiler() -> None:
    torch._dynamo.on_compile_start(compile_clock.on_start)
    torch._dynamo.on_compile_end(compile_clock.on_end)
