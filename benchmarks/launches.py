"""Count what a GPU would launch: for a time step of each recurrence, and an update of each task.

The CPU takes the GPU's paths, and `counting.py` says what counts as a launch.
"""

import argparse
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from counting import launches
from gpu import print_headings, print_row
from setups import TASKS, Setup, tiny, write_all
from torch import Tensor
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

Work = Callable[[], object]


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
