"""Beam search over any number of sentences, in batches of similar length."""

import numpy as np

from seqloom.data.arrays import Ints
from seqloom.models.translation import TranslationModel
from seqloom.search.beam import Hypothesis, beam_search
from seqloom.tasks.batched import map_batched
from seqloom.tasks.translation.corpus import batch_of
from seqloom.tasks.translation.settings import DecodeSettings
from seqloom.training.lanes import Lanes

_HYPOTHESIS_POSITIONS = 200_000  # source tokens x beam in one batch, which bounds the caches


def search(
    model: TranslationModel,
    sources: list[list[int]],
    decode: DecodeSettings,
    beam: int,
    batch_size: int,
    lanes: Lanes,
) -> list[list[Hypothesis]]:
    """Each source's hypotheses, best first. An empty source has one, which is empty too."""
    lengths = np.array([len(ids) for ids in sources], dtype=np.int64)
    limits = np.full(len(sources), decode.max_length)
    if decode.max_ratio:
        limits = np.minimum(limits, (lengths * decode.max_ratio).astype(int) + 10)

    worded = np.flatnonzero(lengths)

    def run(places: Ints) -> list[list[Hypothesis]]:
        items = worded[places]
        batch = batch_of(model.layout, [sources[item] for item in items], [[]] * len(items))
        return beam_search(model.decoder(batch), limits[items], beam, decode.alpha, decode.k)

    results = map_batched(run, lengths[worded], batch_size, lanes, _HYPOTHESIS_POSITIONS // beam)
    found = dict(zip(worded.tolist(), results, strict=True))
    return [found.get(item) or [Hypothesis([], 0.0)] for item in range(len(sources))]
