"""Fusing small operations with `torch.compile`, so that a GPU does not wait for their launches."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from seqloom.errors import is_out_of_memory
from seqloom.kernels import torch_internals
from seqloom.kernels.devices import Groups, Tensors, grouped
from seqloom.kernels.gpu.proofs import compare, note_failure
from seqloom.kernels.numba_internals import compile_clock
from seqloom.kernels.torch_internals import outside_compiler

_MOST_VARIANTS = 256  # past PyTorch's own limit of 8, a few devices would leave some unfused
_PROOFS = 3  # the first step of a recurrence may be all zeros

_compiler_lock = threading.RLock()
"""Each device has a thread for its backward pass, and PyTorch 2.11 traces for the whole process."""


class _GraphCall(NamedTuple):
    graph: Callable[..., Sequence[Tensor]]
    arguments: Sequence[Any]
    """The tensors that the graph uses, in an order of its own, and their sizes."""


class Fused:
    """Wraps a function from tensors, or tuples of them, to new tensors. It may change none.

    It is compiled when first called, and its results have no gradient. There is a variant for each
    device, type and set of widths. A width is a tensor's last dimension, and a variant serves every
    size above 1 of the others. No choice that changes a result is timed. A variant's first results
    are compared with the plain function's, and nothing is fused any more if they differ.

    Finding the variant takes several times as long as launching it, so a call that is like the one
    before it does not look. The function must therefore compute the same with or without autocast.
    """

    has_compiler: ClassVar[bool] = os.environ.get("TORCH_COMPILE_DISABLE") != "1"

    def __init__(self, function: Callable[..., Any]) -> None:
        self.plain = function
        self._agreed: Counter[object] = Counter()
        """How often each variant has given what the plain function does."""
        self._graph_call: _GraphCall | None = None
        self._latest: tuple[object, Callable[..., Groups]] | None = None
        """What the tensors of the latest call were like, and the function that repeats it."""

    @outside_compiler  # in case the caller is being compiled itself
    def __call__(self, *tensors: Tensor) -> Tensors:
        """Call a function whose arguments and results are single tensors."""
        tensors = tuple(x.contiguous() for x in tensors)
        signature = [(x.shape, x.dtype, x.device) for x in tensors]
        latest = self._latest
        if latest and latest[0] == signature and Fused.has_compiler:
            return latest[1](tensors)[0]
        tensors = _marked(tensors)
        results, found = self._run(tensors)
        if found:
            self._latest = signature, _replay(found, (tensors,), (results,))
        return results

    def repeated(self, *fixed: Tensors) -> Callable[..., Groups]:
        """Fix the first arguments, for a loop in which the others and the results are `Groups`.

        They must have the same shapes and strides in every call, which is not checked.
        """
        shortcut: Callable[..., Groups] | None = None

        def call(*groups: Tensors) -> Groups:
            nonlocal shortcut
            if shortcut:
                return shortcut(*groups)
            groups = _marked(groups)
            results, found = self._run((*_marked(fixed), *groups))
            if found:
                shortcut = _replay(found, groups, results)
            return results

        return call

    def _run(self, arguments: Sequence[Any]) -> tuple[Any, _GraphCall | None]:
        """Return the results and, if a proved variant has made them, how it was called."""
        with _compiler_lock:
            if not Fused.has_compiler:
                return self.plain(*arguments), None
            try:
                with (
                    torch_internals.allowing_variants(_MOST_VARIANTS),
                    torch.autograd.set_detect_anomaly(False),  # tracing has no values to check
                ):
                    results, call = self._compiled(*arguments), self._graph_call
                if not call or self._agreed[call.graph] >= _PROOFS:
                    return results, call
                wanted = self.plain(*arguments)
                if not compare(_leaves(results), _leaves(wanted)):
                    return _each_tensor(Tensor.contiguous, wanted), None
                self._agreed[call.graph] += 1
                return results, call if self._agreed[call.graph] == _PROOFS else None
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                results = self.plain(*arguments)  # if this fails too, the compiler is not to blame
                Fused.has_compiler = False
                cause = getattr(error, "inner_exception", error)
                note_failure("torch.compile", "the GPU takes an operation at a time", cause)
                return results, None
            finally:
                self._graph_call = None

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        torch_internals.time_the_compiler(compile_clock)
        return torch.compile(_opaque(self.plain), dynamic=False, backend=self._by_inductor)

    def _by_inductor(self, graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        """Compile as `torch.compile` would, but leave word of each call for `_run`."""
        compiled = torch_internals.compile_graph(graph, examples)

        def run(*arguments: Any) -> Any:
            self._graph_call = _GraphCall(compiled, arguments)
            return compiled(*arguments)

        return run


def _opaque(function: Callable[..., Any]) -> Callable[..., Any]:
    """Leave Dynamo only the arguments to check, and the function to be traced as it runs.

    Dynamo could not read one that takes a gradient. The results are made contiguous, so that a loop
    can give them back as arguments.
    """
    unread = torch.compiler.disable(function)
    whole = torch.compiler.allow_in_graph(
        lambda *arguments: _each_tensor(Tensor.contiguous, unread(*arguments))
    )

    def call(*arguments: Any) -> Any:
        return whole(*arguments)

    call.__code__ = call.__code__.replace()  # Dynamo tells functions apart by their code objects
    return call


def _each_tensor(change: Callable[[Tensor], Tensor], nested: Any) -> Any:
    if isinstance(nested, Tensor):
        return change(nested)
    return tuple(_each_tensor(change, part) for part in nested)


def _leaves(nested: Any) -> list[Tensor]:
    return [nested] if isinstance(nested, Tensor) else [*chain(*map(_leaves, nested))]


def _marked(arguments: Any) -> Any:
    """Give each tensor an alias of its own, whose dimensions may differ by batch, but the last."""

    def mark(x: Tensor) -> Tensor:
        x = x.detach().clone() if x.storage_offset() else x.detach()  # an offset makes a variant
        torch_internals.mark_dynamic(x, list(range(x.dim() - 1)))
        return x

    return _each_tensor(mark, arguments)


def _replay(call: _GraphCall, groups: Groups, results: Groups) -> Callable[..., Groups]:
    """Make a function that repeats the call, with other tensors in place of the groups'."""
    graph, arguments = call
    places = {id(x): len(arguments) + place for place, x in enumerate(chain(*groups))}
    picks = [places.get(id(x), own_place) for own_place, x in enumerate(arguments)]
    kept = [None if id(x) in places else x for x in arguments]
    sizes = [len(group) for group in results]

    def again(*others: Tensors) -> Groups:
        offered = *kept, *chain(*others)
        return grouped(graph(*[offered[place] for place in picks]), sizes)

    return again
