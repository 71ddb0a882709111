"""How well predicted numbers follow the true ones."""

import numpy as np

from seqloom.data.layout import Floats


def correlations(true: Floats, predicted: Floats) -> dict[str, float]:
    """Return Spearman's and Pearson's, which are 0 where either side is constant."""
    return {
        "spearman": _pearson(_ranks(true), _ranks(predicted)),
        "pearson": _pearson(true, predicted),
    }


def _pearson(x: Floats, y: Floats) -> float:
    return float(np.corrcoef(x, y)[0, 1]) if np.ptp(x) and np.ptp(y) else 0.0


def _ranks(x: Floats) -> Floats:
    """Equal numbers share the mean of their places."""
    _, groups, counts = np.unique(x, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[groups]
