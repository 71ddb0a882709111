"""Everything that changes during training, and so everything that a checkpoint holds."""

import math
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

from seqloom.data.dataset import Dataset
from seqloom.errors import InputError
from seqloom.training.checkpoints import Checkpoint
from seqloom.training.engine import Engine
from seqloom.training.folder import RunFolder, by_step
from seqloom.training.optimizer import Counters, Optimizer
from seqloom.training.parts import Carried
from seqloom.training.position import Position
from seqloom.training.schedules import SCHEDULES, Memory
from seqloom.training.settings import TrainerSettings
from seqloom.training.weights import Weights, are_finite, assign, copy_of, mean_of, read_weights

_PROBE_ROWS = 4
_PROBE_TOLERANCE = {False: 1e-3, True: 5e-2}  # by whether either side ran in 16 bits


class TrainingState:
    def __init__(self, engine: Engine, settings: TrainerSettings, valid: Dataset) -> None:
        self.engine, self._settings, self._valid = engine, settings, valid
        self.position = Position()
        self.optimizer = Optimizer(engine, settings)
        self.schedule = SCHEDULES[settings.schedule.name](settings.schedule, settings.optimizer.lr)
        self.carried = Carried(engine.world)
        self.best: Weights = {}
        self.average: Weights = {}
        self.accepted = copy_of(engine.weights) if self.schedule.reverts else {}

    def is_finite(self) -> bool:
        return all(self.engine.world.share(are_finite(self.engine.weights)))

    def revert(self) -> None:
        assign(self.engine.weights, self.accepted)
        self.optimizer.reset()
        self.carried.state.clear()
        self.position.averaged = 0

    def final_weights(self, run: RunFolder) -> Weights:
        final, step = self._settings.train.final, self.position.step
        if final == "best":
            return self.best
        if final == "running-average" and self.position.averaged:
            return self.average
        if final == "checkpoint-average":
            earlier = [path for at, path in by_step(run.snapshots).items() if at < step]
            newest = earlier[::-1][: self._settings.checkpoint.snapshots - 1]
            return mean_of(chain(map(read_weights, newest), [copy_of(self.engine.weights)]))
        return self.engine.weights

    def saved(self) -> tuple[dict[str, Any], dict[str, Weights]]:
        """The numbers, and on the main rank the tensors of all ranks."""
        record = {
            "position": asdict(self.position),
            "schedule": asdict(self.schedule.memory),
            "optimizer": asdict(self.optimizer.counters),
            "probe": self._probe(),
        }
        own = {
            "model": self.engine.weights,
            "optimizer": self.optimizer.state,
            "best": self.best,
            "average": self.average,
            "accepted": self.accepted,
        }
        tensors = {part: self.engine.world.whole(weights) for part, weights in own.items()}
        return record, tensors | {"carried": self.carried.gathered()}

    def restore(self, checkpoint: Checkpoint) -> None:
        engine, record = self.engine, checkpoint.record
        try:
            self.position = Position(**record["position"])
            self.schedule.memory = Memory(**record["schedule"])
            self.optimizer.counters = Counters(**record["optimizer"])
            then, lowered = record["probe"]["loss"], record["probe"]["lowered"]
        except (KeyError, TypeError) as error:
            raise InputError(f"{checkpoint.path / 'state.json'} is damaged: {error}") from error

        def own(part: str) -> Weights:
            tensors = checkpoint.tensors(part)
            return {
                n: tensors[n].to(w.dtype, copy=True) for n, w in engine.weights.items() if tensors
            }

        assign(engine.weights, checkpoint.tensors("model"), checkpoint.path)
        self.optimizer.restore(checkpoint.tensors("optimizer"))
        homes = {index: next(engine.model.layers[index].parameters()) for index in engine.layers}
        self.carried.restore(checkpoint.tensors("carried"), homes)
        self.best, self.average, self.accepted = own("best"), own("average"), own("accepted")
        if self.schedule.memory.reverts < self.schedule.settings.attempts:
            self.position.given_up = False

        now = self._probe()
        tolerance = _PROBE_TOLERANCE[lowered or now["lowered"]]
        if not math.isclose(now["loss"], then, rel_tol=tolerance, abs_tol=tolerance):
            raise InputError(
                f"{checkpoint.path} had a loss of {then:.6g} on a fixed validation batch, "
                f"which is now {now['loss']:.6g}. The vocabulary under assets/, the settings in "
                "config.toml, the weights, or the version of seqloom or PyTorch may have changed"
            )

    def _probe(self) -> dict[str, Any]:
        """The objective on a few fixed validation examples."""
        plan = self._valid.plan()
        first = replace(plan, count=1, rows=lambda index: plan.rows(index)[:_PROBE_ROWS])
        sums, terms = self.engine.evaluate(self._valid, first), self.engine.model.terms
        loss = sum(sums[name] / max(sums[count], 1) for name, count in terms.items())
        return {"loss": loss, "lowered": self.engine.lowered is not None}
