"""How far a run has come, and all else that changes during training beside the weights."""

from dataclasses import dataclass, field

from seqloom.parallel.micro_batches import StreamState
from seqloom.runs.weights import Weights
from seqloom.settings.trainer import TrainSettings
from seqloom.training.gradients import LossScaler
from seqloom.training.lane_optimizer import LaneOptimizer
from seqloom.training.schedules import Schedule

_GUESSED_MINUTES_AN_UPDATE = 0.1 / 60  # used until an update has been timed


@dataclass
class Progress:
    """The counters of a run. With the seed, they decide its next batch and its randomness."""

    step: int = 0
    epoch: int = 0
    """Passes over the data so far, reverted ones too. It decides the shuffling."""
    batch: int = 0
    """Batches done in this pass."""
    reverted_epochs: int = 0
    tokens: int = 0
    seconds: float = 0.0
    """Time in updates."""
    elapsed: float = 0.0
    """Wall time since the first update."""
    validated_step: int = 0
    """The step of the last validation."""
    best_score: float | None = None
    """The best `train.metric` so far, with the sign that makes lower better."""
    bad_validations: int = 0
    """Validations since the best."""
    averaged_updates: int = 0
    """Updates in the running average."""
    given_up: bool = False
    """Whether the schedule has said to stop."""

    @property
    def counted_epochs(self) -> int:
        return self.epoch - self.reverted_epochs

    def budget_spent(self, train: TrainSettings, epoch_batches: int) -> tuple[float, float]:
        """Return the share of the budget that is gone, and the share after one more update."""
        unit, size = train.budget
        used = self._used(unit, epoch_batches)
        if unit == "steps":
            one_update = 1.0
        elif unit == "epochs":
            one_update = 1 / epoch_batches
        else:
            one_update = used / self.step if self.step else _GUESSED_MINUTES_AN_UPDATE
        return used / size, (used + one_update) / size

    def reason_to_end(self, train: TrainSettings, epoch_batches: int) -> str:
        """Say why no further update is due, and which setting would allow one; or say nothing."""
        unit, size = train.budget
        used = self._used(unit, epoch_batches)
        if used >= size and self.step:
            return (
                f"it has used {round(used, 2):.12g} of its {size:.12g} {unit}; "
                f"raise train.{unit} to go on"
            )
        if train.patience and self.bad_validations >= train.patience:
            return (
                f"{self.bad_validations} validations brought no improvement, "
                f"and its patience is {train.patience}; raise train.patience to go on"
            )
        if self.given_up:
            return "it has used all its reverts; raise schedule.attempts to go on"
        return ""

    def _used(self, unit: str, epoch_batches: int) -> float:
        epochs = self.counted_epochs + self.batch / epoch_batches
        return {"steps": self.step, "epochs": epochs, "minutes": self.elapsed / 60}[unit]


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
