"""From filterbanks of any length to log-posteriors, and from those to symbols."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import TypeVar

import numpy as np

from seqloom.parallel.lanes import Lanes
from seqloom.search.ctc import best_path, prefix_search
from seqloom.search.spelling import WordScorer
from seqloom.tasks.speech.ctc.assets import CTCAssets
from seqloom.tasks.speech.ctc.convolutional import CTCModel
from seqloom.tasks.speech.ctc.filterbanks import (
    FRAMES_A_SECOND,
    cut_at_pauses,
    levelled,
    stack_frames,
)
from seqloom.tasks.speech.ctc.settings import CTCDecodeSettings, CTCSettings
from seqloom.tasks.speech.ctc.text import joined_pieces, with_words_apart
from seqloom.tasks.speech.features import Features, group_by_frames
from seqloom.tasks.speech.model import log_posteriors

T = TypeVar("T")

_HARDLY_EVER = -30.0


def hear(
    model: CTCModel,
    assets: CTCAssets,
    settings: CTCSettings,
    recordings: Iterable[tuple[T, Iterable[Features]]],
    lanes: Lanes,
) -> Iterator[tuple[T, Iterator[Features]]]:
    """Turn each recording's blocks of filterbanks into the log-posteriors of its pieces.

    Whatever comes with a recording is handed on. Only a group of pieces is in memory at a time.
    """
    stack = settings.model.stack
    most = round(settings.decode.window * FRAMES_A_SECOND)
    pieces = (
        ((number, label), piece)
        for number, (label, blocks) in enumerate(recordings)
        for piece in cut_at_pauses(blocks, most, stack)
    )

    def results() -> Iterator[tuple[tuple[int, T], Features]]:
        for group in group_by_frames(pieces):
            inputs = [stack_frames(levelled(x, settings.features.level), stack) for _, x in group]
            outputs = log_posteriors(model, inputs, settings.batch.eval_size, lanes)
            for (owner, piece), output in zip(group, outputs, strict=True):
                if not np.ptp(piece):  # digital silence has no level to be measured from
                    output[:] = _HARDLY_EVER
                    output[:, assets.blank_id] = 0
                yield owner, output

    for (_, label), own in groupby(results(), key=lambda result: result[0]):
        yield label, (output for _, output in own)


@dataclass(frozen=True)
class Search:
    """Finds the symbols of a piece: greedily, or with a beam and any language model."""

    assets: CTCAssets
    settings: CTCDecodeSettings

    def symbols(self, log_posteriors: Features) -> list[int]:
        blank = self.assets.blank_id
        if self.settings.beam == 1:
            return best_path(log_posteriors, blank)
        return prefix_search(log_posteriors, blank, self.settings.beam, self._words)

    def text(self, pieces: Iterable[Features]) -> str:
        decode = self.assets.tokenizer.decode
        return joined_pieces(decode(self.symbols(piece)) for piece in pieces)

    @cached_property
    def _words(self) -> WordScorer | None:
        if not (language_model := self.assets.language_model):
            return None
        spellings = [with_words_apart(text) for text in self.assets.spellings]
        return WordScorer(language_model.vocabulary, spellings, *self.settings.weight_and_bonus)
