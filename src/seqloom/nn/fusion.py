"""Fusing small operations with `torch.compile`, so that a GPU does not wait for their launches."""

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import chain
from operator import itemgetter
from typing import Any, ClassVar

import torch
from torch import Tensor

from seqloom.errors import is_out_of_memory, log
from seqloom.nn.jit import compile_clock

Tensors = tuple[Tensor, ...]

_MOST_VARIANTS = 256  # past PyTorch's own limit of 8, a few devices would leave some unfused

_thread = threading.local()

# float32 means float32 here, so the compiler's advice to give that up is of no use.
warnings.filterwarnings("ignore", "TensorFloat32 tensor cores", module="torch._inductor")
# It says this of any softmax whose length varies, such as that of GNMT's attention.
warnings.filterwarnings("ignore", r"\s*Online softmax is disabled", module="torch._inductor")


class Fused:
    """Wraps a function from tensors, or tuples of them, to new tensors. It may change none.

    It is compiled when first called, and its results have no gradient. There is a variant for each
    device, type and set of widths. A width is a tensor's last dimension, and a variant serves every
    size above 1 of the others. No choice that changes a result is timed.
    """

    has_compiler: ClassVar[bool] = os.environ.get("TORCH_COMPILE_DISABLE") != "1"

    def __init__(self, function: Callable[..., Tensors]) -> None:
        self.plain = function

    def __call__(self, *arguments: Any) -> Tensors:
        return self._run(_marked(arguments))

    def repeated(self, *fixed: Tensors) -> Callable[..., Tensors]:
        """Fix the first arguments, for a loop that gives the others as tuples of tensors.

        Those must have the same shapes and strides in every call. Finding the variant takes several
        times as long as launching it, so only the first call looks for it.
        """
        shortcut: Callable[..., Tensors] | None = None

        def call(*groups: Tensors) -> Tensors:
            nonlocal shortcut
            if shortcut:
                return shortcut(*groups)
            groups, _thread.graph_call = _marked(groups), None
            results = self._run((*_marked(fixed), *groups))
            graph_call, _thread.graph_call = _thread.graph_call, None
            shortcut = _replay(graph_call, groups) if graph_call else partial(self.plain, *fixed)
            return results

        return call

    def _run(self, arguments: Sequence[Any]) -> Tensors:
        if not Fused.has_compiler:
            return self.plain(*arguments)
        try:
            with torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS):
                return self._compiled(*arguments)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            results = self.plain(*arguments)  # if this fails too, the compiler is not to blame
            _do_without(getattr(error, "inner_exception", error))
            return results

    @cached_property
    def _compiled(self) -> Callable[..., Tensors]:
        _time_the_compiler()
        return torch.compile(_opaque(self.plain), dynamic=False, fullgraph=True, backend=_inductor)


def _opaque(function: Callable[..., Tensors]) -> Callable[..., Tensors]:
    """Leave Dynamo only the arguments to check, and the function to be traced as it runs.

    Reading it, Dynamo would silently lose the gradient of an `autograd.Function` under `vjp`.
    """
    whole = torch.compiler.allow_in_graph(
        lambda *arguments: tuple(result.contiguous() for result in function(*arguments))
    )

    def call(*arguments: Any) -> Tensors:
        return whole(*arguments)

    call.__code__ = call.__code__.replace()  # Dynamo tells functions apart by their code objects
    return call


def _marked(argument: Any) -> Any:
    """Give each tensor an alias of its own, whose dimensions may differ by batch, but the last."""
    if isinstance(argument, tuple):
        return tuple(map(_marked, argument))
    if isinstance(argument, Tensor):
        argument = argument.detach()
        if argument.storage_offset():  # that would make a variant of its own
            argument = argument.clone()
        torch._dynamo.maybe_mark_dynamic(argument, list(range(argument.dim() - 1)))
    return argument


def _inductor(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    """Compile as `torch.compile` would, but leave word of each call for `Fused.repeated`."""
    compiled = torch._inductor.compile(graph, examples, {"deterministic": True})

    def run(*arguments: Any) -> Any:
        results = compiled(*arguments)
        _thread.graph_call = compiled, arguments
        return results

    return run


def _replay(graph_call: tuple[Any, Any], groups: Sequence[Tensors]) -> Callable[..., Tensors]:
    """Make a function that calls the graph again, with other tensors in place of the groups'."""
    graph, arguments = graph_call
    places = {id(x): place for place, x in enumerate((*arguments, *chain(*groups)))}
    pick = itemgetter(*(places[id(x)] for x in arguments))
    return lambda *others: graph(*pick((*arguments, *chain(*others))))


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
