"""Running a trained model over examples that are at hand."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import NotRequired, TypedDict, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from seqloom.data.arrays import Indices
from seqloom.data.layout import Layout
from seqloom.data.plans import POSITIONS, similar_lengths
from seqloom.data.text import normalise_text
from seqloom.errors import InputError, log
from seqloom.nn.kernel import compiles
from seqloom.nn.products import Arithmetic, Precision
from seqloom.parallel.lanes import Lanes
from seqloom.settings.recipe import DecodeSettings

R = TypeVar("R")

_MOST_LANES = 8  # they hold no gradients here, but still share the interpreter


class Score(TypedDict):
    """A line's log-probability in nats, with what it takes to compare that with another's."""

    log_probability: float
    tokens: int
    """The line's end is one of them."""
    unknown: int
    bits_per_byte: NotRequired[float]


def score_of(log_probability: float, ids: list[int], unknown_id: int) -> Score:
    unknown = ids.count(unknown_id)
    return Score(log_probability=log_probability, tokens=len(ids) + 1, unknown=unknown)


@contextmanager
def inference(model: nn.Module, arithmetic: Arithmetic | None = None) -> Iterator[Lanes]:
    """Turn off dropout and gradients, and yield the lanes to run the model in."""
    model.eval()
    lanes = Lanes(divide=next(model.parameters()).is_cpu, most=_MOST_LANES)
    with torch.no_grad(), lanes, (arithmetic or Arithmetic()).in_use():
        yield lanes


def decoding_arithmetic(model: nn.Module, settings: DecodeSettings) -> Arithmetic:
    """Make the arithmetic to search or sample in. It serves until the weights next change."""
    weight = next(model.parameters())
    if settings.precision == "int8" and not compiles(weight):
        log.warning(
            "decode.precision=int8 is for float32 models on the CPU; this one runs in %s on %s",
            str(weight.dtype).removeprefix("torch."),
            weight.device,
        )
    return Arithmetic(Precision[settings.precision.upper()], frozen=True)


def map_batched(
    run: Callable[[Indices], Iterable[R]],
    lengths: Sized,
    size: int,
    lanes: Lanes,
    positions: int = POSITIONS,
) -> list[R]:
    """Return each example's result, in order, working in batches of similar length.

    `run` is given the numbers of a batch's examples, and returns their results.
    """
    one_lanes_share = -(-len(lengths) // lanes.count)
    batches = similar_lengths(lengths, min(size, one_lanes_share), positions)
    results: dict[int, R] = {}
    for items, batch_results in zip(batches, lanes.map(run, batches), strict=True):
        results.update(zip(items, batch_results, strict=True))
    return [results[item] for item in range(len(lengths))]


def normalise_lines(lines: Iterable[str]) -> list[str]:
    """Make the lines that a program gives like those that are read from a file."""
    if isinstance(lines, str):
        raise InputError("expected a list of lines, not one string")
    return [normalise_text(line.rstrip("\r\n")) for line in lines]


def truncate(encoded: list[list[int]], limit: int, first_line: int) -> list[list[int]]:
    """Cut each line's ids to the limit."""
    return [truncate_line(ids, limit, number) for number, ids in enumerate(encoded, first_line)]


def truncate_line(ids: list[int], limit: int, number: int) -> list[int]:
    """Cut the ids of the line with that number to the limit, with a warning if it loses some."""
    if len(ids) > limit:
        log.warning("line %d has %d tokens; cut to %d", number, len(ids), limit)
    return ids[:limit]


def sequence_log_probabilities(losses: Tensor, layout: Layout) -> list[float]:
    """Turn the loss at each position into the log-probability of each sequence."""
    return (-np.bincount(layout.rows, losses.cpu().numpy())).tolist()
