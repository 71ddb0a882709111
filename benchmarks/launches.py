"""Count what a GPU would launch: for a time step of each recurrence, and an update of each task.

The CPU takes the GPU's paths. Each operation that is no view counts as one launch, and so does each
transfer and each call of a library. A compiled function counts as the kernels and calls that
Inductor makes of it by Triton's rules of fusion. It is stopped there, as Triton itself needs a GPU.
This uses PyTorch's private parts.
"""

import argparse
import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from common.setups import TASKS, Setup, tiny, write_all
from gpu import print_headings, print_row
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

from seqloom.api.configuring import make_builder, read_recipe
from seqloom.data.layout import TimeMajor
from seqloom.kernels.devices import cpu_as_gpu
from seqloom.kernels.gpu.fusion import Fused
from seqloom.kernels.loss import linear_cross_entropy
from seqloom.nn.hmlstm import HMLSTM
from seqloom.nn.recurrent import RecurrentStack
from seqloom.tasks.translation.corpus.pairs import PairBatch
from seqloom.tasks.translation.models.gnmt_attention import AttentionLayer

ROWS, WIDTH, SOURCE = 5, 16, 9
_NO_WORK = ("empty", "new_empty", "_unsafe_view", "unsafe_split", "_record_function")
_LIBRARY_CALLS = (torch, "lstm"), (F, "scaled_dot_product_attention"), (F, "dropout")
"""On a GPU each is one call, and one more for its gradient. The CPU would take them apart."""

Work = Callable[[], object]


def launches(work: Work, shape: tuple[int, ...] | None = None) -> int:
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


def with_gradient(module: torch.nn.Module, run: Callable[..., Any], *inputs: Tensor) -> Work:
    def work() -> None:
        outputs = [x for x in tree_leaves(run(*inputs)) if x.requires_grad]
        torch.autograd.grad(sum(x.sum() for x in outputs), [*inputs, *module.parameters()])

    return work


def rows(count: int, width: int = WIDTH) -> Tensor:
    """They are in float64, where the CPU has no kernels and goes an operation at a time."""
    return torch.randn(count, width, dtype=torch.float64, requires_grad=True)


def shape_of(recipe: str) -> Any:
    return make_builder(read_recipe(recipe)).settings.model


def hierarchy(layout: TimeMajor) -> Work:
    shape = shape_of("ptb-hmlstm")
    cells = HMLSTM(WIDTH, WIDTH, shape.layers, layer_norm=shape.layer_norm).double()
    return with_gradient(cells, lambda x: cells.run_kernels(x, layout), rows(len(layout.rows)))


def peepholes(layout: TimeMajor) -> Work:
    layers = shape_of("acoustic").layers
    stack = RecurrentStack(layers, WIDTH, WIDTH, dropout=0, projection=8, peepholes=True).double()
    return with_gradient(stack, lambda x: stack(x, layout), rows(len(layout.rows)))


def attention(layout: TimeMajor) -> Work:
    layer, sources, no_ids = AttentionLayer(WIDTH).double(), TimeMajor([SOURCE] * ROWS), np.empty(0)
    batch = PairBatch({}, 0, sources, no_ids, layout, no_ids, no_ids)
    inputs = rows(len(layout.rows)), rows(len(sources.rows)), rows(ROWS, 2 * WIDTH)
    return with_gradient(layer, partial(layer, batch), *inputs)


def loss() -> int:
    inputs = rows(ROWS), rows(50), torch.zeros(50).double(), torch.arange(ROWS)
    return launches(lambda: linear_cross_entropy(*inputs, 0.1).total.backward(), (ROWS, 50))


def for_a_step(make: Callable[[TimeMajor], Work]) -> float:
    """Count what one more time step adds to the forward and backward passes."""
    short, long = (launches(make(TimeMajor([steps] * ROWS))) for steps in (10, 20))
    return (long - short) / 10


def for_an_update(setup: Setup) -> int:
    with setup.updating("cpu", "float32") as update:
        return launches(update)


def print_steps() -> None:
    counts = {
        "A step of the HM-LSTM": partial(for_a_step, hierarchy),
        "A step of `acoustic`'s LSTMs": partial(for_a_step, peepholes),
        "A step of `gnmt`'s attention layer": partial(for_a_step, attention),
        "The loss: those that pass over the logits": loss,
    }
    print_headings("Launches, forward and backward", "An operation at a time", "Fused")
    for name, count in counts.items():
        figures = []
        for paths in nullcontext, cpu_as_gpu:
            with paths():
                figures.append(f"{count():g}")
        print_row(name, *figures)


def print_updates(folder: Path) -> None:
    os.environ["SEQLOOM_CACHE"] = str(folder / "cache")
    print_headings("An update of the tests' tiny", "With no compiler", "Fused")
    for task in TASKS:
        setup = Setup.of(task, tiny(task, write_all(folder)))
        with cpu_as_gpu():
            with patch.object(Fused, "has_compiler", False):
                plain = for_an_update(setup)
            print_row(f"`{task}`", f"{plain:,}", f"{for_an_update(setup):,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps-only", action="store_true", help="leave out the whole updates")
    steps_only = parser.parse_args().steps_only
    print_steps()
    if not steps_only:
        with TemporaryDirectory() as temporary:
            print_updates(Path(temporary))
    if not Fused.has_compiler:
        raise SystemExit("the compiler has failed, so these are not the counts of fused steps")
