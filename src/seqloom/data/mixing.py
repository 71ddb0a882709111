"""Drawing an epoch's examples from several corpora, each in its given share."""

from collections.abc import Sequence

import numpy as np

from seqloom.data.arrays import Indices, Ints


def draw_examples(corpora: Ints, weights: Sequence[float], epoch: int, seed: int | None) -> Indices:
    """Draw as many examples as there are, given the corpus of each.

    Each corpus is read round and round, from where the last epoch left off, so that its examples
    are all seen equally often. With a seed their order is shuffled; without, it is the corpus's.
    """
    shares = np.cumsum([0, *weights]) / sum(weights)
    quotas = np.diff(np.round(shares * len(corpora))).astype(np.int64)
    drawn = []
    for corpus, quota in enumerate(quotas.tolist()):
        members = np.flatnonzero(corpora == corpus)
        if seed is not None:
            members = np.random.default_rng([seed, corpus, 2]).permutation(members)
        if len(members):
            drawn.append(members[(epoch * quota + np.arange(quota)) % len(members)])
    return np.concatenate(drawn)
