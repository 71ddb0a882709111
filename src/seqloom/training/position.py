"""How far a run has come, and how much of its budget that is."""

from dataclasses import dataclass

from seqloom.training.settings import TrainSettings


@dataclass
class Position:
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
    validated: int = 0
    """The step of the last validation."""
    best: float | None = None
    stale: int = 0
    """Validations since the best."""
    averaged: int = 0
    """Updates in the running average."""
    given_up: bool = False
    """The schedule has said to stop."""

    @property
    def counted_epochs(self) -> int:
        return self.epoch - self.reverted_epochs

    def used(self, unit: str, batches: int) -> float:
        """How many steps, epochs or minutes are gone, if this epoch has that many batches."""
        epochs = self.counted_epochs + self.batch / batches
        return {"steps": self.step, "epochs": epochs, "minutes": self.elapsed / 60}[unit]

    def spent(self, train: TrainSettings, batches: int) -> tuple[float, float]:
        """The share of the budget that is gone, and the share after one more update."""
        unit, size = train.budget
        used = self.used(unit, batches)
        pace = used / self.step if self.step else 0.1 / 60  # a guess, until there is a measure
        more = {"steps": 1, "epochs": 1 / batches, "minutes": pace}[unit]
        return used / size, (used + more) / size

    def reason_to_end(self, train: TrainSettings, batches: int) -> str:
        """Why no further update is due, with the setting that would allow one; or nothing."""
        unit, size = train.budget
        if (used := self.used(unit, batches)) >= size and self.step:
            return (
                f"it has used {round(used, 2):.12g} of its {size:.12g} {unit}; "
                f"raise train.{unit} to go on"
            )
        if train.patience and self.stale >= train.patience:
            return (
                f"{self.stale} validations brought no improvement, "
                f"and its patience is {train.patience}; raise train.patience to go on"
            )
        if self.given_up:
            return "it has used all its reverts; raise schedule.attempts to go on"
        return ""
