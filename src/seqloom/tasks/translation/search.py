"""Beam search over any number of sentences, in batches of similar length."""

import numpy as np

from seqloom.data.arrays import Indices
from seqloom.data.tokenizers import Tokenizer
from seqloom.parallel.lanes import Lanes
from seqloom.search.beam import Hypothesis, beam_search
from seqloom.tasks.inference import map_batched
from seqloom.tasks.translation.corpus import batch_of_pairs
from seqloom.tasks.translation.model import EncoderDecoder
from seqloom.tasks.translation.settings import BeamSettings

_HYPOTHESIS_POSITIONS = 200_000  # source tokens x beam in one batch, which bounds the caches
_CANDIDATES = 1 << 25  # hypotheses x their possible extensions in one step
_LEAST_SHARE = 32  # a lane with fewer sentences would mostly wait for the weights to arrive


def search(
    model: EncoderDecoder,
    tokenizer: Tokenizer,
    sources: list[list[int]],
    settings: BeamSettings,
    *,
    beam: int,
    batch_size: int,
    lanes: Lanes,
) -> list[list[Hypothesis]]:
    """Find each source's hypotheses, best first. An empty source has one, which is empty too."""
    lengths = np.array([len(ids) for ids in sources], dtype=np.int64)
    limits = np.full(len(sources), settings.max_length)
    if settings.max_ratio:
        limits = np.minimum(limits, (lengths * settings.max_ratio).astype(int) + 10)
    not_empty = np.flatnonzero(lengths)

    def run(places: Indices) -> list[list[Hypothesis]]:
        items = not_empty[places]
        no_targets: list[list[int]] = [[] for _ in items]
        batch = batch_of_pairs(model.layout, [sources[i] for i in items], no_targets, tokenizer)
        step = model.start_decoding(batch)
        return beam_search(
            step, model.output, tokenizer.end_id, limits[items], beam, settings.alpha, settings.k
        )

    share = min(batch_size, max(batch_size // lanes.count, _LEAST_SHARE))
    extensions = max(len(tokenizer), 8 * beam)  # the search keeps several numbers for the best
    share = min(share, max(_CANDIDATES // (beam * extensions), 1))
    # Longer sentences come fewer at a time, so that no batch needs more memory than the average.
    mean_length = int(lengths.sum()) // max(len(not_empty), 1) + 1
    positions = min(share * mean_length, _HYPOTHESIS_POSITIONS // beam)
    results = map_batched(run, lengths[not_empty], share, lanes, positions)
    by_item = dict(zip(not_empty.tolist(), results, strict=True))
    return [by_item.get(item) or [Hypothesis([], 0.0)] for item in range(len(sources))]
