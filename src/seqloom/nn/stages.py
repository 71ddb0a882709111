"""How a model says where it can be cut, so that its parts can run on several devices or ranks.

A model that can be cut has a method `stages()`. Running its stages in order gives what its
`forward` gives. Nothing calls that method unless the settings ask for such a split.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from seqloom.data.dataset import Batch

Hidden = tuple[Tensor, ...]
"""The matrices that one stage hands to the next."""

State = dict[int, Tensor]
"""A recurrent model's state by layer, each (sequences, size). A missing layer starts from zero."""


class Stage:
    """A part of a model that is never cut.

    `run(batch, *hidden)` returns the next hidden states, using no weights but those of `modules`.
    """

    state_key: int | None = None
    """Its entry in the model's state, if it has one."""

    def __init__(self, modules: Iterable[nn.Module], run: Callable[..., Any]) -> None:
        self.modules = nn.ModuleList(modules)
        self.run = run

    def __call__(self, batch: Batch, hidden: Hidden, state: State) -> tuple[Hidden, State]:
        """Return the next hidden states, and the entries of the state that have changed."""
        outputs = self.run(batch, *hidden)
        return outputs if isinstance(outputs, tuple) else (outputs,), {}


@dataclass(frozen=True)
class Stages:
    """A model as a chain of stages."""

    first: Stage
    """It embeds the batch, and goes with the first layers."""
    layers: Sequence[Stage]
    """These are shared out among the devices or ranks."""
    last: Stage
    """It gives what `forward` does and goes with the last layers. Its modules include those that
    the task's loss uses."""
    width: int
    """No stage hands on more numbers than this for each of a batch's positions."""
    runs_forward_in_time: bool = False
    """Whether a batch can be run a chunk of time after another, with the state passed on."""


def output_of(hidden: Hidden) -> Tensor | Hidden:
    """Return what the last stage gives as `forward` does: a single matrix is not in a tuple."""
    return hidden[0] if len(hidden) == 1 else hidden


def run_stages(
    stages: Iterable[Stage], batch: Batch, hidden: Hidden, state: State
) -> tuple[Hidden, State]:
    """Run the stages in order. Return the last hidden states, and the new state of these stages."""
    new_state: State = {}
    for stage in stages:
        hidden, changed = stage(batch, hidden, state)
        new_state |= changed
    return hidden, new_state
