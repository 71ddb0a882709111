"""seqloom's trainer, an update at a time."""

from jobs import JOBS

from seqloom.parallel.world import World
from seqloom.runs.folder import RunFolder
from seqloom.training.launch import open_engine
from seqloom.training.trainer import Trainer
from sides import brief, take_turns

if __name__ == "__main__":
    told = brief()
    builder, assets, splits = JOBS[told.job].build()
    settings = builder.settings
    task = builder.build(assets).task()
    with open_engine(task, World(), settings.train, settings.parallel) as engine:
        trainer = Trainer(task, splits, engine, settings, RunFolder(told.folder))

        def update() -> int:
            before = trainer.state.progress.tokens
            trainer.update()
            return trainer.state.progress.tokens - before

        take_turns(update)
