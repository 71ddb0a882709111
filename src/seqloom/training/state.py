"""Everything that changes during training, beside the model's weights."""

from dataclasses import dataclass, field

from seqloom.parallel.micro_batches import StreamState
from seqloom.runs.weights import Weights
from seqloom.training.gradients import LossScaler
from seqloom.training.lane_optimizer import LaneOptimizer
from seqloom.training.progress import Progress
from seqloom.training.schedules import Schedule


@dataclass
class TrainState:
    """With the weights, this is all that a checkpoint holds. Its tensors are this rank's."""

    optimizer: LaneOptimizer
    loss_scaler: LossScaler
    schedule: Schedule
    streams: StreamState
    progress: Progress = field(default_factory=Progress)
    best: Weights = field(default_factory=dict)
    """The weights at the best validation."""
    accepted: Weights = field(default_factory=dict)
    """The weights that a schedule which reverts would go back to."""
    average: Weights = field(default_factory=dict)
    """The running average of the weights."""
