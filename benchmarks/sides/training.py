"""seqloom's trainer, an update at a time."""

from jobs import JOBS

from seqloom.training.engines import running
from seqloom.training.folder import RunFolder
from seqloom.training.loop import Trainer
from seqloom.training.world import World
from sides import brief, take_turns
from sides.device import wait

if __name__ == "__main__":
    told = brief()
    task = JOBS[told.job].task(told.device)
    with running(task.build().model, task.settings, World()) as engine:
        trainer = Trainer(task, task.splits(), engine, task.settings, RunFolder(told.folder))

        def update() -> int:
            before = trainer.state.position.tokens
            trainer.update()
            return trainer.state.position.tokens - before

        take_turns(update, wait)
