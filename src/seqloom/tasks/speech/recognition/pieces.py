"""Taking recordings of any length in *pieces*, a few at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from itertools import groupby
from typing import TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seqloom.tasks.speech.features import Features, group_by_frames
from seqloom.tasks.speech.recognition.filterbanks import log_power

T = TypeVar("T")
P = TypeVar("P", bound=Sized)
R = TypeVar("R")

_PAUSE_FRAMES = 25


def cut_at_pauses(
    blocks: Iterable[Features],
    most: int,
    stack: int,
    spectrum: Callable[[Features], Features] = np.asarray,
) -> Iterator[Features]:
    """Join blocks of frames into pieces of at most that many, each ending where it is quietest.

    All but the last are whole steps of `stack` frames, so the steps of all are evenly spaced.
    """
    waiting: list[Features] = []
    count = 0
    for block in blocks:
        waiting.append(block)
        count += len(block)
        while count > most:
            features = np.concatenate(waiting) if len(waiting) > 1 else waiting[0]
            earliest = most // 4
            power = log_power(spectrum(features[earliest:most]))
            quietest = int(sliding_window_view(power, _PAUSE_FRAMES).sum(1).argmin())
            end = (earliest + quietest + _PAUSE_FRAMES // 2) // stack * stack
            yield features[:end]
            waiting = [features[end:]]
            count -= end
    yield np.concatenate(waiting)


def map_pieces(
    run: Callable[[list[P]], Sequence[R]], recordings: Iterable[tuple[T, Iterable[P]]]
) -> Iterator[tuple[T, Iterator[R]]]:
    """Yield each recording's label, and what `run` makes of its pieces.

    That is given a group of pieces at a time, of any recordings, and no more is held in memory.
    """
    pieces = (
        ((number, label), piece) for number, (label, own) in enumerate(recordings) for piece in own
    )
    results = (
        (owner, result)
        for group in group_by_frames(pieces)
        for (owner, _), result in zip(group, run([piece for _, piece in group]), strict=True)
    )
    for (_, label), own in groupby(results, key=lambda result: result[0]):
        yield label, (result for _, result in own)
