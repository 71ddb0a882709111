"""From the steps at which a model writes its symbols to the times of words."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from seqloom.data.layout import Floats, Indices, offsets_of
from seqloom.formats.audio.transcripts import Word


class Written(NamedTuple):
    """The symbols of a text. Each field has an entry for each."""

    spellings: Sequence[str]
    firsts: Indices
    ends: Indices
    """The step after its last."""
    log_probabilities: Floats


def timed_words(
    written: Written, places: Iterable[tuple[str, int, int]], start: float, step_seconds: float
) -> list[Word]:
    """`places` gives each word with its range in what the symbols spell.

    The characters of a symbol share its steps evenly.
    """
    spellings, firsts, ends, log_probabilities = written
    lengths = np.array([*map(len, spellings)])
    owners = np.repeat(np.arange(len(lengths)), lengths)  # the symbol of each character
    ranks = np.arange(len(owners)) - offsets_of(lengths)[owners]
    durations = (ends - firsts)[owners] / lengths[owners] * step_seconds
    starts = start + firsts[owners] * step_seconds + ranks * durations
    scores = log_probabilities[owners]
    return [
        Word(
            word,
            round(float(starts[first]), 3),
            round(float(starts[end - 1] + durations[end - 1]), 3),
            round(float(np.exp(scores[first:end].mean())), 4),
        )
        for word, first, end in places
    ]
