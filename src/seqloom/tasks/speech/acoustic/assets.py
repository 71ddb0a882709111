"""What an acoustic model learns from its data before training."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from seqloom.tasks.speech.statistics import FeatureStatistics


@dataclass(frozen=True)
class AcousticAssets(FeatureStatistics):
    counts: list[int]
    """The training frames of each class."""

    @property
    def log_priors(self) -> NDArray[np.float32]:
        """A class seen at most once gets a prior of 1, so that dividing by it gives no boost."""
        counts = np.array(self.counts, np.float64)
        return np.log(np.where(counts > 1, counts / counts.sum(), 1)).astype(np.float32)
